"""Writing a module back into the archive that it came from."""

import ast
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from jitkit_converters.errors import JitkitError, printable
from jitkit_converters.protocol import Finding, Loaded
from jitkit_converters.torch_compat import own_parameters
from jitkit_converters.torchscript.codegen.building import is_number
from jitkit_converters.torchscript.codegen.objects import ScriptModule, as_parameter, assign, attribute
from jitkit_converters.torchscript.file import legacy
from jitkit_converters.torchscript.file.archive import write_archive
from jitkit_converters.torchscript.file.contents import RECORD, Contents
from jitkit_converters.torchscript.file.faults import MALFORMED
from jitkit_converters.torchscript.file.pickling import dumps, raw_bytes
from jitkit_converters.torchscript.file.stored import StoredTensor, substituted, tensors_in
from jitkit_converters.torchscript.file.syntax import literal_of
from jitkit_converters.torchscript.passes.constants import ConstantPlan
from jitkit_converters.torchscript.passes.shapes import OutputSizes
from jitkit_converters.torchscript.writeback.snapshot import Snapshot, misfit
from jitkit_converters.torchscript.writeback.storing import Storing

Edits = Mapping[str, list[tuple[ast.expr, str]]]


@dataclass(frozen=True, eq=False)
class ArchiveSourceFile:
    contents: Contents
    plan: ConstantPlan
    text: str
    """The translated code."""
    mode_edits: Edits
    output_sizes: OutputSizes
    loaded: Mapping[str, Any]
    """The fields of `Loaded`, less the module and the source file."""
    bytecode_matches: Mapping[Any, Any]
    packed_contents: Contents | None
    """The file as it is, where `contents` has plain operators in place of XNNPACK's."""
    kept: Mapping[str, bytes]
    """The storages with bytes that the module does not hold."""
    traced_in_eval: Collection[str] = ()
    """The names of the classes whose code had eval mode fixed."""

    format = "torchscript"

    @property
    def mobile(self) -> bool:
        return self.contents.bytecode is not None

    def code(self, module: nn.Module) -> str:
        return self.text

    def write(self, module: nn.Module, path: Path, metadata: str | None) -> list[Finding]:
        storing = Storing({*self.contents.entries, *(each.storage.entry for each in self._written.tensors)}, self.kept)
        try:
            snapshot, trees = self._snapshot(module, storing)
            storing.assemble()
        except MALFORMED as error:
            raise misfit("", f"has a state that cannot be stored ({printable(error)})") from error
        _check_all_stored(module, snapshot)
        trees = substituted(trees, storing.moved)
        edits = self._edits(module, snapshot)
        entries = self._entries(trees, edits)
        if metadata is not None:
            entries[RECORD] = metadata.encode("utf-8", "surrogateescape")
        used = dict.fromkeys(tensor.storage.entry for tensor in tensors_in(trees))
        write_archive(path, self.contents.folder, chain(storing.entries(used), entries.items()))
        return list(self._findings(snapshot))

    def resize_head(self, module: nn.Module, tensors: Mapping[str, Tensor], old: int, new: int) -> Loaded:
        for name, tensor in tensors.items():
            path, _, own = name.rpartition(".")
            layer = module.get_submodule(path)
            setattr(layer, own, as_parameter(tensor) if own in own_parameters(layer) else tensor)
            for size in ("out_features", "out_channels", "num_features"):
                if getattr(layer, size, None) == old:
                    setattr(layer, size, new)
        for part in module.modules():
            if isinstance(part, ScriptModule):
                self._resize_shapes(part, old, new)
        return Loaded(module, source_file=self, **self.loaded)

    def _resize_shapes(self, module: ScriptModule, old: int, new: int) -> None:
        sizes = module._jitkit_output_sizes
        sizes.update(dict.fromkeys([stored for stored, now in sizes.items() if now == old] or [old], new))
        for qualname, name in self.output_sizes.attributes:
            if qualname == module._jitkit_name and attribute(module, name) == old:
                assign(module, name, new)

    @property
    def _written(self) -> Contents:
        """Bytecode needs the packed operators, and the runtimes that run bytecode still have them."""
        return self.packed_contents if self.packed_contents and self.contents.bytecode else self.contents

    def _snapshot(self, module: nn.Module, storing: Storing) -> tuple[Snapshot, tuple[Any, Any, Any]]:
        snapshot = Snapshot(self.contents, self.plan, storing)
        root = snapshot.take(self.contents.root, module)
        constants = substituted(self.contents.constants, snapshot.renewed)
        if self._written is not self.contents:
            tensors = {old: new for old, new in snapshot.renewed.items() if type(old) is StoredTensor}
            root, constants = substituted((self._written.root, self._written.constants), tensors)
        copies: dict[Any, Any] = {}
        for copy, constant in self.bytecode_matches.items():
            pairs = [(copy, constant)]
            if constant not in snapshot.values:
                pairs = list(zip(tensors_in(copy), tensors_in(constant), strict=True))
            copies |= {part: snapshot.take(part, snapshot.values[own]) for part, own in pairs if own in snapshot.values}
        return snapshot, (root, constants, substituted(self.contents.bytecode, copies))

    def _edits(self, module: nn.Module, snapshot: Snapshot) -> Edits:
        edits = defaultdict(list, {file: [*changes] for file, changes in self.mode_edits.items()})
        sizes = vars(module)["_jitkit_output_sizes"]
        for node, file in self.output_sizes.literals.items():
            if sizes.get(literal_of(node), literal_of(node)) != literal_of(node):
                edits[file].append((node, str(sizes[literal_of(node)])))
        if edits and self.contents.bytecode is not None:
            raise JitkitError(
                "The code of this mobile file would have to change (its mode, or a shape after the new head), and "
                "jitkit does not rewrite bytecode.\nSave as .onnx or .pt2, or start from a file without bytecode."
            )
        # These constants are only for people to read, and all layers of one class share them.
        instances = Counter(source for source, _ in snapshot.modules)
        for source, layer in snapshot.modules if self._written is self.contents else ():
            for name in ("in_features", "out_features", "in_channels", "out_channels"):
                stated, size = source.values.get(name), vars(layer).get(name)
                if stated and type(size) is int and size != literal_of(stated) and instances[source] == 1:
                    edits[source.file].append((stated, str(size)))
        return edits

    def _entries(self, trees: Any, edits: Edits) -> dict[str, bytes]:
        contents = self._written
        entries = dict(contents.entries)
        for file, changes in edits.items():
            for name in (file, *contents.program.repeats.get(file, ())):
                entries[name] = contents.program.edited(name, changes)
                entries.pop(f"{name}.debug_pkl", None)  # It locates the old text, and is optional.
        if contents.is_legacy:
            pairs = enumerate(zip(trees[1], contents.constants, strict=True))
            moved = {index: new for index, (new, old) in pairs if new is not old}
            entries["model.json"] = (
                legacy.with_tensors(entries["model.json"], moved) if moved else entries["model.json"]
            )
            return entries
        old = (contents.root, contents.constants, contents.bytecode)
        for name, tree, stored in zip(("data", "constants", "bytecode"), trees, old, strict=True):
            if tree is not stored:
                entries[f"{name}.pkl"] = dumps(tree)
        return entries

    def _findings(self, snapshot: Snapshot) -> Iterator[Finding]:
        if self.mode_edits:
            yield Finding(
                "saved_in_eval_mode", "The training mode that the trace fixed is eval mode in the saved code."
            )
        if self.packed_contents and self._written is self.contents:
            message = "The XNNPACK operators are saved as plain ones, which torch.jit.load takes and phones run too."
            yield Finding("xnnpack_unpacked", message)
        if snapshot.changed_state and not self.contents.is_legacy:
            message = (
                f"Calls have changed the model's state ({printable(', '.join(snapshot.changed_state))}), and the file "
                "holds it as it is now. If the model has a method that resets its state, call that before saving."
            )
            yield Finding("state_saved", message)


