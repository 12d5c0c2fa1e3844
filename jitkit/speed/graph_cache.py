"""The fastest correct way to run a model on batches."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn

from jitkit.core.devices import device_of
from jitkit.core.intercept import ViewsAsReshapes
from jitkit.speed.products import fast_products, has_large_products
from jitkit.speed.rewrites import convolution_weights, speed_up
from jitkit.speed.tracing import trace
from jitkit_converters.torch_compat import tree_map_only

_WORTH_CAPTURING = 8
"""Capturing costs about as much as a few batches, so it is done only for shapes that come at least this often."""


class GraphCache:
    """Calls `plain`, which runs `model`, or a faster graph of it where one was made for this mode and shape."""

    def __init__(self, model: nn.Module, plain: Callable[..., Any], rewrite: bool = True) -> None:
        self._model, self._plain = model, plain
        self._rewrite = rewrite and device_of(model).type == "cpu" and torch.backends.mkldnn.is_available()
        self._graphs: dict[Hashable, fx.GraphModule | None] = {}
        self._faster: dict[Hashable, Callable[..., Any]] = {}
        self.onednn = self._rewrite and has_large_products(model)
        self.rewrites: list[str] = ["dense layers in oneDNN"] * self.onednn
        self.weights: list[nn.Parameter] = []
        """Weights that the graphs would rather have channels last. While they are, set `channels_last`."""
        self.channels_last = False

    def graph(self, example: tuple[Any, ...]) -> fx.GraphModule | None:
        """The graph for the model's present mode and these shapes, rewritten for speed."""
        key = self._key(example)
        if key not in self._graphs:
            graph = self._graphs[key] = trace(self._model, self._plain, example)
            floats = {value.dtype for value in example if isinstance(value, Tensor) and value.is_floating_point()}
            applied = speed_up(graph) if graph is not None and self._rewrite and floats == {torch.float32} else []
            if graph is not None and applied:
                self._faster[key] = graph.forward
                self.weights = self.weights or convolution_weights(graph)
                self.rewrites += [name for name in applied if name not in self.rewrites]
        return self._graphs[key]

    def prepare(self, example: tuple[Any, ...], calls: int) -> None:
        """Get ready for this many batches like `example`."""
        if self._rewrite and calls >= _WORTH_CAPTURING and any(p.dim() == 4 for p in self._model.parameters()):
            self.graph(example)

    def compile(self, example: tuple[Any, ...]) -> None:
        """On a GPU, "reduce-overhead" replays each step as a CUDA graph. Other shapes stay uncompiled."""
        mode = "reduce-overhead" if device_of(self._model).type == "cuda" else "default"
        compiled = torch.compile(self.graph(example) or self._plain, mode=mode, dynamic=False)
        self._faster[self._key(example)] = compiled

    def evaluation(self, batches: int) -> Callable[..., Any]:
        """For one pass over this many batches, of which the first is a full one."""
        prepared = False

        def run(*inputs: Any) -> Any:
            nonlocal prepared
            if not prepared:
                prepared = True
                self.prepare(inputs, batches // 4)  # Without a backward pass, there is less to gain from each.
            return self(*inputs)

        return run

    def __call__(self, *inputs: Any) -> Any:
        faster = self._faster.get(self._key(inputs)) if self._faster else None
        with ViewsAsReshapes() if self.channels_last and faster is None else nullcontext():
            outputs = self.run(self._plain if faster is None else faster, *inputs)
        return contiguous(outputs) if self._faster else outputs

    def run(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Any part of the model, with the same kernels."""
        with fast_products(self.onednn):
            return function(*inputs)

    def _key(self, inputs: tuple[Any, ...]) -> Hashable:
        return self._model.training, shapes_of(inputs)


def shapes_of(inputs: tuple[Any, ...]) -> tuple[tuple[torch.Size, torch.dtype] | None, ...]:
    return tuple((x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs)


def contiguous(outputs: Any) -> Any:
    """A user's loss may call `view`, which fails on channels-last data."""
    return tree_map_only(Tensor, Tensor.contiguous, outputs)
