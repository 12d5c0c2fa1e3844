"""An ONNX file less its weights, from which the same file is written with new ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from onnx import AttributeProto, ModelProto, TensorProto
from torch import Tensor, nn

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.codegen import naming
from jitkit_converters.onnx.codegen.lowering import Program
from jitkit_converters.onnx.codegen.module import as_held, install
from jitkit_converters.onnx.file import external_data, protos, tensors
from jitkit_converters.onnx.file.protos import Site
from jitkit_converters.onnx.ops.dtypes import DTYPES, type_name
from jitkit_converters.onnx.writeback import edits, head
from jitkit_converters.protocol import Finding, Loaded
from jitkit_converters.torch_compat import fetch

METADATA_KEY = "jitkit"
_INLINE_LIMIT = protos.MAX_FILE_BYTES - 2**24
_SMALL_BYTES = 1024


@dataclass(frozen=True)
class Place:
    """Where one of the module's tensors is saved."""

    slot: int | None
    """None for a tensor that the exporter had merged into another."""
    data_type: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class OnnxSourceFile:
    skeleton: bytes
    """The model, with the slots of `places` and `kept` empty."""
    program: Program
    places: Mapping[str, Place]
    kept: Mapping[int, Tensor]
    """The stored tensors, by slot, that the skeleton lacks and the module does not hold as the file had them."""
    slots: Mapping[str, int]
    """The slot of every stored tensor."""
    findings: tuple[Finding, ...]
    metadata: str | None
    tolerance: float
    aliases: Mapping[str, str]
    new_inputs: Mapping[tuple[int, int], Tensor] = field(default_factory=dict)
    """Constants that have changed, by the site of their node and the index of their input."""
    format: str = "onnx"
    extra_files: Mapping[str, str] = field(default_factory=dict)

    def loaded(self, module: nn.Module) -> Loaded:
        plan = self.program.plan
        fields = (self.findings, self.metadata, None, plan.fixed_batch, self.tolerance)
        return Loaded(module, plan.signature, self, *fields, aliases=self.aliases, extra_files=self.extra_files)

    def write(self, module: nn.Module, path: Path, metadata: str | None) -> list[Finding]:
        return self.write_edited(module, path, metadata, lambda model, sites: None)

    def write_edited(
        self, module: nn.Module, path: Path, metadata: str | None, edit: Callable[[ModelProto, list[Site]], None]
    ) -> list[Finding]:
        """`write`, with a last change to the model. `edit` also gets its nodes by their sites."""
        naming.prepare_scopes(module, self.program.scopes)
        model = ModelProto.FromString(self.skeleton)
        slots, sites = protos.slots(model), protos.sites(model)
        values = {name: self._saved(module, name) for name in self.places}
        contents = dict(self.kept)
        contents |= {place.slot: values[name] for name, place in self.places.items() if place.slot is not None}
        findings = _store(path, [(slots[index], contents[index]) for index in sorted(contents)], len(self.skeleton))
        edits.set_inputs(model, [(*sites[site], index, value) for (site, index), value in self.new_inputs.items()])
        findings.extend(self._part_aliases(model, sites, values))
        if metadata is not None:
            edits.set_metadata(model, METADATA_KEY, metadata)
        edit(model, sites)
        path.write_bytes(model.SerializeToString())
        return findings

    def resize_head(self, module: nn.Module, tensors: Mapping[str, Tensor], old: int, new: int) -> Loaded:
        model = ModelProto.FromString(self.skeleton)
        slots = protos.slots(model)
        for name in tensors:
            if name not in self.places:
                raise head.refusal(f"it has no tensor {name!r}")
            if old != new and name in self.slots and isinstance(slots[self.slots[name]], AttributeProto):
                raise head.refusal(f"{name!r} is an attribute of its node, which also lists the classes")
        plan, changed = head.resize(self.program.plan, model, tensors, old, new)
        program, places = Program(plan), dict(self.places)
        for name, tensor in tensors.items():
            value = tensor.detach().to(fetch(module, naming.path(name)), copy=True)
            naming.put(module, name, as_held(program, name, value))
            places[name] = replace(places[name], shape=tuple(tensor.shape))
        install(module, program)
        replaced = {self.slots.get(name) for name in tensors}
        kept = {slot: tensor for slot, tensor in self.kept.items() if slot not in replaced}
        skeleton, inputs = model.SerializeToString(), {**self.new_inputs, **changed}
        resized = replace(self, skeleton=skeleton, program=program, places=places, kept=kept, new_inputs=inputs)
        return resized.loaded(module)

    def code(self, module: nn.Module) -> str:
        return self.program.source

    def __deepcopy__(self, memo: dict[int, Any]) -> OnnxSourceFile:
        return self

    def _saved(self, module: nn.Module, name: str) -> Tensor:
        """One of the module's tensors, in the type that the file has for it."""
        place = self.places[name]
        try:
            value = fetch(module, naming.path(name)).detach().cpu()
        except (KeyError, AttributeError) as error:
            raise _no_longer_fits(f"it has no tensor {name!r}") from error
        if value.shape != place.shape:
            raise _no_longer_fits(f"{name!r} has the shape {list(value.shape)}, and the file {list(place.shape)}")
        if qparams := self.program.plan.roles.qparams.get(name):
            if not value.isfinite().all():
                raise _out_of_range(name, place)
            stored, before = qparams.to_stored(value), self.kept.get(self.slots[name])
            # float32 cannot hold every int32, so what has not moved keeps its bits.
            return stored if before is None else torch.where(qparams.to_floats(before) == value, before, stored)
        stored = value.to(DTYPES[place.data_type])
        if stored.dtype != value.dtype and (stored.isinf() & value.isfinite()).any():
            raise _out_of_range(name, place)
        return stored

    def _part_aliases(self, model: ModelProto, sites: list[Site], values: Mapping[str, Tensor]) -> Iterator[Finding]:
        aliases = self.program.plan.roles.aliases
        sources = {name: values.get(alias.source) for name, alias in aliases.items()}
        if all(
            (values[name] == aliases[name].fill).all() if source is None else torch.equal(values[name], source)
            for name, source in sources.items()
        ):
            return
        edits.store_in_place_of(model, [(*sites[alias.site], values[name]) for name, alias in aliases.items()])
        yield Finding(
            "merged_weights_parted",
            f"{len(aliases)} Identity nodes that merged equal tensors are now tensors of their own, as these differ.",
        )


def _store(path: Path, contents: list[tuple[protos.Slot, Tensor]], other_bytes: int) -> list[Finding]:
    inline_bytes = other_bytes + sum(tensor.nbytes for slot, tensor in contents if not external_data.is_external(slot))
    outgrown = inline_bytes > _INLINE_LIMIT
    outside = []
    for slot, tensor in contents:
        if isinstance(slot, TensorProto) and (
            external_data.is_external(slot) or (outgrown and tensor.nbytes > _SMALL_BYTES)
        ):
            outside.append((slot, tensor))
        else:
            tensors.encode(slot, tensor)
    if outside:
        external_data.write(path.with_name(f"{path.name}.data"), outside)
    if outgrown:
        return [Finding("side_file_added", "The model has outgrown 2 GiB, so its weights now lie in a side file.")]
    return []


def _no_longer_fits(cause: str) -> JitkitError:
    return JitkitError(
        f"The model no longer fits its ONNX file: {cause}.\n"
        "Saving changes only the weights; use a new head to change the number of outputs."
    )


def _out_of_range(name: str, place: Place) -> JitkitError:
    return JitkitError(
        f"{name!r} has values that the file's {type_name(place.data_type)} cannot hold.\n"
        "Training has probably diverged: lower the learning rate."
    )
