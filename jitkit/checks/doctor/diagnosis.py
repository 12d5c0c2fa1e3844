"""All the checks of `jitkit doctor MODEL`."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.checks.doctor.agreement import check_against_runtime
from jitkit.checks.doctor.behaviour import check_batching, check_eval_mode
from jitkit.checks.doctor.finite_differences import float_outputs, jittered
from jitkit.checks.doctor.gradients import GradientCheck, check_gradients
from jitkit.checks.doctor.learning import check_fitting
from jitkit.checks.doctor.verdict import Outcome, Verdict
from jitkit.core import tolerances
from jitkit.core.devices import device_of
from jitkit.core.difference import difference
from jitkit.core.state import state_of
from jitkit.model import load
from jitkit.probing.batch import several_samples
from jitkit.probing.running import failure_on, outputs_of
from jitkit.saving import save
from jitkit_converters.errors import listed
from jitkit_converters.export.errors import first_line
from jitkit_converters.formats import FORMATS
from jitkit_converters.torch_compat import tree_map_only


class Diagnosis:
    """Iterating runs the checks one by one, so that each can be shown as it ends."""

    def __init__(self, model: nn.Module, inputs: tuple[Any, ...], seed: int = 0) -> None:
        self.model, self.inputs, self.seed = model, inputs, seed
        self.gradients = GradientCheck(skipped="the backward pass fails")

    def __iter__(self) -> Iterator[Verdict]:
        model, inputs, own = self.model, self.inputs, FORMATS[state_of(self.model).format]
        checks: dict[str, Callable[[], Outcome]] = {
            "outputs": self._outputs,
            "gradients": self._gradients,
            "finite differences": self._differences,
            "eval mode": lambda: check_eval_mode(model, inputs),
            "batch": lambda: check_batching(model, inputs),
            f"equals {own.runtime}": lambda: check_against_runtime(*self._on_cpu(model), own),
            "fits a batch": lambda: check_fitting(model, inputs, self.seed),
            "save and load": self._round_trip,
        }
        if not own.has_sessions:
            del checks[f"equals {own.runtime}"]
        for name, check in checks.items():
            try:
                outcome = check()
            except Exception as error:  # Stored code can raise anything, and the other checks still tell something.
                outcome = "failed", first_line(error)
            yield Verdict(name, *outcome)

    def _outputs(self) -> Outcome:
        if spoilt := [name for name, parameter in self.model.named_parameters() if not parameter.isfinite().all()]:
            return "failed", f"Weights are NaN or infinite: {listed(spoilt)}. Get the file again, or an earlier one."
        if any(output.isnan().any() for output in float_outputs(outputs_of(self.model, self.inputs))):
            return "failed", "Outputs are NaN. Look for a division, root or logarithm that these inputs do not suit."
        return "passed", "The weights are finite, and no output is NaN."

    def _gradients(self) -> Outcome:
        inputs = self.inputs
        if failure_on(self.model, inputs, training=True) and (batch := several_samples(self.model, inputs, 4)):
            inputs = batch.values
        found = self.gradients = check_gradients(self.model, inputs, seed=self.seed)
        problems = []
        if found.no_gradient:
            problems.append(
                f"No gradient reaches {listed(found.no_gradient)}, so training leaves them as they are. The model "
                "cuts them off (detach, no_grad, rounding) or never uses them. If they should learn, export it again "
                "without that; if not, train with --freeze."
            )
        if found.not_finite:
            problems.append(
                f"The gradient of {listed(found.not_finite)} is NaN or infinite, so the first step would ruin them. "
                "Look for a root, logarithm or division at zero after them, or train with --freeze."
            )
        if problems:
            return "failed", " ".join(problems)
        if found.sizing:
            return "note", (
                f"No gradient reaches {listed(found.sizing, 3)}, which set the size of the outputs, so training leaves "
                "them as they are. All others that these inputs use get a finite gradient."
            )
        if found.other_branch:
            return "note", (
                f"These inputs take a branch that does not use {listed(found.other_branch, 3)}. All others get a "
                "finite gradient. Check the other branch with another --input-shape."
            )
        count = sum(parameter.requires_grad for parameter in self.model.parameters())
        return ("passed", f"All {count} parameters get a finite gradient.") if count else ("note", "Nothing trains.")

    def _differences(self) -> Outcome:
        found = self.gradients
        if found.error is None:
            return "note", f"Not compared, as {found.skipped}."
        if found.wrong:
            return "failed", (
                f"Gradients are off by up to {found.error:.2g} of their size, for {listed(found.wrong)}. Training "
                "would follow a wrong slope. Look after the first of these for a path that detach or no_grad cuts, "
                "or for an operator with a wrong backward pass."
            )
        return "passed", f"Gradients agree in float64 along random directions (largest gap {found.error:.0e})."

    def _on_cpu(self, model: nn.Module) -> tuple[nn.Module, tuple[Any, ...]]:
        on_cpu = model if device_of(model).type == "cpu" else copy.deepcopy(model).cpu()
        return on_cpu, tree_map_only(Tensor, Tensor.cpu, self.inputs)

    def _round_trip(self) -> Outcome:
        changed, inputs = self._on_cpu(jittered(self.model, 0.01, self.seed))
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]):
            saved = save(changed, Path(folder, f"model{FORMATS[state_of(changed).format].suffixes[0]}"), inputs)
            gap = difference(outputs_of(load(saved.path), inputs), outputs_of(changed, inputs))
        if not gap.within(tolerances.of_file(changed)):
            return "failed", f"Saved and loaded again, its outputs differ by {gap.absolute:.3g}. Please report this."
        return "passed", f"With changed weights, the saved file gives the model's outputs (checked in {saved.runtime})."
