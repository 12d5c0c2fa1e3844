"""The stored object tree again, with the values that the live modules have now."""

import ast
import enum
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn

from jitkit_converters.errors import JitkitError, printable
from jitkit_converters.torchscript.codegen.objects import ScriptModule, call, python_name
from jitkit_converters.torchscript.codegen.stock import can_stand_in, stock_class
from jitkit_converters.torchscript.file import packed
from jitkit_converters.torchscript.file.contents import Contents
from jitkit_converters.torchscript.file.stored import (
    COMPOUNDS,
    Global,
    Reduced,
    StoredObject,
    StoredTensor,
    substituted,
    untagged,
)
from jitkit_converters.torchscript.file.syntax import Class
from jitkit_converters.torchscript.ops.fake_quantization import qparams_of
from jitkit_converters.torchscript.ops.numbers import as_tensor
from jitkit_converters.torchscript.passes.constants import ConstantPlan
from jitkit_converters.torchscript.writeback.storing import Storing

TYPE_TAG = Global("torch.jit._pickle", "restore_type_tag")


class Snapshot:
    """Walks the stored tree and the live one side by side. A record that has not changed stays the same object."""

    def __init__(self, contents: Contents, plan: ConstantPlan, storing: Storing) -> None:
        self._contents, self._plan, self._storing = contents, plan, storing
        self._done: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._seen_tensors: set[StoredTensor] = set()
        self.renewed: dict[Any, Any] = {}
        """For the stored tensors and objects that the module holds: their new records."""
        self.values: dict[Any, Any] = {}
        """For the same: what the module holds."""
        self.modules: list[tuple[Class, nn.Module]] = []
        self.changed_state: list[str] = []
        """The attributes, other than parameters and buffers, that calls have changed."""

    def take(self, stored: Any, live: Any, path: str = "") -> Any:
        live = as_tensor(live)
        if type(stored) not in COMPOUNDS:
            return stored if type(live) is type(stored) and repr(live) == repr(stored) else self._new_record(live, path)
        key = (id(stored), id(live))
        if key not in self._done:
            self._done[key] = self._renew(stored, live, path), live
            if isinstance(stored, StoredTensor | StoredObject):
                self.renewed.setdefault(stored, self._done[key][0])
                self.values.setdefault(stored, live)
        return self._done[key][0]

    def _renew(self, stored: Any, live: Any, path: str) -> Any:
        match stored:
            case StoredObject() if live is not None:
                return self._object(stored, live, path)
            case StoredTensor() if isinstance(live, Tensor):
                return self._tensor(stored, live)
            case Reduced(function=("torch", "device")) if live is not None:
                return stored
            case Reduced() if isinstance(live, enum.Enum):
                return stored if live.value == stored.arguments else Reduced(stored.function, live.value)
            case Reduced() if isinstance(live, list | dict):
                items = self.take(untagged(stored), live, path)
                return (
                    stored if items is untagged(stored) else replace(stored, arguments=(items, *stored.arguments[1:]))
                )
            case list() | tuple() if isinstance(live, list | tuple):
                # Further items are of the first one's type.
                patterns = chain(stored, repeat(stored[0] if stored else None))
                items = [self.take(pattern, item, path) for pattern, item in zip(patterns, live, strict=False)]
                return stored if _same(items, stored) else type(stored)(items)
            case dict() if isinstance(live, dict):
                items = {
                    self._new_record(key, path): self.take(stored.get(key), item, path) for key, item in live.items()
                }
                return stored if [*items] == [*stored] and _same([*items.values()], [*stored.values()]) else items
        return self._new_record(live, path)

    def _new_record(self, live: Any, path: str) -> Any:
        """A value for which the file has no pattern."""
        live = as_tensor(live)
        if live is None or isinstance(live, int | float | complex | str):
            return live
        if isinstance(live, Tensor):
            return self._storing.add("data", live)
        if isinstance(live, list | tuple):
            return (list if isinstance(live, list) else tuple)(self._new_record(item, path) for item in live)
        if isinstance(live, dict):
            return {self._new_record(key, path): self._new_record(item, path) for key, item in live.items()}
        if isinstance(live, torch.device):
            return Reduced(Global("torch", "device"), (str(live),))
        if not isinstance(live, nn.Module) and hasattr(live, "_jitkit_name"):
            blank = StoredObject(Global(*live._jitkit_name.rsplit(".", 1)), dict.fromkeys(live._jitkit_fields))
            return self._object(blank, live, path)
        raise misfit(path, f"is a {type(live).__name__}, which the file has no place for")

    def _tensor(self, stored: StoredTensor, live: Tensor) -> StoredTensor:
        # Two live tensors for one stored have come untied, and may need a record each.
        record = replace(stored) if stored in self._seen_tensors else stored
        self._seen_tensors.add(stored)
        qparams = qparams_of(live)
        if stored.quantizer is None:
            return self._storing.place(record, live)
        if qparams is None:
            raise misfit("a quantized tensor", "has been replaced by one that is not")
        scheme, scale, zero_point, *axis = stored.quantizer
        if axis and isinstance(scale, StoredTensor):
            scale = self.take(scale, qparams.scale.flatten())
            zero_point = self.take(zero_point, qparams.zero_point.flatten().to(zero_point.storage.dtype))
        elif axis:
            scale, zero_point = qparams.scale.flatten().tolist(), qparams.zero_point.flatten().tolist()
        elif torch.tensor(scale, dtype=torch.float32) != qparams.scale.cpu().float():
            scale = float(qparams.scale)
        if (scheme, scale, zero_point, *axis) != stored.quantizer:
            record = replace(record, quantizer=(scheme, scale, zero_point, *axis))
        return self._storing.place(record, qparams.levels(live.detach()).to(stored.storage.dtype))

    def _object(self, stored: StoredObject, live: Any, path: str) -> StoredObject:
        if packed.custom_class(stored):
            parts = {part: self.take(part, value, path) for part, value in packed.current_values(stored, live)}
            return substituted(stored, parts)
        source = self._contents.class_of(stored)
        if getattr(live, "_jitkit_name", None) != source.qualname and not can_stand_in(live, source, stored.state):
            raise misfit(path, f"is now a {type(live).__name__}, whose code or settings the file does not have")
        if isinstance(live, nn.Module):
            self.modules.append((source, live))
        if isinstance(live, ScriptModule):
            self._take_constants(source, live)
        if "__setstate__" in source.methods:
            state = self.take(stored.state, _state_in_eval_mode(live), path)
        else:
            state = {name: self._attribute(source, name, part, live, path) for name, part in stored.state.items()}
            state = stored.state if _same([*state.values()], [*stored.state.values()]) else state
        return stored if state is stored.state else StoredObject(stored.kind, state)

    def _attribute(self, source: Class, name: str, stored: Any, holder: Any, path: str) -> Any:
        if name == "training" and source.kind == "module":
            return False
        own, path = python_name(name), f"{path}.{name}".lstrip(".")
        if not hasattr(holder, own):
            if type(holder) is stock_class(source):
                return stored
            raise misfit(path, "has been removed")
        live = getattr(holder, own)
        taken = self.take(stored, live, path)
        if (
            taken is not stored
            and not isinstance(live, nn.Module)
            and stock_class(source) is None
            and name not in (*source.parameters, *source.buffers)
        ):
            self.changed_state.append(path)
        if stored is None and isinstance(taken, list | dict):
            kind = ast.unparse(source.attributes[name])
            return Reduced(TYPE_TAG, (taken, kind[len("Optional[") : -1] if kind.startswith("Optional[") else kind))
        return taken

    def _take_constants(self, source: Class, module: ScriptModule) -> None:
        for index in self._plan.users[source.qualname]:
            name, stored = self._plan.names.get(index), self._contents.constants[index]
            if name is not None:
                layer = module.get_submodule(name[0])
                self.take(stored, getattr(layer, name[1]) if name[1:] else layer, ".".join(name))
            elif index in module._jitkit_constants:
                self.take(stored, module._jitkit_constants[index], f"constant {index}")


def misfit(path: str, problem: str) -> JitkitError:
    return JitkitError(
        f"The model no longer fits its TorchScript file: {printable(path) or 'the model'} {problem}.\n"
        "Saving in the same format changes only weights. Put the stored layer back, or save as .onnx or .pt2."
    )


def _same(new: list[Any], old: Any) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))


def _state_in_eval_mode(live: Any) -> Any:
    before = vars(live).get("training")
    if isinstance(live, nn.Module):
        live.training = False
    try:
        with torch.no_grad():
            return call(live, "__getstate__")
    finally:
        if isinstance(live, nn.Module):
            live.training = bool(before)
