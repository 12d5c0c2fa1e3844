"""Low-rank updates (LoRA). The model's structure never changes: the updates are added to its weights."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from jitkit.graph.intercept import call_name
from jitkit.isolation import evaluating

_LAYERS = {"linear", "addmm", "mm", "matmul", "bmm", "baddbmm", "einsum", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_LAYERS |= {"convolution", "multi_head_attention_forward"}
_LAYERS |= {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}


class LowRank(nn.Module):
    """For each weight W, factors that make it W + up @ down. `up` starts at zero, so the model starts unchanged."""

    def __init__(self, weights: Mapping[str, Tensor], rank: int, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.names = list(weights)
        self._bases = [weight.detach().clone() for weight in weights.values()]
        self.up, self.down = nn.ParameterList(), nn.ParameterList()
        for base in self._bases:
            rows, columns = len(base), base[0].numel()
            inner = min(rank, rows, columns)
            down = (torch.rand(inner, columns, generator=generator) * 2 - 1) / math.sqrt(inner)
            self.up.append(nn.Parameter(base.new_zeros(rows, inner)))
            self.down.append(nn.Parameter(down.to(base)))

    def weights(self) -> dict[str, Tensor]:
        parts = zip(self.names, self._bases, self.up, self.down, strict=True)
        return {name: base + (up @ down).reshape(base.shape) for name, base, up, down in parts}

    @torch.no_grad()
    def merge(self, model: nn.Module) -> None:
        """Write the updated weights into `model`. The factors keep their own copy of W, so this can be repeated."""
        parameters = dict(model.named_parameters())
        for name, weight in self.weights().items():
            parameters[name].copy_(weight)


def layer_weights(model: nn.Module, inputs: tuple[Any, ...], among: Iterable[str]) -> dict[str, Tensor]:
    """Those of the named parameters that are weights of dense layers or convolutions."""
    parameters = dict(model.named_parameters())
    matrices = {name: parameters[name] for name in among if sum(size > 1 for size in parameters[name].shape) > 1}
    with evaluating(model), _LayerInputs(matrices) as seen:
        model(*inputs)
    return {name: weight for name, weight in matrices.items() if name in seen.names}


class _LayerInputs(TorchFunctionMode):
    """Follows weights through whatever is done to them alone (reshaping, rounding) until they enter a layer."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        # Each tensor is held, so that its id is not given to another.
        self._made_from = {id(weight): (name, weight) for name, weight in weights.items()}
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = call_name(function).strip("_")
        sources = [self._made_from[id(v)] for v in tree_leaves((args, kwargs)) if id(v) in self._made_from]
        if name in _LAYERS:
            self.names.update(source for source, _ in sources)
        elif sources and isinstance(result, Tensor) and name != "embedding" and result.numel() == sources[0][1].numel():
            self._made_from[id(result)] = (sources[0][0], result)
        return result
