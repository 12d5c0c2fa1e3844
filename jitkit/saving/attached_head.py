"""Making a pooled head part of a model, so that it is saved like any other layer."""

from __future__ import annotations

import copy
import functools
import inspect
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from jitkit.core.devices import device_of
from jitkit.core.extra_files import extra_files_of, set_extra_files
from jitkit.core.isolation import evaluating
from jitkit.core.metadata import ModelMetadata
from jitkit.core.state import format_of, metadata_of, set_metadata, state_of
from jitkit.probing.inputs import working_inputs
from jitkit.runtime.adoption import adopt, named_tensors
from jitkit.saving.writing import SaveOptions
from jitkit_converters.pooled_head import PooledHead
from jitkit_converters.weights import tensors_of

_POOLING = ("output", "axes", "first", "mask")


def attach(model: nn.Module, head: PooledHead, inputs: tuple[Any, ...]) -> bool:
    """In place. Tells whether the model's code had to be rebuilt, as for a format that cannot be edited."""
    rebuilt, base = False, type(model).__bases__[-1]
    if (own := format_of(model)) is None:
        _extend(model, head)
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            file = Path(folder, f"{state_of(model).path.stem}{own.suffixes[0]}")
            try:
                own.write_with_head(state_of(model).loaded, head, file)
            except NotImplementedError:
                from jitkit.saving.conversion import convert  # torch's exporter takes long to import.

                _extend(model, head)
                convert(model, file, own, inputs, SaveOptions(), same_format=False)
                rebuilt = True
            become(model, adopt(own.read(file), file, base).to(device_of(model)))
    described = {name: getattr(head, name) for name in _POOLING}
    set_metadata(model, replace(metadata_of(model), attached_head=described))
    return rebuilt


def follow_attached_head(model: nn.Module, given: Mapping[str, Tensor], record: ModelMetadata) -> None:
    """Give the model the head that was attached when these weights were trained, if that is all they differ in."""
    described, own = record.attached_head, tensors_of(model)
    if described is None or metadata_of(model).attached_head is not None:
        return
    shapes = [(2, *record.input_shape)] if record.input_shape else None
    inputs = working_inputs(model, shapes) or working_inputs(model)
    added = [tensor for name, tensor in given.items() if name not in own and tensor.dim() == 2]
    if inputs is None or len(added) != 1:
        return
    head = PooledHead(added[0].shape[1], len(added[0]), device=device_of(model))
    try:
        vars(head).update({name: described[name] for name in _POOLING} | {"axes": tuple(described["axes"])})
        with evaluating(model):
            head(head.features(model(*inputs), inputs).float())
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError):
        return  # The record is of another model, and the tensors that do not fit will be listed.
    attach(trial := copy.deepcopy(model), head, inputs)
    if {name: t.shape for name, t in tensors_of(trial).items()} == {name: t.shape for name, t in given.items()}:
        become(model, trial)


def _extend(model: nn.Module, head: PooledHead) -> None:
    name, backbone = "classifier", type(model)
    while hasattr(model, name):
        name = f"new_{name}"

    @functools.wraps(backbone.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        layer, outputs = cast(PooledHead, self.get_submodule(path)), backbone.forward(self, *args, **kwargs)
        inputs = args
        if kwargs and layer.mask is not None:
            bound = inspect.signature(backbone.forward).bind(self, *args, **kwargs)
            inputs = bound.args[1:] if len(bound.args) > layer.mask + 1 else _with_mask(layer.mask, kwargs)
        return layer(layer.features(outputs, inputs).to(layer.weight.dtype))

    path = name
    model.add_module(name, head)
    if isinstance(model, nn.Sequential):  # It would call the head itself, without the pooling.
        model.add_module(name, nn.Identity())
        model.get_submodule(name).add_module("dense", head)
        path = f"{name}.dense"
    model.__class__ = type(backbone.__name__, (backbone,), {"forward": forward, "__module__": backbone.__module__})


def _with_mask(place: int, kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Keywords come in any order, so the mask is told by its name if it has one."""
    named = [value for name, value in kwargs.items() if "mask" in name]
    return (named[0],) * (place + 1) if named else tuple(kwargs.values())


def become(model: nn.Module, other: nn.Module) -> None:
    """The caller holds `model`, so that object itself takes the other's class and contents."""
    before, state = state_of(model), state_of(other)
    off = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    extra_files = extra_files_of(model)
    model.__class__ = type(other)
    vars(model).clear()
    vars(model).update(vars(other))
    set_extra_files(model, extra_files)
    state.path, state.loaded = before.path, replace(state.loaded, module=model)
    state.metadata = replace(before.metadata, classes=None, loss=None, output=None)
    if state.loaded.fixed_batch is not None:
        state.real_tensors = dict(named_tensors(model))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name not in off)
