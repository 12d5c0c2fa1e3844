"""Modules whose names torch's exporter cannot be given.

`torch.fx` pastes the names of attributes into code without escaping them, so a name with a quote in it would run.
ONNX also allows names that no tree of modules has, such as both `a` and `a.b`.
"""

import keyword
import unicodedata
from typing import Any

from torch import Tensor, nn

from jitkit_converters.export.names import identifier, unused
from jitkit_converters.export.program import in_mode, is_harmless
from jitkit_converters.torch_compat import non_persistent_buffers, own_buffers, own_modules, own_parameters

_MEMBERS = frozenset({*dir(nn.Module()), "_run"})
_Slot = tuple[dict[str, Any], str]


def with_safe_names(module: nn.Module) -> tuple[nn.Module, dict[str, str]]:
    """`module` itself, or one that runs it on the same tensors under other names; and the names that changed."""
    if all(_is_safe(name) for part in module.modules() for name in _names_in(part)):
        return module, {}
    twin = _Twin()
    changed: dict[str, str] = {}
    slots: list[tuple[_Slot, _Slot]] = []
    for path, part in module.named_modules(remove_duplicate=False):
        for held in (own_parameters(part), own_buffers(part)):
            for name, tensor in held.items():
                if tensor is not None:
                    key = f"{path}.{name}" if path else name
                    new_key, slot = _place(twin, key, tensor, name not in non_persistent_buffers(part))
                    slots.append(((held, name), slot))
                    changed |= {key: new_key} if key != new_key else {}

    def run(training: bool, inputs: tuple[Any, ...]) -> Any:
        """A tracer swaps the twin's tensors for its own, so they are lent to the module for the call."""
        before = [held[name] for (held, name), _ in slots]
        try:
            for (held, name), (lender, lent) in slots:
                held[name] = lender[lent]
            with in_mode(module, training):
                return module.forward(*inputs)
        finally:
            for ((held, name), _), tensor in zip(slots, before, strict=True):
                held[name] = tensor

    vars(twin)["_run"] = run
    return twin, changed


class _Twin(nn.Module):
    def forward(self, *inputs: Any) -> Any:
        return vars(self)["_run"](self.training, inputs)


def _names_in(part: nn.Module) -> list[str]:
    attributes = [name for name, value in vars(part).items() if isinstance(value, Tensor | list | tuple | dict)]
    stored = [*own_parameters(part), *own_buffers(part), *own_modules(part)]
    # A name that is taken twice, or by the class, does not lead to its tensor.
    shadowed = len(set(stored)) < len(stored) or not _MEMBERS.isdisjoint(stored)
    return [*attributes, *stored, *([""] if shadowed else [])]


def _is_safe(name: str) -> bool:
    is_one_name = bool(name) and "." not in name and unicodedata.normalize("NFKC", name) == name
    return is_one_name and is_harmless(name) and not keyword.iskeyword(name)


def _place(root: nn.Module, key: str, tensor: Tensor, persistent: bool) -> tuple[str, _Slot]:
    *above, last = (part if _is_safe(part) else identifier(part, "weight") for part in key.split("."))
    owner, path = root, []
    for name in above:
        name = unused(name, {*own_parameters(owner), *own_buffers(owner), *_MEMBERS})
        if name not in own_modules(owner):
            owner.add_module(name, nn.Module())
        owner = owner.get_submodule(name)
        path.append(name)
    last = unused(last, {*own_parameters(owner), *own_buffers(owner), *own_modules(owner), *_MEMBERS})
    if isinstance(tensor, nn.Parameter):
        owner.register_parameter(last, tensor)
    else:
        owner.register_buffer(last, tensor, persistent)
    held = own_parameters(owner) if isinstance(tensor, nn.Parameter) else own_buffers(owner)
    return ".".join([*path, last]), (held, last)
