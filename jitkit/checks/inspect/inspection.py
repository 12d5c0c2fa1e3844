"""Everything that `jitkit inspect` tells of a file, whether or not it runs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.adapt.head import find_head
from jitkit.checks.inspect.outline import Layer, graph_outline, module_outline
from jitkit.core.state import state_of
from jitkit.model import findings_of, load
from jitkit.probing.inputs import GivenShapes, input_specs, runnable_inputs
from jitkit.probing.labelled import output_leaves
from jitkit.probing.maps import find_scores
from jitkit.probing.running import outputs_of
from jitkit_converters.detection import detect
from jitkit_converters.errors import JitkitError, UnsupportedError
from jitkit_converters.protocol import Axis, Description, Finding, TensorSummary, ValueSpec
from jitkit_converters.torch_compat import tree_flatten_with_path


@dataclass(frozen=True)
class Port:
    """An input or output."""

    name: str
    dtype: str | None
    shape: tuple[Axis, ...] | None
    declared: bool = True
    """False where the shape is only that of a run."""


@dataclass(frozen=True)
class HeadSummary:
    parameters: tuple[str, ...]
    outputs: int
    ends_in: tuple[str, ...]


@dataclass(frozen=True)
class Inspection:
    format: str
    producer: str
    versions: Mapping[str, Any]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    layers: tuple[Layer, ...]
    parameters: tuple[TensorSummary, ...]
    operators: Mapping[str, int]
    methods: tuple[str, ...]
    extra_files: tuple[str, ...]
    metadata: Mapping[str, str]
    head: HeadSummary | None
    findings: tuple[Finding, ...]
    missing: tuple[str, ...]


def inspect_file(path: Path, input_shapes: GivenShapes = None) -> Inspection:
    """A file that is sound but cannot run is described as far as it goes; a damaged one is refused."""
    own, model, inputs, missing = detect(path), None, None, tuple[str, ...]()
    try:
        model = load(path)
    except UnsupportedError as refusal:
        problems, missing = [Finding("cannot_run", str(refusal))], refusal.missing
    file = own.describe(path)
    if model is not None:
        file, problems = _as_loaded(file, model), []
        input_specs(model, input_shapes)  # A mistake in the given shapes is the user's to see.
        try:
            inputs = runnable_inputs(model, input_shapes)
        except JitkitError as refusal:
            problems.append(Finding("not_run", f"The shapes inside and the head are not known. {refusal}"))
    layers = graph_outline(file, model, inputs) if model is None or own.names_values else module_outline(model, inputs)
    outputs = head = None
    if model is not None and inputs is not None:
        outputs, head = outputs_of(model, inputs), _head(model, inputs)
    return Inspection(
        own.name,
        file.producer,
        file.versions,
        _ports(file.signature.inputs, inputs or ()),
        _output_ports(file.signature.outputs, outputs),
        tuple(layers),
        file.tensors,
        file.operators,
        file.methods,
        file.extra_files,
        file.metadata,
        head,
        (*(findings_of(model) if model is not None else ()), *problems),
        missing,
    )


def _as_loaded(file: Description, model: nn.Module) -> Description:
    loaded = state_of(model).loaded
    tensors = [
        TensorSummary(name, tuple(p.shape), _named(p.dtype), p.requires_grad, loaded.aliases.get(name))
        for name, p in model.named_parameters()
    ]
    metadata = {**file.metadata, **({"jitkit": loaded.metadata} if loaded.metadata else {})}
    return replace(file, signature=loaded.signature, tensors=tuple(tensors), metadata=metadata)


def _ports(specs: tuple[ValueSpec, ...], seen: tuple[Any, ...]) -> tuple[Port, ...]:
    ports = []
    for spec, value in zip(specs, (*seen, *[None] * len(specs)), strict=False):
        if spec.shape is None and isinstance(value, Tensor):
            ports.append(Port(spec.name, _named(value.dtype), tuple(value.shape), declared=False))
        else:
            kind = None if spec.kind == "tensor" else spec.kind
            ports.append(Port(spec.name, _named(spec.dtype) if spec.dtype else kind, spec.shape))
    return tuple(ports)


def _output_ports(specs: tuple[ValueSpec, ...], outputs: Any) -> tuple[Port, ...]:
    if outputs is None:
        return _ports(specs, ())
    leaves, _ = tree_flatten_with_path(outputs)
    if len(tables := output_leaves(outputs)) == len(specs) < len(leaves):  # A ZipMap is shown as a table.
        return _ports(specs, tuple(tables))
    if len(leaves) != len(specs) or isinstance(outputs, dict):
        steps = [[str(getattr(step, "key", getattr(step, "idx", step))) for step in path] for path, _ in leaves]
        specs = tuple(ValueSpec(".".join(path) or "output") for path in steps)
    return _ports(specs, tuple(leaf for _, leaf in leaves))


def _head(model: nn.Module, inputs: tuple[Any, ...]) -> HeadSummary | None:
    with suppress(JitkitError, RuntimeError):  # Not every model has scores, or a backward pass.
        spec = find_scores(model, inputs)
        head = find_head(model, inputs, spec)
        if head is not None or spec.final_activation:
            return HeadSummary(tuple(head.axes) if head else (), spec.num_classes, spec.final_activation)
    return None


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
