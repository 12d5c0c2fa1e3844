"""Low-rank updates (LoRA). The model's structure never changes: the updates are added to its weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.adapt.freezing import aliases_of, matches
from jitkit.core.intercept import call_name
from jitkit.core.isolation import evaluating
from jitkit.core.state import name_of
from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.torch_compat import tree_leaves

_LAYERS = {"linear", "addmm", "mm", "matmul", "bmm", "baddbmm", "einsum", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_LAYERS |= {"convolution", "multi_head_attention_forward"}
_LAYERS |= {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
_CUTS_AND_JOINS = {"getitem", "select", "slice", "narrow", "chunk", "split", "split_with_sizes", "unbind", "cat"}


class LowRank(nn.Module):
    """For each weight W, factors that make it W + up @ down. `up` starts at zero, so the model starts unchanged."""

    def __init__(self, model: nn.Module, weights: Mapping[str, Tensor], rank: int, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.names = list(weights)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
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
        return {
            name: (base + (up @ down).reshape(base.shape)).reshape(self._shapes[name]) for name, base, up, down in parts
        }

    @torch.no_grad()
    def merge(self, model: nn.Module) -> None:
        """Write the updated weights into `model`. The factors keep their own copy of W, so this can be repeated."""
        parameters = dict(model.named_parameters())
        for name, weight in self.weights().items():
            parameters[name].copy_(weight)


def layer_weights(model: nn.Module, inputs: tuple[Any, ...], among: Iterable[str]) -> dict[str, Tensor]:
    """Those of the named parameters that are weights of dense layers or convolutions, with the layer's rows first."""
    parameters = dict(model.named_parameters())
    matrices = {name: parameters[name] for name in among if sum(size > 1 for size in parameters[name].shape) > 1}
    with evaluating(model), _LayerInputs(matrices) as seen:
        model(*inputs)
    # Outside of a convolution, three axes are a stack of matrices, as for the directions of an ONNX LSTM.
    return {
        name: weight.flatten(0, 1) if weight.dim() == 3 and "conv" not in seen.layers[name] else weight
        for name, weight in matrices.items()
        if name in seen.layers
    }


def targeted(model: nn.Module, weights: dict[str, Tensor], patterns: Sequence[str]) -> dict[str, Tensor]:
    """The weights that match a pattern, or all without one. As in peft, the end of a layer's name is enough."""
    aliases, chosen = aliases_of(model), set[str]()
    parameters = list(model.named_parameters(remove_duplicate=False))
    first = {id(parameter): name for name, parameter in reversed(parameters)}
    for pattern in patterns:
        hits = weights.keys() & {
            first[id(parameter)]
            for name, parameter in parameters
            if any(matches(glob, name, aliases.get(name, name)) for glob in (pattern, f"*.{pattern}"))
        }
        if not hits:
            raise JitkitError(
                f"--lora-target {pattern} matches none of the weights that LoRA can adapt in {name_of(model)}: "
                f"{listed([aliases.get(name, name) for name in weights], 12)}."
            )
        chosen |= hits
    return {name: weight for name, weight in weights.items() if name in chosen or not patterns}


class _LayerInputs(TorchFunctionMode):
    """Follows weights through what is done to them alone (reshaping, rounding, cutting) until they enter a layer."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        # Each tensor is held, so that its id is not given to another.
        self._made_from = {id(weight): ({name}, weight) for name, weight in weights.items()}
        self.layers: dict[str, str] = {}
        """The call that each weight entered."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = call_name(function).strip("_")
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        sources = [self._made_from[id(tensor)] for tensor in tensors if id(tensor) in self._made_from]
        weights = {weight for names, _ in sources for weight in names}
        if name in _LAYERS:
            self.layers |= dict.fromkeys(weights, name)
        elif name in _CUTS_AND_JOINS and len(sources) == len(tensors):
            self._made_from |= {id(part): (weights, part) for part in tree_leaves(result)}
        elif sources and isinstance(result, Tensor) and name != "embedding" and result.numel() == sources[0][1].numel():
            self._made_from[id(result)] = (sources[0][0], result)
        return result
