"""A new TorchScript archive from any module: one `forward` of plain operators, over a tree of named tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.fx import Graph

from jitkit_converters.export import nodes
from jitkit_converters.export.errors import CaptureError
from jitkit_converters.export.listing import Listing, listing
from jitkit_converters.export.names import unused
from jitkit_converters.export.program import Capture
from jitkit_converters.protocol import Finding
from jitkit_converters.torchscript.export import syntax
from jitkit_converters.torchscript.export.forward import forward_lines
from jitkit_converters.torchscript.file import pickling
from jitkit_converters.torchscript.file.archive import write_archive
from jitkit_converters.torchscript.file.stored import Global, StoredObject, StoredTensor

_ROOT = "Model"
_OWN_MEMBERS = ("training", "forward")
_OLDEST_VERSION = 3
# libtorch gives these operators their former meaning in an archive that is older than this.
_CHANGED_IN = {"div": 4, "full": 5, "linspace": 8, "logspace": 9}


@dataclass
class _Holder:
    """A module of the archive."""

    children: dict[str, _Holder] = field(default_factory=dict)
    tensors: dict[str, tuple[Tensor, str]] = field(default_factory=dict)
    """Each with its role: "parameter", "buffer" or "constant"."""

    def free_name(self, name: str) -> str:
        return unused(name or "_", {*self.children, *self.tensors, *_OWN_MEMBERS})


def write(capture: Capture, path: Path, metadata: str | None) -> list[Finding]:
    code = listing(capture)
    root, paths = _arrange(code)
    contents = _Contents()
    module = contents.add(root, forward_lines(code.graph, paths, f"__torch__.{_ROOT}"))

    def entries() -> Iterator[tuple[str, bytes | memoryview]]:
        yield from ((name, pickling.raw_bytes(tensor)) for name, tensor in contents.storages.tensors.items())
        if metadata is not None:
            yield "extra/jitkit.json", metadata.encode()
        yield "data.pkl", pickling.dumps(module)
        yield "code/__torch__.py", contents.code().encode()
        yield "constants.pkl", pickling.dumps(())
        yield "version", f"{_version(code.graph)}\n".encode()

    write_archive(path, "archive", entries())
    return list(code.findings)


def _arrange(code: Listing) -> tuple[_Holder, dict[str, tuple[str, ...]]]:
    """The tree that the tensors' names spell, and the attributes that lead to each."""
    root, paths = _Holder(), {}
    for key, tensor in (code.state | code.constants).items():
        if tensor.dtype not in pickling.STORAGE_KINDS or tensor.layout != torch.strided:
            raise CaptureError(f"TorchScript cannot store {key}, a tensor of {tensor.dtype}.")
        *above, last = key.split(".")
        holder, path = root, []
        for name in above:
            while name in holder.tensors or name in ("", *_OWN_MEMBERS):
                name += "_"
            holder = holder.children.setdefault(name, _Holder())
            path.append(name)
        role = "constant" if key in code.constants else "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
        last = holder.free_name(last)
        holder.tensors[last] = tensor, role
        paths[key] = (*path, last)
    return root, paths


class _Contents:
    def __init__(self) -> None:
        self.storages = pickling.NewStorages("data")
        self._classes: dict[tuple[str, ...], str] = {}
        self._stored: dict[int, StoredTensor] = {}

    def add(self, holder: _Holder, forward: list[str] | None = None) -> StoredObject:
        tensors = {name: self._tensor(tensor) for name, (tensor, _) in holder.tensors.items()}
        children = {name: self.add(child) for name, child in holder.children.items()}
        body = (
            f"__parameters__ = {_names(holder, 'parameter')}",
            # A constant is a plain attribute: `to()` moves those too, and they stay out of the state dict.
            f"__buffers__ = {_names(holder, 'buffer')}",
            "__annotations__ = []",
            *(syntax.declaration(name, "Tensor") for name in tensors),
            "training : bool",
            *(syntax.declaration(name, str(child.kind)) for name, child in children.items()),
            *(forward or ()),
        )
        name = self._classes.setdefault(body, _ROOT if forward else f"Layer{len(self._classes)}")
        return StoredObject(Global("__torch__", name), {**tensors, "training": False, **children})

    def code(self) -> str:
        return "".join(
            f"class {name}(Module):\n" + "".join(f"  {line}\n" for line in body) for body, name in self._classes.items()
        )

    def _tensor(self, tensor: Tensor) -> StoredTensor:
        if id(tensor) not in self._stored:
            self._stored[id(tensor)] = self.storages.add(
                tensor, isinstance(tensor, nn.Parameter) and tensor.requires_grad
            )
        return self._stored[id(tensor)]


def _names(holder: _Holder, wanted: str) -> str:
    return f"[{''.join(syntax.quoted(name) + ', ' for name, (_, role) in holder.tensors.items() if role == wanted)}]"


def _version(graph: Graph) -> int:
    """The lowest that keeps the code's meaning, since libtorch refuses any that is newer than itself."""
    return max(_CHANGED_IN.get(nodes.operator_name(node).rstrip("_"), _OLDEST_VERSION) for node in graph.nodes)
