"""Stored layers that are exactly torch's, as instances of its classes. They still run the stored code."""

import ast
from typing import Any

from torch import nn

from jitkit_converters.torch_compat import own_buffers, own_parameters
from jitkit_converters.torchscript.file.syntax import Class, literal_of

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_CLASSES = {
    f"__torch__.{kind.__module__}.{kind.__name__}": kind
    for kind in (nn.Linear, *_CONVOLUTIONS, *_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.Embedding)
}
_ARGUMENTS = {
    "aten::_convolution": "- - - stride padding dilation transposed output_padding groups",
    "aten::_convolution_mode": "- - - stride padding dilation groups",
    "aten::batch_norm": "- - - - - - momentum eps",
    "aten::instance_norm": "- - - - - - momentum eps",
    "aten::layer_norm": "- normalized_shape - - eps",
    "aten::rms_norm": "- normalized_shape - eps",
    "aten::group_norm": "- num_groups - - eps",
    "aten::embedding": "- - padding_idx scale_grad_by_freq sparse",
    "aten::linear": "",
    "aten::addmm": "",
    "aten::matmul": "",
}
"""What a trace of each layer calls, with the settings among the arguments."""
_DEFAULTS: dict[str, dict[str, Any]] = {
    "aten::_convolution_mode": {"groups": 1},
    "aten::layer_norm": {"eps": 1e-5},
    "aten::rms_norm": {"eps": None},
    "aten::group_norm": {"eps": 1e-5},
    "aten::embedding": {"padding_idx": None, "scale_grad_by_freq": False, "sparse": False},
}
"""Stored calls leave out the last arguments where they have these values."""
_BESIDE = {"aten::t", "aten::add_"}
_SIZES = {"in_features", "out_features", "in_channels", "out_channels", "num_features", "num_channels"}
_SIZES |= {"num_embeddings", "embedding_dim", "kernel_size"}
"""The settings that the code does not repeat."""
_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def stock_class(source: Class) -> type[nn.Module] | None:
    package = ".".join(part for part in source.qualname.split(".") if not part.startswith("___torch_mangle"))
    is_whole = {*source.parameters, *source.buffers} <= set(_TENSORS) and "__setstate__" not in source.methods
    return _CLASSES.get(package) if is_whole and "forward" in source.methods else None


def make_stock(layer: nn.Module, source: Class, classes: dict[type, type]) -> None:
    """Give a stored layer torch's class and attributes, if its code and tensors tell them all."""
    if (kind := stock_class(source)) is None or (settings := _settings(layer, source, kind)) is None:
        return
    stored = type(layer)
    if stored not in classes:

        def new(cls: type, *args: Any, **options: Any) -> Any:
            """Tools such as peft make a layer's like by calling its type, and `copy` calls it with nothing."""
            return kind(*args, **options) if args or options else object.__new__(cls)

        classes[stored] = type(stored.__name__, (stored, kind), {"__module__": stored.__module__, "__new__": new})
    layer.__class__ = classes[stored]
    vars(layer).update({name: value for name, value in settings.items() if name not in source.attributes})
    for name in _tensor_names(kind):
        if not hasattr(layer, name):
            (own_parameters if name in ("weight", "bias") else own_buffers)(layer)[name] = None


def can_stand_in(layer: Any, source: Class, state: dict[str, Any]) -> bool:
    """Whether the stored code computes what a new layer of torch's does, given that layer's tensors."""
    if (kind := stock_class(source)) is None or type(layer) is not kind:
        return False
    if any((state.get(name) is None) != (getattr(layer, name) is None) for name in _tensor_names(kind)):
        return False
    stated = {} if kind is nn.Linear else _stated(source)
    if stated is None:
        return False
    stated = {"padding_mode": "zeros", "max_norm": None} | stated
    ignored = {*_SIZES, "momentum"}
    return all(getattr(layer, name, value) == value for name, value in stated.items() if name not in ignored)


def _tensor_names(kind: type[nn.Module]) -> tuple[str, ...]:
    return _TENSORS[: 5 if kind in _NORMS else 1 if kind in (nn.Embedding, nn.RMSNorm) else 2]


def _stated(source: Class) -> dict[str, Any] | None:
    """The settings among a scripted class's constants, or else among the arguments of a trace's one operator."""
    nodes = dict(source.values)
    if not nodes:
        forward = source.methods["forward"]
        uses = [use for use in forward.uses if use.operator not in _BESIDE]
        if len(uses) != 1 or uses[0].operator not in _ARGUMENTS:
            return None
        nodes = dict(zip(_ARGUMENTS[uses[0].operator].split(), map(forward.resolve, uses[0].call.args), strict=False))
        nodes.pop("-", None)
        nodes = {name: ast.Constant(value) for name, value in _DEFAULTS.get(uses[0].operator, {}).items()} | nodes
        if literal_of(nodes.get("padding_idx")) == -1:
            nodes["padding_idx"] = ast.Constant(None)
    try:
        values = {name: ast.literal_eval(node) for name, node in nodes.items()}
    except ValueError:
        return None
    return {name: tuple(value) if type(value) is list else value for name, value in values.items()}


def _settings(layer: nn.Module, source: Class, kind: type[nn.Module]) -> dict[str, Any] | None:
    weight, mean = own_parameters(layer).get("weight"), own_buffers(layer).get("running_mean")
    if (stated := _stated(source)) is None:
        return None
    shape, found = () if weight is None else tuple(weight.shape), dict[str, Any]()
    if kind is nn.Linear and len(shape) == 2:
        found = {"out_features": shape[0], "in_features": shape[1]}
    elif kind is nn.Embedding and len(shape) == 2:
        found = {"num_embeddings": shape[0], "embedding_dim": shape[1]}
        stated = {"max_norm": None, "norm_type": 2.0} | stated
    elif kind in _CONVOLUTIONS and len(shape) > 2 and type(stated.get("groups")) is int:
        transposed = "Transpose" in kind.__name__
        sides = ("in_channels", "out_channels")[:: 1 if transposed else -1]
        found = dict(zip(sides, (shape[0], shape[1] * stated["groups"]), strict=True))
        found |= {"kernel_size": shape[2:], "transposed": transposed}
        stated = {"padding_mode": "zeros", "output_padding": (0,) * len(shape[2:])} | stated
    elif kind in _NORMS and (mean is None or "num_batches_tracked" in source.attributes):
        size = next((each.numel() for each in (weight, mean) if each is not None), None)
        found = {"affine": weight is not None, "track_running_stats": mean is not None}
        found |= {} if size is None else {"num_features": size}
    elif kind is nn.GroupNorm:
        found = {"affine": weight is not None} | ({"num_channels": shape[0]} if shape else {})
    elif kind in (nn.LayerNorm, nn.RMSNorm):
        found = {"elementwise_affine": weight is not None}
    settings = stated | found
    needed = {*getattr(kind, "__constants__", ())} - {*source.attributes}
    return settings if found and needed <= settings.keys() else None
