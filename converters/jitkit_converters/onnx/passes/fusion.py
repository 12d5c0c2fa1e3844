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

from jitkit_converters.onnx.ops.activations import gelu, swish
from jitkit_converters.onnx.ops.arithmetic import add
from jitkit_converters.onnx.ops.linear import matmul
from jitkit_converters.onnx.passes.graph import Graph, Node
from jitkit_converters.torch_compat import functorch_is_active


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.ndim == 2 and bias.shape == weight.shape[1:] and x.is_floating_point():
        return F.linear(x, weight.T, bias)
    return add(matmul(x, weight), bias)


def standardize(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float) -> Tensor:
    if weight is None or bias is None:
        return F.layer_norm(x, x.shape[-1:], eps=epsilon)
    if weight.shape == bias.shape == x.shape[-1:]:
        return F.layer_norm(x, weight.shape, weight, bias, epsilon)
    return F.layer_norm(x, x.shape[-1:], eps=epsilon) * weight + bias


def phase(imaginary: Tensor, real: Tensor) -> Tensor:
    """0 for 0/0. In silence torch's FFT gives exact zeros, where a runtime's own gives rounding noise and no NaN."""
    return (imaginary / torch.where((real == 0) & (imaginary == 0), 1, real)).atan()


def softmax_or_zeros(x: Tensor, *, axis: int) -> Tensor:
    """Zeros for a row that is masked out. Replacing its NaNs afterwards, as the file does, leaves NaN gradients."""
    hidden = x.isneginf().all(axis, keepdim=True)
    return x.masked_fill(hidden, 0).softmax(axis).masked_fill(hidden, 0)


def attend(query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None = None, *, scale: float) -> Tensor:
    """`keys` is transposed, as the first product takes it. A query that may see no key gives zeros."""
    # vmap has no rule for the fused kernel, which also broadcasts less than the products do.
    if _fits_kernel(query, keys, value, mask) and not functorch_is_active():
        return F.scaled_dot_product_attention(query, keys.mT, value, mask, scale=scale)
    scores = query @ keys * scale
    return (scores.softmax(-1) if mask is None else softmax_or_zeros(scores + mask, axis=-1)) @ value


def _fits_kernel(query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if not (query.ndim == keys.ndim == value.ndim == 4 and query.shape[:2] == keys.shape[:2] == value.shape[:2]):
        return False
    if mask is None:
        return True
    sizes = zip(mask.shape[::-1], (keys.shape[3], *query.shape[2::-1]), strict=False)
    return 2 <= mask.ndim <= 4 and mask.dtype in (query.dtype, torch.float32) and all(m in (n, 1) for m, n in sizes)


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
            "Atan": (self._phase,),
            "Div": (self._norm,),
            "Mul": (self._gelu, self._silu),
            "MatMul": (self._attention,),
            "Where": (self._zeros_for_masked,),
        }
        if not _is_plain(node):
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
                    return _call(node, gelu, scaled[0])
        return None

    def _phase(self, node: Node) -> Node | None:
        ratio = self._made(node.inputs[0], "Div")
        return ratio and _call(node, phase, *ratio.inputs)

    def _silu(self, node: Node) -> Node | None:
        return next((_call(node, swish, x) for gate, x in self._either(node, "Sigmoid") if gate.inputs == (x,)), None)

    def _guarded_softmax(self, node: Node | None) -> Node | None:
        """The Softmax in `Where(IsNaN(softmax), 0, softmax)`."""
        if node is None or len(node.inputs) != 3 or self._number(node.inputs[1]) != 0:
            return None
        test, softmax = self._made(node.inputs[0], "IsNaN"), self._made(node.inputs[2], "Softmax", reads=2)
        return softmax if test and softmax and test.inputs == softmax.outputs and softmax.opset >= 13 else None

    def _zeros_for_masked(self, node: Node) -> Node | None:
        softmax = self._guarded_softmax(node)
        return softmax and _call(node, softmax_or_zeros, *softmax.inputs, axis=softmax.attributes.get("axis", -1))

    def _attention(self, node: Node) -> Node | None:
        weights, value = node.inputs
        softmax = self._made(weights, "Softmax") or self._guarded_softmax(self._made(weights, "Where"))
        if softmax is None:
            return None
        axis = softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1)
        masked = self._made(softmax.inputs[0], "Add")
        for scores, mask in (masked.inputs, masked.inputs[::-1]) if masked else [(softmax.inputs[0], "")]:
            scores, scale = self._scaled(scores) or (scores, 1.0)
            product = self._made(scores, "MatMul")
            if not product or not self._varying.issuperset(product.inputs):
                continue
            if axis == -1 or (axis == 3 and all(map(self._has_four_axes, product.inputs))):
                (query, first), (keys, second) = (self._scaled(name) or (name, 1.0) for name in product.inputs)
                return _call(node, attend, query, keys, value, mask, scale=scale * first * second)
        return None

    def _has_four_axes(self, value: str) -> bool:
        node = self._producers.get(value)
        return node is not None and node.op_type == "Transpose" and len(node.attributes.get("perm", ())) == 4


def _is_plain(node: Node) -> bool:
    return not node.domain and node.step is None and node.opset >= 7 and len(node.outputs) == 1


def _call(node: Node, step: Callable[..., Tensor], *inputs: str, **attributes: Any) -> Node:
    return replace(node, op_type="", step=step, inputs=inputs, attributes=attributes)
