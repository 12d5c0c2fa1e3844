"""Operators that an old libtorch lacks, or that only the exporter uses, in terms of long-standing ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from jitkit_converters.export import nodes
from jitkit_converters.torchscript.export import syntax


@dataclass(frozen=True)
class OperatorCall:
    """A call to be replaced. Indexing gives an argument's text."""

    node: Node
    texts: dict[str, str]
    assign: Callable[[str], str]
    """Adds a statement, and gives the name of its result."""

    def __getitem__(self, name: str) -> str:
        return self.texts[name]

    def given(self, name: str) -> Any:
        """An argument's value, or a stand-in with its shape and dtype."""
        item = self.node.kwargs.get(name)
        return nodes.value(item) if isinstance(item, Node) else item


def _attention(step: OperatorCall) -> str:
    query, key, value = step["query"], step["key"], step["value"]
    if step.given("enable_gqa"):
        repeats = step.assign(f"torch.floordiv(torch.size({query}, -3), torch.size({key}, -3))")
        key, value = (step.assign(f"torch.repeat_interleave({each}, {repeats}, -3)") for each in (key, value))
    scale = f"torch.pow(float(torch.size({query}, -1)), -0.5)" if step.given("scale") is None else step["scale"]
    scores = step.assign(f"torch.matmul(torch.mul({query}, {scale}), torch.transpose({key}, -2, -1))")
    if step.given("is_causal"):
        future = step.assign(f"torch.triu(torch.ones_like({scores}, dtype={syntax.NUMBERS[torch.bool]}), 1)")
        scores = step.assign(f"torch.masked_fill({scores}, {future}, -inf)")
    weights = f"torch.softmax({scores}, -1)"
    if (mask := step.given("attn_mask")) is not None:
        hidden = f"torch.masked_fill({scores}, torch.logical_not({step['attn_mask']}), -inf)"
        scores = step.assign(hidden if mask.dtype == torch.bool else f"torch.add({scores}, {step['attn_mask']})")
        weights = _softmax_or_zeros(step, scores, "-1")
    if step.given("dropout_p"):
        weights = f"torch.dropout({weights}, {step['dropout_p']}, self.training)"
    return f"torch.matmul({step.assign(weights)}, {value})"


def _softmax_or_zeros(step: OperatorCall, scores: str, dim: str) -> str:
    masked = step.assign(f"torch.all(torch.eq({scores}, -inf), {dim}, True)")
    return f"torch.masked_fill(torch.softmax(torch.masked_fill({scores}, {masked}, 0), {dim}), {masked}, 0)"


def _rms_norm(step: OperatorCall) -> str:
    x, dims = step["input"], list(range(-len(step.given("normalized_shape")), 0))
    eps = torch.finfo(step.given("input").dtype).eps if step.given("eps") is None else step["eps"]
    result = f"torch.mul({x}, torch.rsqrt(torch.add(torch.mean(torch.pow({x}, 2), {dims}, True), {eps})))"
    return result if step.given("weight") is None else f"torch.mul({result}, {step['weight']})"


def _gelu(step: OperatorCall) -> str:
    x = step["self"]
    if step.given("approximate") == "none":
        return f"torch.gelu({x})"
    inner = step.assign(f"torch.mul(torch.add({x}, torch.pow({x}, 3), alpha=0.044715), 0.7978845608028654)")
    return f"torch.mul(torch.mul({x}, 0.5), torch.add(torch.tanh({inner}), 1))"


def _pad(step: OperatorCall) -> str:
    x, widths, mode = step["self"], step["pad"], step.given("mode")
    if mode == "constant":
        return f"torch.constant_pad_nd({x}, {widths}, {'0' if step.given('value') is None else step['value']})"
    if mode == "circular":
        return f"torch.pad({x}, {widths}, {step['mode']})"
    name = "reflection" if mode == "reflect" else "replication"
    return f"torch.{name}_pad{len(step.given('pad')) // 2}d({x}, {widths})"


def _unflatten(step: OperatorCall) -> str:
    x, dim = step["self"], step.given("dim") % step.given("self").dim()
    before, after = (f"torch.slice(torch.size({x}), {a}, {b}, 1)" for a, b in ((0, dim), (dim + 1, nodes.END)))
    return f"torch.reshape({x}, torch.add(torch.add({before}, {step['sizes']}), {after}))"


def _squeeze(step: OperatorCall) -> str:
    """A list of axes came with torch 2.0. From the last to the first, the others keep their numbers."""
    x, dims = step["self"], step.given("dim")
    if not isinstance(dims, list | tuple):
        return f"torch.squeeze({x})" if dims is None else f"torch.squeeze({x}, {step['dim']})"
    for dim in sorted({each % max(step.given("self").dim(), 1) for each in dims}, reverse=True):
        x = f"torch.squeeze({x}, {dim})"
    return x


def _cast(step: OperatorCall) -> str:
    return f"torch.to({step['self']}, {syntax.literal(nodes.value(step.node).dtype)}, False, True)"


def _item(step: OperatorCall) -> str:
    return f"{syntax.type_of(nodes.value(step.node))}(torch.item({step['self']}))"


def _text(template: str) -> Callable[[OperatorCall], str]:
    return lambda step: template.format_map(step.texts)


SUBSTITUTES: dict[str, Callable[[OperatorCall], str]] = {
    "scaled_dot_product_attention": _attention,
    "_safe_softmax": lambda step: _softmax_or_zeros(step, step["self"], step["dim"]),
    "rms_norm": _rms_norm,
    "gelu": _gelu,
    "pad": _pad,
    "squeeze": _squeeze,
    "unflatten": _unflatten,
    "_to_copy": _cast,
    "item": _item,
    "_local_scalar_dense": _item,
    "sym_size": _text("torch.size({self}, {dim})"),
    "sym_numel": _text("torch.numel({self})"),
    "sym_stride": _text("torch.stride({self}, {dim})"),
    "_unsafe_index": _text("torch.index({self}, {indices})"),
    "_unsafe_view": _text("torch.reshape({self}, {size})"),
    "mT": _text("torch.transpose({self}, -2, -1)"),
    "numpy_T": lambda step: f"torch.permute({step['self']}, {list(range(step.given('self').dim()))[::-1]})",
    "concat": _text("torch.cat({tensors}, {dim})"),
    "concatenate": _text("torch.cat({tensors}, {dim})"),
}
