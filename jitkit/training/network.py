"""A model as it is trained: which of its tensors change, and how a batch becomes what the loss takes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from jitkit.adapt.freezing import frozen_buffers, matching, unfrozen
from jitkit.adapt.lora import LowRank, layer_weights, targeted
from jitkit.adapt.usage import batch_norms, requiring_grad
from jitkit.core.autograd import reached_leaves
from jitkit.core.intercept import StoredStatistics
from jitkit.core.isolation import unchanged
from jitkit.core.progress import Progress
from jitkit.core.state import name_of
from jitkit.tasks.protocol import Task, sample_count
from jitkit.training.recipe import Recipe
from jitkit_converters.errors import JitkitError, listed
from jitkit_converters.torch_compat import own_buffers, tree_leaves, tree_map_only


class Network(nn.Module):
    """`probe` is a small batch, which shows how the model uses its tensors."""

    def __init__(
        self, model: nn.Module, task: Task, recipe: Recipe, probe: tuple[Any, ...], progress: Progress
    ) -> None:
        super().__init__()
        self.model, self._tasks = model, {False: task, True: task.rebound(model, probe, training=True)}
        named = dict(model.named_parameters())
        needs_head = recipe.head_only or recipe.body_lr is not None or (recipe.lora and recipe.new_head)
        self.head = task.head(model, probe) if needs_head else set()
        layers = batch_norms(model, probe)
        frozen = matching(model, recipe.freeze)
        if recipe.freeze_batchnorm:
            frozen += [tensor for layer in layers for tensor in layer]
        if recipe.head_only or recipe.body_lr == 0:
            frozen += [p for name, p in named.items() if name not in self.head] + list(model.buffers())
        freed = unfrozen(model, recipe.unfreeze, recipe.freeze)
        frozen = [tensor for tensor in frozen if id(tensor) not in freed]
        frozen_ids = set(map(id, frozen))
        free = [name for name, p in named.items() if id(p) in freed or (p.requires_grad and id(p) not in frozen_ids)]
        self.low_rank: LowRank | None = None
        if recipe.lora:
            whole = [name for name in free if (name in self.head and recipe.new_head) or id(named[name]) in freed]
            weights = layer_weights(model, probe, [name for name in free if name not in whole])
            if not weights:
                raise JitkitError(f"--lora found no dense or convolution weight to adapt in {name_of(model)}.")
            weights = targeted(model, weights, recipe.lora_target)
            self.low_rank, free = LowRank(model, weights, recipe.lora, recipe.seed), whole
            frozen += model.buffers()
        self.trained = {name: named[name] for name in free}
        self._frozen = frozen_buffers(model, frozen, layers)
        self._statistics = [t for layer in layers for t in layer if any(t is buffer for buffer in self._frozen)]
        self._counters = [(buffer, buffer.clone()) for buffer in self._frozen]
        self.no_gradient: tuple[str, ...] = ()
        self.changing_buffers: list[Tensor] = []
        self._carried: list[tuple[dict[str, Any], str]] = []
        self.channels_last: list[nn.Parameter] = []
        """Weights that have that layout from `use_channels_last` to `write_back`."""
        self.run: Callable[..., Any] = self.plain
        """What `forward` calls: `plain`, or something faster."""
        self._examine(probe, progress)

    def forward(self, *inputs: Any) -> Any:
        result = self.run(*inputs)
        for holder, name in self._carried:
            # A model that carries state from call to call would otherwise ask for gradients of earlier steps.
            holder[name] = tree_map_only(Tensor, Tensor.detach, holder[name])
        return result

    def plain(self, *inputs: Any) -> Any:
        model: Callable[..., Any] = self.model
        if self.low_rank is not None:
            weights = self.low_rank.weights()
            model = lambda *values: functional_call(self.model, weights, values)  # noqa: E731
        frozen: AbstractContextManager[Any] = nullcontext()
        if self.model.training and (self._statistics or sample_count(inputs) == 1):
            frozen = StoredStatistics(self._statistics)
        with frozen:
            return self._tasks[self.model.training].forward(model, *inputs)

    def optimized(self) -> dict[str, Tensor]:
        """The tensors that the optimizer changes."""
        tensors: dict[str, Tensor] = dict(self.trained)
        if self.low_rank is not None:
            for name, up, down in zip(self.low_rank.names, self.low_rank.up, self.low_rank.down, strict=True):
                tensors |= {f"{name}.lora_up": up, f"{name}.lora_down": down}
        return tensors

    def state(self) -> dict[str, Tensor]:
        """All that a run changes."""
        frozen = set(map(id, self._frozen))
        return self.optimized() | {name: b for name, b in self.model.named_buffers() if id(b) not in frozen}

    def _examine(self, probe: tuple[Any, ...], progress: Progress) -> None:
        """One training pass shows which parameters get no gradient, and which buffers change."""
        tensors = self.optimized()
        if not tensors:
            raise JitkitError(
                f"Nothing is left to train in {name_of(self.model)}: it has no weights, or all are frozen."
            )
        before = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        with unchanged(self.model), requiring_grad(self.model, self.trained.values()), torch.enable_grad():
            self.model.train()
            reached = reached_leaves(tree_leaves(self.plain(*probe)))
            holders = [holder for part in self.model.modules() for holder in (vars(part), own_buffers(part))]
            self._carried = [(h, name) for h in holders for name, value in h.items() if _has_history(value)]
            changed = [name for name, buffer in self.model.named_buffers() if not torch.equal(buffer, before[name])]
        self.changing_buffers = [buffer for name, buffer in self.state().items() if name in changed]
        dead = (name.removesuffix(".lora_up") for name, tensor in tensors.items() if id(tensor) not in reached)
        self.no_gradient = tuple(name for name in dead if not name.endswith(".lora_down"))
        if not reached:
            raise JitkitError(
                f"No gradient reaches any trained parameter of {name_of(self.model)}: {listed(self.no_gradient)}."
            )
        if self.no_gradient:
            progress.warn(
                f"These parameters get no gradient and will not change: {listed(self.no_gradient, 20)}. The model "
                "detaches them, runs them under no_grad, or does not use them for this output."
            )

    def rows(self) -> list[tuple[str, tuple[int, ...], str]]:
        adapted = self.low_rank.names if self.low_rank else []

        def treatment(name: str) -> str:
            if name in self.no_gradient:
                return "no gradient"
            return "trained" if name in self.trained else "LoRA" if name in adapted else "frozen"

        return [(name, tuple(p.shape), treatment(name)) for name, p in self.model.named_parameters()]

    def use_channels_last(self) -> None:
        for weight in self.channels_last:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def write_back(self) -> None:
        """Make the model itself what has been trained: LoRA merged, layouts and frozen counters as they were."""
        self.zero_grad()
        for weight in self.channels_last:
            weight.data = weight.data.contiguous()
        if self.low_rank is not None:
            self.low_rank.merge(self.model)
        for buffer, value in self._counters:
            buffer.copy_(value)


def _has_history(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, Tensor) and part.grad_fn is not None for part in parts)
