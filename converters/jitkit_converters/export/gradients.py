"""A graph of code that takes gradients itself, as a force field does of its energy."""

from typing import Any

import torch
from torch import Tensor, nn

from jitkit_converters import torch_compat
from jitkit_converters.export.nodes import plain_output
from jitkit_converters.export.paths import Forward
from jitkit_converters.torch_compat import make_fx, tree_flatten


def with_backward_spelled_out(forward: Forward, self: nn.Module, *inputs: Any) -> Any:
    """`forward` for the exporter, which traces above autograd and so loses the tensors that a backward pass reads.

    The module is first traced below autograd, on the exporter's own tensors; the exporter then sees that graph.
    """
    stored = dict([*self.named_parameters(), *self.named_buffers()])
    leaves, structure = tree_flatten((stored, inputs))
    outputs = []
    decompositions: Any = torch.export.default_decompositions().materialize()

    def flat(*values: Any) -> list[Any]:
        tensors, arguments = structure.unflatten(values)
        with torch_compat.with_tensors(self, tensors):
            results, nesting = tree_flatten(plain_output(forward(self, *arguments)))
        outputs.append(nesting)
        return results

    with torch_compat.outside_the_trace(leaves):
        values = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        graph = make_fx(flat, decompositions)(*values)
    for node in graph.graph.nodes:  # It is the default, and onnxscript 0.7's full_like does not take it.
        node.kwargs = {name: each for name, each in node.kwargs.items() if each is not torch.preserve_format}
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return outputs[0].unflatten(graph.forward(*leaves))
