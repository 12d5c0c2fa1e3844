"""A detector's last layers, and giving them other classes. Gradients tell which of their rows make which class."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.adapt.head import fresh_rows
from jitkit.adapt.usage import requiring_grad
from jitkit.core.devices import device_of
from jitkit.core.intercept import Calls
from jitkit.core.isolation import evaluating
from jitkit.core.state import find_state, format_of, name_of, state_of
from jitkit.model import load
from jitkit.saving.attached_head import become
from jitkit.tasks.detection.detectors import Detector
from jitkit.tasks.detection.sizes import size_changes
from jitkit.tasks.detection.torchvision import Torchvision
from jitkit_converters.errors import JitkitError

_LAYERS = ("Convolution", "Addmm", "Mm", "Bmm", "Linear", "Matmul")
_RARE = 0.01
"""The score with which a new class starts, as in Lin et al., "Focal Loss for Dense Object Detection" (2017)."""


@dataclass(frozen=True)
class ClassRows:
    axis: int
    classes: Tensor
    """For each row along the axis. -1 for a row of boxes or of objectness."""
    is_bias: bool


def last_layers(model: nn.Module, detector: Detector, image: Tensor) -> set[str]:
    if isinstance(detector, Torchvision):
        return detector.last_layers()
    with evaluating(model), torch.enable_grad():
        return set(_nearest_layers(model, detector.candidates(model, image)))


def replace_classes(
    model: nn.Module, detector: Detector, image: Tensor, width: int, kept: Mapping[int, int], seed: int
) -> None:
    """In place. `kept` has the old column of each new one that keeps its weights."""
    named, generator = dict(model.named_parameters()), torch.Generator().manual_seed(seed)
    found = _class_rows(model, detector, image)
    tensors = {
        name: _resized(named[name].detach(), rows, detector, width, kept, generator) for name, rows in found.items()
    }
    state, own = find_state(model), format_of(model)
    if state is None or own is None or isinstance(detector, Torchvision) or width == detector.width:
        if state is None:
            for name, tensor in tensors.items():
                named[name].data, named[name].grad = tensor, None
        else:
            state.loaded = state.loaded.source_file.resize_head(model, tensors, 0, 0)
        if isinstance(detector, Torchvision):
            detector.set_width(width)
        return
    last = {name: (rows.axis, rows.classes == detector.width - 1) for name, rows in found.items()}
    changes = size_changes(model, image, last, detector.width, width)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = Path(folder, f"model{own.suffixes[0]}")
        own.write_resized(state_of(model).loaded, tensors, changes, file)
        become(model, load(file, device_of(model)))


def _nearest_layers(model: nn.Module, output: Tensor) -> dict[str, bool]:
    """The parameters between `output` and the first layer on each way back from it, and whether each is added."""
    names, found = {id(parameter): name for name, parameter in model.named_parameters()}, dict[str, bool]()
    pending, seen = [output.grad_fn] if output.grad_fn else [], set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            own = [leaf for child in _children(node) if (leaf := _parameter_behind(child)) is not None]
            is_layer = bool(own) and any(kind in node.name() for kind in _LAYERS)
            found |= {names[id(p)]: is_layer or "Add" in node.name() for p in own if id(p) in names}
            pending += [] if is_layer else _children(node)
    return found


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _parameter_behind(node: Any) -> Tensor | None:
    while len(children := _children(node)) == 1 and not any(kind in node.name() for kind in _LAYERS):
        node = children[0]
    return getattr(node, "variable", None)


def _class_rows(model: nn.Module, detector: Detector, image: Tensor) -> dict[str, ClassRows]:
    named, width = dict(model.named_parameters()), detector.width
    if isinstance(detector, Torchvision):
        return {name: ClassRows(0, rows, name.endswith("bias")) for name, rows in detector.class_rows()}
    weights = [parameter for parameter in named.values() if parameter.is_floating_point()]
    # A softmax would tie each class to the rows of all others.
    uncoupled = Calls({"softmax"}, lambda _: detector.background is not None)
    with evaluating(model), requiring_grad(model, weights), torch.enable_grad():
        with uncoupled:
            tensors = detector.tensors(model, image)
        scores = detector.decoder.class_columns(tensors)
        layers, columns = _nearest_layers(model, scores), torch.arange(width, device=scores.device)
        # Each pass asks which rows reach the classes whose number has one bit set, or has it clear.
        halves = [(columns >> bit) & 1 == value for bit in range(max(width - 1, 1).bit_length()) for value in (0, 1)]
        inputs, scale = [named[name] for name in layers], 1 / scores.detach().abs().clamp(min=1e-20)
        passes = [torch.autograd.grad(scores, inputs, scale * half, True) for half in halves] if layers else []
    found = {}
    for (name, is_added), gradients in zip(layers.items(), zip(*passes, strict=True), strict=True):
        reached = torch.stack(gradients).cpu() != 0
        if reached.any() and (placed := _classes_along(reached, width)):
            found[name] = ClassRows(*placed, is_added and named[name].numel() == len(placed[1]))
    if not found:
        raise JitkitError(f"Cannot find the layers that make the {width} class scores of {name_of(model)}.")
    return found


def _classes_along(reached: Tensor, width: int) -> tuple[int, Tensor] | None:
    """`reached` is [passes, *the tensor's shape]. Gives the axis on which no row reaches two classes."""
    axes = range(reached.dim() - 1)
    if width == 1 and reached.dim() == 3:  # A matrix with one column or one row.
        axes = sorted(axes, key=lambda axis: reached.shape[axis + 1])  # type: ignore[assignment]
    for axis in axes:
        rows = reached.movedim(axis + 1, 1).reshape(len(reached), reached.shape[axis + 1], -1).any(2)
        clear, is_set = rows[0::2], rows[1::2]
        if not (clear & is_set).any():
            classes = (is_set * 2 ** torch.arange(len(is_set))[:, None]).sum(0)
            return axis, classes.where(rows.any(0), -1)
    return None


def _resized(
    old: Tensor, rows: ClassRows, detector: Detector, width: int, kept: Mapping[int, int], generator: torch.Generator
) -> Tensor:
    """Each anchor has a run of rows for the classes, or else each class has a run of rows."""
    old, classes, parts, start = old.movedim(rows.axis, 0), rows.classes.tolist(), [], 0
    while start < len(classes):
        if classes[start] < 0:
            parts.append(old[start : (start := start + 1)])
            continue
        each = classes.index(1, start) - start if detector.width > 1 and 1 in classes[start:] else 1
        end = start + each * detector.width
        if classes[start:end] != [label for label in range(detector.width) for _ in range(each)]:
            raise JitkitError("The rows of the last layer are in no order that --new-head can follow.")
        block = old[start:end].unflatten(0, (detector.width, each))
        parts.append(_fresh_block(block, rows.is_bias, detector, width, kept, generator).flatten(0, 1))
        start = end
    return torch.cat(parts).movedim(0, rows.axis).contiguous()


def _fresh_block(
    block: Tensor, is_bias: bool, detector: Detector, width: int, kept: Mapping[int, int], generator: torch.Generator
) -> Tensor:
    fresh, is_weight = fresh_rows(block, 0, width, generator, {}), block[0, 0].numel() > 1
    if detector.background is not None:
        # Against a background that keeps its weights, a new class starts as the average object.
        objects = [label for label in range(detector.width) if label != detector.background] or [0]
        fresh = block[objects].mean(0) + (fresh if is_weight else torch.zeros_like(fresh))
    elif is_bias:
        # Where objectness tells objects from the rest, the classes only have to share them.
        chance = 1 / max(width, 2) if detector.layout.objectness else _RARE
        fresh.fill_(math.log(chance / (1 - chance)))
    fresh[list(kept)] = block[list(kept.values())]
    return fresh
