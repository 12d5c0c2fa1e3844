"""A model as a tree of layers, with the shapes that they give and the parameters that they hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from jitkit.checks.values import Recorder, intermediates
from jitkit.core.isolation import evaluating
from jitkit.probing.running import tensors_in
from jitkit_converters.protocol import Description

Shapes = tuple[tuple[int, ...], ...]
_MAX_LEVELS = 16


@dataclass(frozen=True)
class Layer:
    name: str
    """As `intermediates` takes it; one that ends in a slash only groups the rows below it."""
    kind: str
    depth: int
    outputs: Shapes
    parameters: int
    """With those of the layers inside it."""


def module_outline(model: nn.Module, inputs: tuple[Any, ...] | None) -> list[Layer]:
    """The submodules in the order of their first call or, where none is called, the single torch calls."""
    recorder = Recorder(None)
    if inputs is not None:
        with evaluating(model):
            recorder.run(model, inputs)
    if recorder.steps and not recorder.layers:
        return list(_steps(recorder))
    first_call: dict[str, int] = {}
    for position, name in enumerate(recorder.layers):
        for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
            first_call.setdefault(prefix, position)

    def below(module: nn.Module, prefix: str, depth: int) -> Iterator[Layer]:
        children = [(prefix + name, child) for name, child in module.named_children()]
        for name, child in sorted(children, key=lambda pair: first_call.get(pair[0], math.inf)):
            count = sum(parameter.numel() for parameter in child.parameters())
            yield Layer(name, type(child).__name__, depth, _shapes(recorder.values.get(name)), count)
            yield from below(child, f"{name}.", depth + 1)

    return list(below(model, "", 0))


def _steps(recorder: Recorder) -> Iterator[Layer]:
    counted: set[int] = set()
    for name, parameters in recorder.steps.items():
        count = sum(parameter.numel() for parameter in parameters if id(parameter) not in counted)
        counted.update(map(id, parameters))
        yield Layer(name, name.rpartition("_")[0], 0, _shapes(recorder.values[name]), count)


def graph_outline(description: Description, model: nn.Module | None, inputs: tuple[Any, ...] | None) -> list[Layer]:
    """The nodes, grouped where their names hold a path such as /layer1/conv/Conv."""
    values: Mapping[str, Any] = {}
    if model is not None and inputs is not None:
        with suppress(Exception), evaluating(model):  # The outline is of use without shapes, too.
            _, values = intermediates(model, None, *inputs)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()} if model is not None else {}
    rows = []
    for node in description.nodes:
        name = next(iter(node.outputs), "")
        if name in sizes:  # A Constant or Identity node that stands for a weight.
            continue
        count = sum(sizes.pop(value, 0) for value in node.inputs)
        if node.operator == "Constant" or (values and name not in values):
            sizes[name] = count  # A weight counts at the layer that it reaches.
        else:
            rows.append((node.name.split("/")[:-1], Layer(name, node.operator, 0, _shapes(values.get(name)), count)))
    return list(_grouped(rows, 0, 0))


def _grouped(rows: Sequence[tuple[list[str], Layer]], level: int, depth: int) -> Iterator[Layer]:
    for scope, members in itertools.groupby(rows, lambda row: row[0][: level + 1] if len(row[0]) > level else None):
        group = list(members)
        if scope is None or len(group) == 1 or level > _MAX_LEVELS:
            yield from (replace(layer, depth=depth) for _, layer in group)
        elif len(group) == len(rows) or not scope[-1]:
            yield from _grouped(group, level + 1, depth)
        else:
            count = sum(layer.parameters for _, layer in group)
            yield Layer("/".join([*scope, ""]), f"{len(group)} nodes", depth, group[-1][1].outputs, count)
            yield from _grouped(group, level + 1, depth + 1)


def _shapes(value: Any) -> Shapes:
    return tuple(tuple(leaf.shape) for leaf in tensors_in(value))
