"""Writing a module back into the exported program that it came from."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.pt2_archive import PT2ArchiveWriter

from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Axis, Finding, Loaded, Signature, ValueSpec, text_or_bytes
from jitkit_converters.pt2 import repairs
from jitkit_converters.pt2.archive import DTYPES, METADATA, Archive, Place, entries_of
from jitkit_converters.pt2.repairs import Json
from jitkit_converters.pt2.runtime import compiled
from jitkit_converters.pt2.translation import Leaf, Translation, translate
from jitkit_converters.weights import held_tensors

_WRITTEN_BY_TORCH = ("archive_format", "archive_version", "byteorder", ".data/version", ".data/serialization_id")
_KINDS: dict[str, Any] = {"as_int": "int", "as_sym_int": "int", "as_float": "float", "as_sym_float": "float"}
_KINDS |= {"as_bool": "bool", "as_sym_bool": "bool"}
_IN_TRAINING = Finding(
    "exported_in_training",
    "The program was exported in training mode. Dropout and BatchNorm now follow train() and eval(), and are "
    "saved in eval mode.",
)
_LEFT_ON = Finding(
    "dropout_left_on",
    "A dropout is on although other layers were exported in eval mode. That is its author's choice, as for sampling, "
    "so it stays on and the outputs are random.",
)


@dataclass(frozen=True)
class ProgramSourceFile:
    archive: Archive
    stored_batch: int | None
    half: torch.dtype | None
    resized: tuple[tuple[int, int], ...] = ()
    """The old and new number of outputs, for each new head."""
    format: str = "pt2"

    def translation(self) -> Translation:
        return translate(self.archive.program, self.stored_batch, self.half)

    def code(self, module: nn.Module) -> str:
        return self.translation().code

    def loaded(self, module: nn.Module, translation: Translation) -> Loaded:
        graph, samples = self.archive.program["graph_module"]["graph"], self.archive.sample_inputs
        axes: dict[str, str] = {}
        inputs = tuple(_spec(name, tree, graph, axes) for name, tree in translation.inputs.items())
        outputs = tuple(_spec(name, Leaf(argument), graph, axes) for name, argument in translation.outputs)
        for old, new in self.resized:
            outputs = tuple(_with_width(spec, old, new) for spec in outputs)
        metadata = self.archive.entries.get(METADATA)
        return Loaded(
            module,
            Signature(inputs, outputs),
            self,
            findings=_mode_findings(graph),
            metadata=metadata.decode(errors="replace") if isinstance(metadata, bytes) else None,
            example_inputs=(*samples[0], *samples[1].values()) if samples else None,
            fixed_batch=self.stored_batch,
            extra_files={
                name.removeprefix("extra/"): text_or_bytes(data)
                for name, data in self.archive.entries.items()
                if name.startswith("extra/") and name != METADATA and isinstance(data, bytes)
            },
            may_keep_state=any(
                name.rpartition(".")[2] not in ("running_mean", "running_var", "num_batches_tracked")
                for name in self.archive.places
                if name not in self.archive.parameters
            ),
            tolerance=1e-2 if self.half else 1e-4,
        )

    def resize_head(self, module: nn.Module, tensors: Mapping[str, Tensor], old: int, new: int) -> Loaded:
        for key, tensor in tensors.items():
            above, _, name = key.rpartition(".")
            owner = module.get_submodule(above)
            is_parameter = isinstance(getattr(owner, name), nn.Parameter) and not isinstance(tensor, nn.Parameter)
            setattr(owner, name, nn.Parameter(tensor) if is_parameter else tensor)
        archive = replace(self.archive, program=repairs.with_other_width(self.archive.program, tensors, old, new))
        source_file = replace(self, archive=archive, resized=(*self.resized, (old, new)))
        translation = source_file.translation()
        vars(module)["_program"] = compiled(translation.code, translation.scope)
        return source_file.loaded(module, translation)

    def write(self, module: nn.Module, path: Path, metadata: str | None) -> list[Finding]:
        tensors = held_tensors(module)
        if self.resized:
            return self._export_again(module, path, metadata)
        unfit = [
            key for key, place in self.archive.places.items() if getattr(tensors.get(key), "shape", None) != place.shape
        ]
        unfit += [key for key in module.state_dict() if key not in self.archive.places]
        if unfit:
            raise JitkitError(
                f"The model no longer fits the program that it came from: {', '.join(unfit[:5])} changed. "
                "Write a new one: jitkit.save(model, path, rebuild=True)."
            )
        in_training = repairs.is_in_training(self.archive.program["graph_module"]["graph"])
        entries = self.archive.entries | ({} if metadata is None else {METADATA: metadata.encode()})
        if in_training:
            entries[self.archive.program_entry] = json.dumps(repairs.in_eval_mode(self.archive.program)).encode()
        with path.open("wb") as file, PT2ArchiveWriter(file) as writer:
            for name, data in self._filled(entries, tensors):
                writer.write_bytes(name, data)
        return [_IN_TRAINING] if in_training else []

    def _filled(self, entries: dict[str, bytes | int], tensors: dict[str, Tensor]) -> Iterator[tuple[str, bytes]]:
        by_entry: dict[str, list[tuple[Place, Tensor]]] = {}
        for key, place in self.archive.places.items():
            by_entry.setdefault(place.entry, []).append((place, tensors[key].detach()))
        for name, content in entries.items():
            if isinstance(content, int):
                raw = torch.zeros(content, dtype=torch.uint8)
                for place, tensor in by_entry[name]:
                    # Along an axis of stride 0, all elements are one.
                    distinct = tuple(slice(None) if stride else slice(1) for stride in place.strides)
                    place.within(raw)[distinct].copy_(tensor[distinct])
                yield name, raw.numpy().tobytes()
            elif name not in _WRITTEN_BY_TORCH:
                yield name, content

    def _export_again(self, module: nn.Module, path: Path, metadata: str | None) -> list[Finding]:
        """A program records the shape of each value, so one with a new head is exported again."""
        from jitkit_converters.export.errors import CaptureError
        from jitkit_converters.export.program import Example, capture
        from jitkit_converters.export.renaming import with_safe_names
        from jitkit_converters.pt2 import writer

        loaded = self.loaded(module, self.translation())
        specs = loaded.signature.inputs
        if loaded.example_inputs is None or any(spec.kind == "other" for spec in specs):
            raise JitkitError(f"{path.name} cannot be exported with its new head from here. Save it as .onnx or .pt.")
        free = tuple({i: size for i, size in enumerate(spec.shape or ()) if isinstance(size, str)} for spec in specs)
        try:
            captured = capture(
                with_safe_names(module)[0], Example(loaded.example_inputs, tuple(spec.name for spec in specs), free)
            )
            writer.write(captured, path, metadata or loaded.metadata)
        except CaptureError as error:
            raise JitkitError(f"{path.name} cannot be written with its new head: {error}") from error
        return [Finding("rebuilt", "The program was exported again, because its last layer has another size.")]


def _mode_findings(graph: Json) -> tuple[Finding, ...]:
    if not any(map(repairs.is_on, repairs.all_nodes(graph))):
        return ()
    return (_IN_TRAINING if repairs.is_in_training(graph) else _LEFT_ON,)


def _spec(name: str, tree: Any, graph: Json, axes: dict[str, str]) -> ValueSpec:
    if not isinstance(tree, Leaf):
        return ValueSpec(name, kind="other")
    ((kind, content),) = tree.argument.items()
    if kind != "as_tensor":
        return ValueSpec(name, kind=_KINDS.get(kind, "other"))
    meta = graph["tensor_values"][content["name"]]
    return ValueSpec(name, DTYPES[meta["dtype"]], tuple(_axis(size, i, axes) for i, size in enumerate(meta["sizes"])))


def _axis(size: Json, position: int, axes: dict[str, str]) -> Axis:
    if "as_int" in size:
        return int(size["as_int"])
    symbol = re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", size["as_expr"]["expr_str"])
    return symbol and axes.setdefault(symbol[1], "batch" if position == 0 and not axes else symbol[1])


def _with_width(spec: ValueSpec, old: int, new: int) -> ValueSpec:
    shape = list(spec.shape or ())
    if old not in shape[1:]:
        return spec
    shape[shape.index(old, 1)] = new
    return replace(spec, shape=tuple(shape))


def write_extra_files(path: Path, files: Mapping[str, str | bytes | None]) -> None:
    """Edit those of a staged archive."""
    edits = {f"extra/{name}": text.encode() if isinstance(text, str) else text for name, text in files.items()}
    old = path.rename(path.with_name(f"{path.name}.old"))
    with zipfile.ZipFile(old) as archive, path.open("wb") as file, PT2ArchiveWriter(file) as writer:
        for name, info in entries_of(archive, old).items():
            if name not in edits and name not in _WRITTEN_BY_TORCH:
                writer.write_bytes(name, archive.read(info))
        for name, content in edits.items():
            if content is not None:
                writer.write_bytes(name, content)
    old.unlink()