def unheld_storages(
    contents: Contents, stored: Contents, plan: ConstantPlan, matches: Mapping[Any, Any], storages: Mapping[str, Tensor]
) -> dict[str, bytes]:
    """Copies of the storages that the module may be unable to give back: those of inlined numbers, for instance."""
    held: set[Any] = set()
    for value in contents.objects:
        source = contents.program.classes.get(str(value.kind))
        if source and "__setstate__" not in source.methods and type(value.state) is dict:
            constants = [contents.constants[index] for index in plan.users.get(source.qualname, ())]
            parts = (*value.state.values(), *(each for each in constants if not is_number(each)))
            held.update(part for part in parts if type(part) is StoredTensor and not part.quantizer)
    held.update(copy for copy, constant in matches.items() if constant in held)
    tensors = stored.tensors if stored.bytecode else contents.tensors
    unheld = {tensor.storage.entry for tensor in tensors if tensor not in held}
    return {entry: bytes(raw_bytes(storages[entry])) for entry in unheld}


def _check_all_stored(module: nn.Module, snapshot: Snapshot) -> None:
    layers = {id(layer) for _, layer in snapshot.modules}
    taken = layers | {id(value) for value in snapshot.values.values()}
    for path, layer in module.named_modules():
        for name, child in layer.named_children() if id(layer) in layers else ():
            # A parametrized weight has been read as the layer computes it.
            if id(child) in taken or name == "parametrizations":
                continue
            weights = {id(parameter) for parameter in child.parameters()}
            if weights and weights.isdisjoint(taken):
                raise misfit(f"{path}.{name}".lstrip("."), "has been added, and the file's code does not use it")
