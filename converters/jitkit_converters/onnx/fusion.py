"""Putting torch's fused kernels back where an exporter wrote a layer out in pieces.

Only the generated code changes, never the file. A pattern matches only if nothing else reads the values inside it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.graph import Graph, Node


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.ndim == 2 and bias.shape == weight.shape[1:] and x.is_floating_point():
        return F.linear(x, weight.T, bias)
    return (x @ weight if x.is_floating_point() else (x.cpu() @ weight.cpu()).to(x.device)) + bias


def standardize(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float) -> Tensor:
    if weight is None or bias is None:
        return F.layer_norm(x, x.shape[-1:], eps=epsilon)
    if weight.shape == bias.shape == x.shape[-1:]:
        return F.layer_norm(x, weight.shape, weight, bias, epsilon)
    return F.layer_norm(x, x.shape[-1:], eps=epsilon) * weight + bias


def erf_gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


def silu(x: Tensor) -> Tensor:
    return F.silu(x)


def attend(query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None = None, *, scale: float) -> Tensor:
    """`keys` is transposed, as the first product takes it."""
    fits = query.ndim == 4 and query.shape[:2] == keys.shape[:2] == value.shape[:2] and keys.ndim == value.ndim == 4
    if fits and mask is not None:
        scores = (*query.shape[:3], keys.shape[3])
        fits = 2 <= mask.ndim <= 4 and all(
            m == s or m == 1 for m, s in zip(mask.shape[::-1], scores[::-1], strict=False)
        )
    if fits and not torch._C._are_functorch_transforms_active():  # vmap has no rule for the fused kernel.
        mask = None if mask is None else mask.to(query.dtype).clamp(min=torch.finfo(query.dtype).min)
        return F.scaled_dot_product_attention(query, keys.mT, value, mask, scale=scale)
    weights = query @ keys * scale
    return (weights if mask is None else weights + mask).softmax(-1) @ value


def fuse(graph: Graph, constants: Mapping[str, Tensor]) -> Graph:
    """The graph with the last node of each pattern replaced; the others are left for pruning."""
    matcher = _Matcher(graph, constants)
    return graph.rewrite(lambda node: [matcher.fused(node) or node])


class _Matcher:
    def __init__(self, graph: Graph, constants: Mapping[str, Tensor]) -> None:
        self._producers, self._constants, self._varying = graph.producers(), constants, graph.varying()
        bodies = [body for node in graph.walk() for body in node.bodies.values()]
        self._reads = Counter(name for node in graph.walk() for name in node.inputs)
        self._reads.update(name for item in (graph, *bodies) for name in item.outputs)

    def fused(self, node: Node) -> Node | None:
        rules = {
            "Add": (self._affine_norm, self._linear),
            "Div": (self._norm,),
            "Mul": (self._gelu, self._silu),
            "MatMul": (self._attention,),
        }
        if not _is_plain(node) or len(node.inputs) != 2:
            return None
        return next(filter(None, (rule(node) for rule in rules.get(node.op_type, ()))), None)

    def _made(self, value: str, op_type: str, reads: int = 1) -> Node | None:
        node = self._producers.get(value)
        return node if node and node.op_type == op_type and _is_plain(node) and self._reads[value] == reads else None

    def _either(self, node: Node, op_type: str) -> Iterator[tuple[Node, str]]:
        """Each operand that `op_type` makes, with the other operand."""
        for value, other in (node.inputs, node.inputs[::-1]):
            if made := self._made(value, op_type):
                yield made, other

    def _number(self, value: str) -> float | None:
        constant = self._constants.get(value)
        # One axis of size 1 broadcasts like none, against everything that these patterns compute on.
        is_number = constant is not None and constant.numel() == 1 and constant.ndim <= 1
        return float(constant.item()) if constant is not None and is_number and constant.is_floating_point() else None

    def _with_number(self, node: Node | None, expected: float | None = None) -> tuple[str, float] | None:
        """The operand of an Add, Mul or Div whose other is a number, and that number; a divisor's reciprocal."""
        for value, other in (
            () if node is None else (node.inputs, node.inputs[::-1])[: 1 if node.op_type == "Div" else 2]
        ):
            if number := self._number(other):
                number = 1 / number if node and node.op_type == "Div" else number
                if expected is None or math.isclose(number, expected, rel_tol=1e-6):
                    return value, number
        return None

    def _scaled(self, value: str, expected: float | None = None) -> tuple[str, float] | None:
        return self._with_number(self._made(value, "Mul") or self._made(value, "Div"), expected)

    def _linear(self, node: Node) -> Node | None:
        for product, bias in self._either(node, "MatMul"):
            if bias not in self._varying and product.inputs[1] not in self._varying:
                return _call(replace(node, label=f"{product.label} and its bias"), linear, *product.inputs, bias)
        return None

    def _last_axis_mean(self, value: str) -> str | None:
        mean = self._made(value, "ReduceMean")
        if mean is None or not mean.attributes.get("keepdims", 1):
            return None
        stored = self._constants.get(mean.input(1))
        return mean.inputs[0] if (mean.attributes.get("axes") if stored is None else stored.tolist()) == [-1] else None

    def _norm(self, node: Node) -> Node | None:
        centred, root = self._made(node.inputs[0], "Sub", reads=2), self._made(node.inputs[1], "Sqrt")
        if not centred or not root or self._last_axis_mean(centred.inputs[1]) != centred.inputs[0]:
            return None
        variance, epsilon = self._with_number(self._made(root.inputs[0], "Add")) or ("", 0)
        square = self._made(self._last_axis_mean(variance) or "", "Pow")
        if not square or square.inputs[0] != node.inputs[0] or self._number(square.inputs[1]) != 2:
            return None
        return _call(node, standardize, centred.inputs[0], epsilon=epsilon)

    def _affine_norm(self, node: Node) -> Node | None:
        for scaling, bias in self._either(node, "Mul"):
            for division, weight in self._either(scaling, "Div"):
                if norm := self._norm(division):
                    return _call(node, standardize, norm.inputs[0], weight, bias, **norm.attributes)
        return None

    def _gelu(self, node: Node) -> Node | None:
        """The product of x, 0.5 and 1 + erf(x / sqrt(2)), grouped in any way."""
        for inner, outer in self._either(node, "Mul"):
            factors = [*inner.inputs, outer]
            if not any(self._number(factor) == 0.5 for factor in factors):
                continue
            for factor in factors:
                shifted = self._with_number(self._made(factor, "Add"), 1)
                erf = shifted and self._made(shifted[0], "Erf")
                if erf and (scaled := self._scaled(erf.inputs[0], math.sqrt(0.5))) and scaled[0] in factors:
                    return _call(node, erf_gelu, scaled[0])
        return None

    def _silu(self, node: Node) -> Node | None:
        return next((_call(node, silu, x) for gate, x in self._either(node, "Sigmoid") if gate.inputs == (x,)), None)

    def _attention(self, node: Node) -> Node | None:
        softmax = self._made(node.inputs[0], "Softmax")
        if not softmax or not self._is_over_keys(softmax):
            return None
        masked = self._made(softmax.inputs[0], "Add")
        for scores, mask in (masked.inputs, masked.inputs[::-1]) if masked else [(softmax.inputs[0], "")]:
            scores, scale = self._scaled(scores) or (scores, 1.0)
            product = self._made(scores, "MatMul")
            if product and self._varying.issuperset(product.inputs) and self._has_last_axis(softmax, product):
                return _call(node, attend, *product.inputs, node.inputs[1], mask, scale=scale)
        return None

    def _is_over_keys(self, softmax: Node) -> bool:
        return softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1) in (-1, 3)

    def _has_last_axis(self, softmax: Node, product: Node) -> bool:
        """Axis 3 is the last only of four, which a Transpose before the product shows."""
        turned = self._producers.get(product.inputs[1])
        rank = len(turned.attributes.get("perm", ())) if turned and turned.op_type == "Transpose" else None
        query = self._producers.get(product.inputs[0])
        same = query is not None and query.op_type == "Transpose" and len(query.attributes.get("perm", ())) == 4
        return softmax.attributes.get("axis", -1) == -1 or (rank == 4 and same)


def _is_plain(node: Node) -> bool:
    return not node.domain and node.step is None and node.opset >= 7 and len(node.outputs) == 1


def _call(node: Node, step: Callable[..., Tensor], *inputs: str, **attributes: Any) -> Node:
    return replace(node, op_type="", step=step, inputs=inputs, attributes=attributes)
