"""What an export fixed and jitkit frees again: the mode, and the size of the last layer."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

Json = dict[str, Any]

SHAPED = {"view": "size", "reshape": "shape", "_unsafe_view": "size", "expand": "size"}
"""Operators that are given the whole shape of their result, and the name of that argument."""

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "native_dropout")
_NORMS = ("batch_norm", "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_FLAGS = {
    **dict.fromkeys((*_DROPOUTS, *_RECURRENT), "train"),
    **dict.fromkeys((*_NORMS, "rrelu"), "training"),
    "instance_norm": "use_input_stats",
}


def operator_name(node: Json) -> str:
    parts = node["target"].split(".")
    return parts[3] if len(parts) == 5 and parts[2] == "aten" else ""


def arguments(node: Json) -> dict[str, Json]:
    return {each["name"]: each["arg"] for each in node["inputs"]}


def all_nodes(graph: Json) -> Iterator[Json]:
    for node in graph["nodes"]:
        yield node
        for each in node["inputs"]:
            if "as_graph" in each["arg"]:
                yield from all_nodes(each["arg"]["as_graph"]["graph"])


def mode_flag(node: Json) -> str | None:
    """The argument that held the module's mode at export."""
    name = operator_name(node).rstrip("_")
    # Without stored statistics, a norm uses those of its input in either mode.
    if "norm" in name and "as_tensor" not in arguments(node).get("running_mean", {}):
        return None
    if name in _RECURRENT and not arguments(node).get("dropout", {}).get("as_float"):
        return None
    return _FLAGS.get(name)


def is_on(node: Json) -> bool:
    """Whether the node had training mode at export."""
    mode = _mode(node)
    return bool(mode.get("as_bool") or mode.get("as_float"))


def is_in_training(graph: Json) -> bool:
    """A layer that is on shows it. A bare call of dropout that is on beside layers that are off is its author's."""
    nodes = list(all_nodes(graph))
    on = list(filter(is_on, nodes))
    some_off = any(_mode(node).get("as_bool") is False or "no_training" in node["target"] for node in nodes)
    return any(map(_is_layer, on)) or (bool(on) and not some_off)


def _is_layer(node: Json) -> bool:
    innermost = node["metadata"].get("nn_module_stack", "").rpartition(",")[2]
    return "norm" in node["target"] or innermost.startswith("torch.nn.")


def in_eval_mode(program: Json) -> Json:
    program = copy.deepcopy(program)
    for mode in map(_mode, filter(is_on, all_nodes(program["graph_module"]["graph"]))):
        mode.update({"as_bool": False} if "as_bool" in mode else {"as_float": 0.0})
    return program


def _mode(node: Json) -> Json:
    return arguments(node).get(mode_flag(node) or "dropout_p", {})


def nodes_after(program: Json, head: Collection[str]) -> Iterator[Json]:
    """The nodes that are computed from the parameters named in `head`."""
    specs = [spec["parameter"] for spec in program["graph_module"]["signature"]["input_specs"] if "parameter" in spec]
    after = {spec["arg"]["name"] for spec in specs if spec["parameter_name"] in head}
    for node in program["graph_module"]["graph"]["nodes"]:
        if not after.isdisjoint(value_names(node["inputs"])):
            after.update(value_names(node["outputs"]))
            yield node


def with_other_width(program: Json, head: Collection[str], old: int, new: int) -> Json:
    """The program with `new` for `old` in the shapes that are computed from the tensors named in `head`."""
    program = copy.deepcopy(program)
    for node in nodes_after(program, head):
        shape = arguments(node).get(SHAPED.get(operator_name(node), ""), {})
        sizes = shape.get("as_ints") or [size.get("as_int") for size in shape.get("as_sym_ints", ())]
        if old in sizes[1:]:
            index = sizes.index(old, 1)
            next(iter(shape.values()))[index] = new if "as_ints" in shape else {"as_int": new}
    return program


def value_names(item: Any) -> Iterator[str]:
    """The tensors that a node's inputs or outputs name."""
    if isinstance(item, dict) and set(item) == {"name"}:
        yield item["name"]
    elif isinstance(item, dict | list):
        for each in item.values() if isinstance(item, dict) else item:
            yield from value_names(each)
