"""One optimizer step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from jitkit.core.devices import device_of
from jitkit.tasks.protocol import Batch, Task
from jitkit.training.distributed import this_shard
from jitkit.training.network import Network
from jitkit.training.recipe import Recipe
from jitkit.training.replay import Replayer

_LOW_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    def __init__(self, network: Network, task: Task, optimizer: Optimizer, recipe: Recipe) -> None:
        self._task, self._recipe, self.optimizer = task, recipe, optimizer
        self._device, self._processes = device_of(network), this_shard().count
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=recipe.precision == "fp16")
        self._reached = [tensor for name, tensor in network.optimized().items() if name not in network.no_gradient]
        self._replayer: Replayer | None = None
        self._forward: nn.Module = network
        if self._processes > 1:
            # Stored code may branch, so which parameters a batch uses is not known beforehand.
            self._forward = DistributedDataParallel(network, broadcast_buffers=False, find_unused_parameters=True)

    def replay_steps(self) -> None:
        """From now on, as CUDA graphs. Only a fused optimizer keeps all of its state on the device."""
        if all(group.get("fused") for group in self.optimizer.param_groups):
            self._replayer = Replayer(lambda batch, total: self._step([batch], total), self.optimizer, self._device)

    def __call__(self, batches: Sequence[Batch], factor: float) -> tuple[Tensor, float]:
        """A step on the mean loss of all samples, in all `batches` and processes, at `factor` times the rates.

        Gives this process's part of the summed loss, which stays on the device, and what the sum is divided by.
        """
        total = sum(float(self._task.weight(batch.whole)) for batch in batches)
        if self._replayer is not None and self._replayer.usable and len(batches) == 1:
            return self._replayer(batches[0], total, factor), total
        with self._rates_times(factor):
            return self._step(batches, total or 1), total

    def _step(self, batches: Sequence[Batch], total: Tensor | float) -> Tensor:
        summed = torch.zeros((), device=self._device)
        self.optimizer.zero_grad()
        if self._recipe.compile and len(batches) > 1:
            # A first gradient would live in the memory of torch's CUDA graph, which the next batch overwrites.
            for parameter in self._reached:
                parameter.grad = torch.zeros_like(parameter)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else self._without_exchange():
                loss = self._summed_loss(batch)
                # DistributedDataParallel averages the processes' gradients, where their sum is wanted.
                self.scaler.scale(loss * (self._processes / total)).backward()
            summed += loss.detach()
        self._clip()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return summed

    def _summed_loss(self, batch: Batch) -> Tensor:
        dtype = _LOW_PRECISION.get(self._recipe.precision)
        with torch.autocast(self._device.type, dtype, cache_enabled=self._replayer is None) if dtype else nullcontext():
            result = self._forward(*batch.inputs)
        if dtype and isinstance(result, Tensor):
            result = result.float()
        loss = self._task.loss(result, batch.targets)
        return loss * (self._task.weight(batch.targets) * batch.counted)

    def _without_exchange(self) -> AbstractContextManager[Any]:
        return self._forward.no_sync() if isinstance(self._forward, DistributedDataParallel) else nullcontext()

    def _clip(self) -> None:
        if self._recipe.clip_value or self._recipe.clip_norm:
            self.scaler.unscale_(self.optimizer)
        if self._recipe.clip_value:
            for gradient in (parameter.grad for parameter in self._parameters if parameter.grad is not None):
                parts = torch.view_as_real(gradient) if gradient.is_complex() else gradient
                parts.clamp_(-self._recipe.clip_value, self._recipe.clip_value)
        if self._recipe.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._recipe.clip_norm)

    @property
    def rate(self) -> float:
        """Of the first group, before the schedule's factor."""
        return float(self.optimizer.param_groups[0]["lr"])

    @contextmanager
    def _rates_times(self, factor: float) -> Iterator[None]:
        """Between steps the rates are the optimizer's own, so that a user's scheduler can change them."""
        rates = [(group, group["lr"]) for group in self.optimizer.param_groups]
        try:
            for group, rate in rates:
                group["lr"] = rate * factor
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The optimizer's tensors, and its other values."""
        stored = self.optimizer.state_dict()["state"]
        flat = {f"{index}/{key}": value for index, values in stored.items() for key, value in values.items()}
        tensors = {name: value for name, value in flat.items() if isinstance(value, Tensor)}
        others = {name: value for name, value in flat.items() if name not in tensors}
        return tensors, {"optimizer": others, "scaler": self.scaler.state_dict()}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        state: dict[int, dict[str, Any]] = {}
        for name, value in (tensors | values["optimizer"]).items():
            index, _, key = name.partition("/")
            parameter = self._parameters[int(index)]
            if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                # A fused step walks a parameter and its moments through memory together, so their layouts must agree.
                value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            state.setdefault(int(index), {})[key] = value
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        if values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])
