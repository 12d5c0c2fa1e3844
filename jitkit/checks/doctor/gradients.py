"""`check_gradients`: does every parameter get a gradient, and the right one?"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.checks.doctor.finite_differences import IncomparableError, compare_with_differences, float_outputs, jittered
from jitkit.core.autograd import reached_leaves
from jitkit.core.isolation import unchanged
from jitkit.core.state import name_of
from jitkit.probing.inputs import runnable_inputs
from jitkit.probing.noise import held_outputs
from jitkit.probing.running import as_inputs, failure_on, run, tensors_in
from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line
from jitkit_converters.torch_compat import TorchDispatchMode, tree_leaves

_STEP_FUNCTIONS = tuple(f"{name}Backward{n}" for name in ("Round", "Floor", "Ceil", "Trunc", "Sign") for n in "01")


@dataclass(frozen=True)
class GradientCheck:
    no_gradient: tuple[str, ...] = ()
    """Parameters that training would never change."""
    not_finite: tuple[str, ...] = ()
    wrong: tuple[str, ...] = ()
    """Up to four whose gradient disagrees with finite differences, the last in the model first."""
    other_branch: tuple[str, ...] = ()
    """Parameters that these inputs do not reach, in a model that branches. They are not checked."""
    error: float | None = None
    """The largest relative gap to finite differences; None if they were not taken."""
    skipped: str | None = None
    """Why they were not."""
    sizing: tuple[str, ...] = ()
    """Parameters without a gradient that set the size of the outputs, as a predictor of durations does."""

    @property
    def ok(self) -> bool:
        return not (self.no_gradient or self.not_finite or self.wrong)


def check_gradients(model: nn.Module, inputs: Any = None, *, seed: int = 0) -> GradientCheck:
    """Check the gradients of all parameters that require one, in training mode. The model is left as it was.

    `inputs` is a tensor or a tuple of arguments; for a loaded model they can be made up.
    """
    inputs = runnable_inputs(model, seed=seed) if inputs is None else as_inputs(inputs)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not trained:
        return GradientCheck(skipped="there are no parameters to train")
    # BatchNorm refuses a single sample in training, and some models want targets then.
    training = not failure_on(model, inputs, training=True)
    use = _Use()
    result = _backward(model, inputs, trained, training, seed, use)
    left_out = {*result.no_gradient, *result.other_branch}
    if used := [name for name in result.no_gradient if id(trained[name]) in use.order]:
        sizing = used if _set_sizes(model, inputs, used, seed) else []
        result = replace(result, no_gradient=_without(result.no_gradient, sizing), sizing=tuple(sizing))
    names = sorted(_without(trained, left_out), key=lambda name: use.order.get(id(trained[name]), 0))
    if result.not_finite or not names:
        return replace(result, skipped="there are no finite gradients to compare")
    try:
        wrong, gap = compare_with_differences(model, inputs, names, training, seed)
    except IncomparableError as error:
        return replace(result, skipped=str(error))
    except Exception as error:  # Stored code can raise anything.
        return replace(result, skipped=f"the model does not run in float64 ({first_line(error)})")
    return replace(result, wrong=tuple(wrong), error=gap)


def _backward(
    model: nn.Module, inputs: tuple[Any, ...], trained: dict[str, nn.Parameter], training: bool, seed: int, use: _Use
) -> GradientCheck:
    reached: set[int] = set()
    not_finite: dict[str, None] = {}
    # Both modes, because training may drop whole layers at random, and may add some of its own.
    for mode in (True, False) if training else (False,):
        with unchanged(model), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            try:
                with use:
                    outputs = float_outputs(run(model.train(mode), inputs))
                total = sum((output * torch.randn_like(output)).sum() for output in outputs)
                if not (isinstance(total, Tensor) and total.requires_grad):
                    continue
                reached |= reached_leaves([total], _STEP_FUNCTIONS)
                gradients = torch.autograd.grad(total, [*trained.values()], materialize_grads=True)
            except Exception as error:  # Stored code can raise anything.
                raise JitkitError(
                    f"The forward or backward pass of {name_of(model)} fails: {first_line(error)}"
                ) from error
        not_finite |= {name: None for name, g in zip(trained, gradients, strict=True) if not _is_finite(g)}
        if all(id(parameter) in reached for parameter in trained.values()):
            break
    missed = [name for name, parameter in trained.items() if id(parameter) not in reached]
    branches = use.decides or any(map(_is_switch, inputs))
    elsewhere = [name for name in missed if branches and id(trained[name]) not in use.order]
    return GradientCheck(_without(missed, elsewhere), tuple(not_finite), other_branch=tuple(elsewhere))


def _set_sizes(model: nn.Module, inputs: tuple[Any, ...], names: list[str], seed: int) -> bool:
    """Whether moving these parameters alone changes the shapes of the outputs."""

    def shapes(module: nn.Module) -> list[torch.Size]:
        return [output.shape for output in tensors_in(held_outputs(module, inputs))]

    with suppress(Exception):  # Stored code can raise anything.
        return any(shapes(jittered(model, share, seed, names)) != shapes(model) for share in (0.1, 0.3))
    return False


def _is_finite(gradient: Tensor) -> bool:
    return bool((gradient.to_dense() if gradient.is_sparse else gradient).isfinite().all())


def _without(names: Iterable[str], others: Iterable[str]) -> tuple[str, ...]:
    unwanted = set(others)
    return tuple(name for name in names if name not in unwanted)


def _is_switch(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_floating_point()
    return isinstance(value, int | str)


class _Use(TorchDispatchMode):
    """The order in which a pass reads parameters, and whether it branches on a value."""

    def __init__(self) -> None:
        super().__init__()
        self.order: dict[int, int] = {}
        self.decides = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, nn.Parameter):
                self.order.setdefault(id(leaf), len(self.order))
        result = function(*args, **(kwargs or {}))
        self.decides |= isinstance(result, bool)
        return result
