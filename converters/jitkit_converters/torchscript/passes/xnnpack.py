"""Files from `optimize_for_mobile`, whose XNNPACK operators torch no longer has, rewritten with plain ones."""

import ast
import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.torchscript.file.contents import Contents
from jitkit_converters.torchscript.file.faults import Fault
from jitkit_converters.torchscript.file.packed import custom_class
from jitkit_converters.torchscript.file.pickling import NewStorages, dumps
from jitkit_converters.torchscript.file.stored import StoredObject, StoredTensor, untagged
from jitkit_converters.torchscript.file.syntax import Function, Use, constant_of, parse_program

RUNS = {
    "prepacked::linear_clamp_run": "linear",
    "prepacked::conv2d_clamp_run": "conv2d",
    "prepacked::conv2d_transpose_clamp_run": "conv_transpose2d",
}
_DECLARATION = re.compile(rb"^ +\S+ [=:] __torch__\.torch\.classes\.xnnpack\.\w+\n", re.MULTILINE)


def is_context(value: Any) -> bool:
    return isinstance(value, StoredObject) and (custom_class(value) or "").startswith("xnnpack.")


def without_xnnpack(contents: Contents, storages: dict[str, Tensor]) -> Contents:
    """`contents` itself if it has no such operator. Otherwise the weights become constants, with new `storages`."""
    source = contents.class_of(contents.root)
    if not any(use.operator in RUNS for method in source.methods.values() for use in method.uses):
        return contents
    rewriting = _Rewriting(contents, storages)
    edits = [edit for method in source.methods.values() for edit in rewriting.edits(method)]
    code = _DECLARATION.sub(b"", contents.program.edited(source.file, edits))
    state = {name: value for name, value in contents.root.state.items() if not is_context(value)}
    root = StoredObject(contents.root.kind, state)
    constants = tuple(None if is_context(each) else each for each in rewriting.constants)
    entries = {
        **{name: data for name, data in contents.entries.items() if "/classes/xnnpack." not in name},
        source.file: code,
        "data.pkl": dumps(root),
        "constants.pkl": dumps(constants),
    }
    entries.pop(f"{source.file}.debug_pkl", None)
    program = parse_program({file: entries[file] for file in contents.program.texts if file in entries})
    return replace(contents, program=program, root=root, constants=constants, entries=entries)


class _Rewriting:
    def __init__(self, contents: Contents, storages: dict[str, Tensor]) -> None:
        self.storages = storages
        # With bytecode the file is saved as it is, and its tensors stay where they are.
        self.new = None if contents.bytecode else NewStorages("constants", {*storages, *contents.entries})
        self.state = contents.root.state
        self.constants = list(contents.constants)
        self.added: dict[Any, str] = {}

    def edits(self, method: Function) -> list[tuple[ast.expr, str]]:
        """Each call is edited around its input, which may hold another such call."""
        edits = [edit for use in method.uses if use.operator in RUNS for edit in self._call_edits(method, use)]
        holders = [value for value in method.definitions.values() if is_context(self._context(method, value))]
        return edits + [(value, "None") for value in holders]

    def _context(self, method: Function, node: ast.expr) -> Any:
        index = constant_of(method.resolve(node))
        return self.state.get(method.own_attribute(node)) if index is None else self.constants[index]

    def _call_edits(self, method: Function, use: Use) -> list[tuple[ast.expr, str]]:
        context = self._context(method, use.call.args[1])
        if not is_context(context):
            raise Fault("an XNNPACK operator is not given packed weights")
        weight, bias, *settings, low, high = map(untagged, context.state)
        if RUNS[use.operator] == "conv_transpose2d":
            settings[3], settings[4] = settings[4], settings[3]  # The plain operator takes the groups first.
        texts = [[*map(int, each)] if isinstance(each, list) else int(each) for each in settings]
        function, rest = (
            f"torch.{RUNS[use.operator]}",
            ", ".join(map(str, [*map(self._constant, (weight, bias)), *texts])),
        )
        low, high = (None if end is None or math.isinf(end) else float(end) for end in (low, high))
        if (low, high) == (0, None):
            function, rest = f"torch.relu({function}", f"{rest})"
        elif (low, high) != (None, None):
            function, rest = f"torch.clamp({function}", f"{rest}), {low}, {high}"
        return [(use.call.func, function), (use.call.args[1], rest)]

    def _constant(self, tensor: Any) -> str:
        if tensor is None:
            return "None"
        if tensor not in self.added:
            self.added[tensor] = f"CONSTANTS.c{len(self.constants)}"
            self.constants.append(self._among_constants(tensor))
        return self.added[tensor]

    def _among_constants(self, tensor: StoredTensor) -> StoredTensor:
        if self.new is None or tensor.storage.folder == "constants":
            return tensor
        values = tensor.view(self.storages[tensor.storage.entry]).clone(memory_format=torch.contiguous_format)
        moved = self.new.add(values)
        self.storages[moved.storage.entry] = values.flatten().view(torch.uint8)
        return moved
