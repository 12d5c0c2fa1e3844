"""Finding the submodules that are exactly a layer of `torch.nn`."""

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node, map_arg

from jitkit_converters.export import nodes
from jitkit_converters.source.spelling import RESIZE_MODES
from jitkit_converters.source.tree import Construction, Part, Setting, held_by, scope_of

Given = dict[str, Any]
LayerSpec = tuple[str, Given, Given]
"""The name of a layer, its constructor's arguments, and the operator's argument for each of its tensors."""


def call_layer(*inputs: Any) -> Any:
    """The target of a node that calls `node.meta["layer"]`."""
    raise NotImplementedError("a listing is printed, never run")


def calls_of(graph: Graph) -> dict[Part, list[list[Node]]]:
    """For each submodule, the nodes of each of its calls."""
    members: dict[tuple[str, Part], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for frame in scope_of(node):
            members[frame].append(node)
    calls: dict[Part, list[list[Node]]] = defaultdict(list)
    for (_, part), inside in members.items():
        calls[part].append(inside)
    return calls


def use_stock_layers(graph: Graph, root: Part) -> None:
    found: dict[Part, list[tuple[Node, Construction]]] = defaultdict(list)
    for node in graph.nodes:
        if match := _match(node):
            found[match[0]].append((node, match[1]))
    calls = calls_of(graph)
    for part, uses in found.items():
        main = {node for node, _ in uses}
        alone = all(_is_only_the_layer(inside, main) for inside in calls[part])
        if part is not root and alone and len({repr(made) for _, made in uses}) == 1:
            part.stock = uses[0][1]
            for node, _ in uses:
                _replace(node, part)
            for node in (node for inside in calls[part] for node in inside):
                node.meta["scope"] = scope_of(node)[:-1]
                if _counts_batches(node):
                    graph.erase_node(node)
    nodes.remove_unused(graph)


def _match(node: Node) -> tuple[Part, Construction] | None:
    name = nodes.operator_name(node)
    recipe = _RECIPES.get(name.rstrip("_"))
    if recipe is None or (made := recipe(name, dict(node.kwargs))) is None:
        return None
    layer, settings, tensors = made
    variable: list[Node] = []
    map_arg(settings, variable.append)
    held = {key: held_by(item) for key, item in tensors.items() if item is not None}
    owners = {each.owner if each else None for each in held.values()} or {part for _, part in scope_of(node)[-1:]}
    owner = owners.pop() if len(owners) == 1 else None
    if variable or owner is None or owner.children or any(each and each.name != key for key, each in held.items()):
        return None
    if scope_of(node) and not owner.within(scope_of(node)[-1][1]):
        return None
    if name.startswith("adaptive_max") and any(user.args[1:] != (0,) for user in node.users):
        return None
    return (owner, construction(layer, settings)) if _holds_the_same(owner, layer, settings) else None


def _holds_the_same(part: Part, layer: str, settings: Given) -> bool:
    try:
        with torch.device("meta"):
            state = getattr(nn, layer)(**settings).state_dict(keep_vars=True)
    except (ValueError, TypeError, RuntimeError, AssertionError):
        return False
    if "num_batches_tracked" not in part.tensors:
        state.pop("num_batches_tracked", None)
    theirs = {name: (t.shape, t.dtype, isinstance(t, nn.Parameter)) for name, t in state.items()}
    return theirs == {name: (h.tensor.shape, h.tensor.dtype, h.role == "parameter") for name, h in part.tensors.items()}


def construction(layer: str, settings: Given) -> Construction:
    parameters = inspect.signature(nn.RNNBase if layer in ("LSTM", "GRU", "RNN") else getattr(nn, layer)).parameters
    defaults = {name: ... if each.default is each.empty else each.default for name, each in parameters.items()}
    defaults |= {"nonlinearity": "tanh"} | ({"p": ...} if "Dropout" in layer else {})
    if "Pool" in layer and settings.get("stride") == settings.get("kernel_size", ...):
        settings = settings | {"stride": None}
    return Construction(f"nn.{layer}", tuple(Setting(name, item, defaults[name]) for name, item in settings.items()))


def _is_only_the_layer(inside: list[Node], main: set[Node]) -> bool:
    def belongs(node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in main
        makes_state = bool(node.users) and all(user in main and user.meta.get("zero_state") for user in node.users)
        is_size = isinstance(nodes.value(node), torch.SymInt)
        return (
            node in main or is_size or _counts_batches(node) or (makes_state and nodes.operator_name(node) == "zeros")
        )

    return all(map(belongs, inside)) and sum(node in main for node in inside) == 1


def _counts_batches(node: Node) -> bool:
    held = held_by(node.kwargs.get("self"))
    return nodes.mutates(node) and not node.users and held is not None and held.name == "num_batches_tracked"


def _replace(node: Node, part: Part) -> None:
    given: Any = node.kwargs
    inputs = [given["indices"] if "indices" in given else next(iter(given.values()))]
    if "hx" in given and not node.meta.get("zero_state"):
        inputs.append(given["hx"] if isinstance(given["hx"], Node) else tuple(given["hx"]))
    if nodes.operator_name(node).startswith("adaptive_max"):  # The layer returns no indices.
        node.meta["val"] = nodes.value(node)[0]
        for values in list(node.users):
            values.replace_all_uses_with(node)
    node.meta |= {"layer": part, "operator": node.target}
    node.target, node.args, node.kwargs = call_layer, tuple(inputs), {}


def _shape(item: Any) -> tuple[int, ...]:
    """Of a stored tensor. Anything else gets a shape that no layer has."""
    held = held_by(item)
    return tuple(held.tensor.shape) if held else (0, 0, 0)


def _sizes(item: Any) -> Any:
    if not isinstance(item, list | tuple):
        return item
    return item[0] if len(set(item)) == 1 else tuple(item) or None


def _pick(given: Given, *names: str) -> Given:
    return {name: _sizes(given[name]) for name in names if name in given}


def _tensors(given: Given, *names: str) -> Given:
    return {name: given[name] for name in names}


def _linear(name: str, given: Given) -> LayerSpec:
    outputs, inputs = (0, *_shape(given["weight"]))[-2:]
    settings = {"in_features": inputs, "out_features": outputs, "bias": given["bias"] is not None}
    return "Linear", settings, _tensors(given, "weight", "bias")


def _convolution(name: str, given: Given) -> LayerSpec:
    first, second, *kernel = _shape(given["weight"])
    transposed = "transpose" in name
    inputs, outputs = (first, second * given["groups"]) if transposed else (second * given["groups"], first)
    settings = {"in_channels": inputs, "out_channels": outputs, "kernel_size": _sizes(kernel)}
    settings |= _pick(given, "stride", "padding", "output_padding", "dilation", "groups")
    layer = f"Conv{'Transpose' if transposed else ''}{name[-2:]}"
    return layer, settings | {"bias": given["bias"] is not None}, _tensors(given, "weight", "bias")


def _batch_norm(name: str, given: Given) -> LayerSpec | None:
    rank = nodes.value(given["input"]).dim()
    if not nodes.is_training_flag(given["training"]):
        return None
    settings = {"num_features": _shape(given["running_mean"])[0], **_pick(given, "eps", "momentum")}
    tensors = _tensors(given, "weight", "bias", "running_mean", "running_var")
    return f"BatchNorm{min(max(rank - 2, 1), 3)}d", settings | {"affine": given["weight"] is not None}, tensors


def _layer_norm(name: str, given: Given) -> LayerSpec:
    shape = given["normalized_shape"]
    settings = {"normalized_shape": shape[0] if len(shape) == 1 else tuple(shape), "eps": given["eps"]}
    settings["elementwise_affine"] = given["weight"] is not None
    if name == "rms_norm":
        return "RMSNorm", settings, _tensors(given, "weight")
    settings["bias"] = given["bias"] is not None or given["weight"] is None
    return "LayerNorm", settings, _tensors(given, "weight", "bias")


def _group_norm(name: str, given: Given) -> LayerSpec | None:
    channels = nodes.value(given["input"]).shape[1]
    settings = {"num_groups": given["num_groups"], "num_channels": channels, "eps": given["eps"]}
    settings["affine"] = given["weight"] is not None
    return ("GroupNorm", settings, _tensors(given, "weight", "bias")) if isinstance(channels, int) else None


def _instance_norm(name: str, given: Given) -> LayerSpec | None:
    shape = nodes.value(given["input"]).shape
    if given["running_mean"] is not None or not isinstance(shape[1], int) or len(shape) not in (3, 4, 5):
        return None
    settings = {"num_features": shape[1], "eps": given["eps"], "affine": given["weight"] is not None}
    return f"InstanceNorm{len(shape) - 2}d", settings, _tensors(given, "weight", "bias")


def _embedding(name: str, given: Given) -> LayerSpec:
    count, width = (0, *_shape(given["weight"]))[-2:]
    padding = None if given["padding_idx"] == -1 else given["padding_idx"]
    settings = {"num_embeddings": count, "embedding_dim": width, "padding_idx": padding}
    return "Embedding", settings | _pick(given, "scale_grad_by_freq", "sparse"), _tensors(given, "weight")


def _recurrent(name: str, given: Given) -> LayerSpec | None:
    weights = given.get("params", ())
    if "batch_first" not in given or (given["dropout"] and not nodes.is_training_flag(given["train"])):
        return None
    kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if given["has_biases"] else 2]
    directions = ("", "_reverse")[: 1 + given["bidirectional"]]
    keys = [f"{kind}_l{i}{way}" for i in range(given["num_layers"]) for way in directions for kind in kinds]
    if len(keys) != len(weights):
        return None
    settings: Given = {"input_size": _shape(weights[0])[1], "hidden_size": _shape(weights[1])[1]}
    settings |= _pick(given, "num_layers") | ({"nonlinearity": name[4:]} if name.startswith("rnn") else {})
    settings |= {"bias": given["has_biases"], **_pick(given, "batch_first", "dropout", "bidirectional")}
    return name.partition("_")[0].upper(), settings, dict(zip(keys, weights, strict=True))


def _dropout(name: str, given: Given) -> LayerSpec | None:
    layer = "Dropout"
    if name.startswith("feature"):
        layer += f"{nodes.value(next(iter(given.values()))).dim() - 2}d"
    if not nodes.is_training_flag(given["train"]) or not hasattr(nn, layer):
        return None
    return layer, {"p": given["p"], "inplace": name.endswith("_")}, {}


def _hardtanh(name: str, given: Given) -> LayerSpec:
    if (given["min_val"], given["max_val"]) == (0, 6):
        return "ReLU6", {"inplace": name.endswith("_")}, {}
    return "Hardtanh", _pick(given, "min_val", "max_val") | {"inplace": name.endswith("_")}, {}


def _prelu(name: str, given: Given) -> LayerSpec:
    return "PReLU", {"num_parameters": (*_shape(given["weight"]), 0)[0]}, _tensors(given, "weight")


def _upsample(name: str, given: Given) -> LayerSpec | None:
    if "scale_factors" not in given:
        return None
    settings = {"size": _sizes(given["output_size"]), "scale_factor": _sizes(given["scale_factors"])}
    settings |= {
        "mode": RESIZE_MODES[name.removeprefix("upsample_")],
        "align_corners": given.get("align_corners") or None,
    }
    return "Upsample", settings, {}


def _plain(layer: str, *names: str, inplace: bool = False) -> Callable[[str, Given], LayerSpec | None]:
    def recipe(name: str, given: Given) -> LayerSpec | None:
        if given.get("dtype") is not None or (name.endswith("_") and not inplace):
            return None
        return layer, _pick(given, *names) | ({"inplace": name.endswith("_")} if inplace else {}), {}

    return recipe


_WINDOW = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "count_include_pad", "divisor_override")
_ACTIVATIONS = ("ReLU", "ReLU6", "SiLU", "Mish", "SELU", "Hardswish", "Hardsigmoid")
_RECIPES: dict[str, Callable[[str, Given], LayerSpec | None]] = {
    "linear": _linear,
    **{f"conv{kind}{rank}d": _convolution for kind in ("", "_transpose") for rank in (1, 2, 3)},
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _layer_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "embedding": _embedding,
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    "dropout": _dropout,
    "feature_dropout": _dropout,
    "hardtanh": _hardtanh,
    "prelu": _prelu,
    **{f"upsample_{kind}": _upsample for kind in RESIZE_MODES},
    **{f"adaptive_max_pool{rank}d": _plain(f"AdaptiveMaxPool{rank}d", "output_size") for rank in "123"},
    **{layer.lower(): _plain(layer, inplace=True) for layer in _ACTIVATIONS},
    "leaky_relu": _plain("LeakyReLU", "negative_slope", inplace=True),
    "elu": _plain("ELU", "alpha", inplace=True),
    "gelu": _plain("GELU", "approximate"),
    "softplus": _plain("Softplus", "beta", "threshold"),
    "sigmoid": _plain("Sigmoid"),
    "tanh": _plain("Tanh"),
    "softmax": _plain("Softmax", "dim"),
    "log_softmax": _plain("LogSoftmax", "dim"),
    "flatten": _plain("Flatten", "start_dim", "end_dim"),
    "pixel_shuffle": _plain("PixelShuffle", "upscale_factor"),
    **{
        f"{kind}_pool{rank}d": _plain(f"{kind.title()}Pool{rank}d", *_WINDOW)
        for kind in ("max", "avg")
        for rank in "123"
    },
    **{f"adaptive_avg_pool{rank}d": _plain(f"AdaptiveAvgPool{rank}d", "output_size") for rank in "123"},
}
