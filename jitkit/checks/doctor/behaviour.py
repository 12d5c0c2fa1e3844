"""Whether a model in eval mode gives the same answer every time, and to each sample whatever its neighbours are."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.adapt.usage import batch_norms
from jitkit.checks.doctor.verdict import Outcome
from jitkit.core import tolerances
from jitkit.core.difference import difference
from jitkit.core.isolation import attributes
from jitkit.core.state import find_state
from jitkit.probing.batch import Batch, several_samples
from jitkit.probing.independence import sample_dependence
from jitkit.probing.noise import held_outputs
from jitkit.probing.running import outputs_of, run, tensors_in
from jitkit_converters.errors import listed
from jitkit_converters.torch_compat import tree_leaves

_SAMPLES = 3


def check_eval_mode(model: nn.Module, inputs: tuple[Any, ...]) -> Outcome:
    first = outputs_of(model, inputs)
    gap = max((difference(outputs_of(model, inputs, seed), first) for seed in (1, 2, 3)), key=lambda d: d.relative)
    is_random = not gap.within(tolerances.REPEATED_RUN)
    ran = copy.deepcopy(model).eval()
    before = copy.deepcopy(_state(ran))
    with torch.no_grad():
        run(ran, inputs)
    after = _state(ran)
    changed = [name for name in after if name not in before or difference(after[name], before[name]).absolute]
    if not changed and (known := find_state(ran)):  # The rows of a batch may have moved copies of the state.
        changed = [name for name in known.state_names or () if name in after]
    if is_random and not changed:
        return "note", (
            f"The model draws noise in eval mode, so the same input gives outputs up to {gap.absolute:.3g} apart. "
            "In a generator, a sampling policy or Monte Carlo dropout that is by design, and the other checks hold "
            "the noise equal. Otherwise export it again without dropout."
        )
    if not changed:
        return "passed", "The same input gives the same output, and no state changes."
    weights = {id(tensor) for tensors in (ran.parameters(), *batch_norms(ran, inputs)) for tensor in tensors}
    if learned := [name for name in changed if id(after[name]) in weights]:
        return "failed", (
            f"Evaluating changes {listed(learned)}, so each evaluation alters the model. "
            "Export it again after calling eval()."
        )
    return "note", (
        f"The model keeps state between calls ({listed(changed)}), so an output depends on the calls before it. "
        "In a streaming model that is by design: reset the state between sequences."
    )


def _state(model: nn.Module) -> dict[str, Any]:
    held = {name: table[key] for name, table, key in attributes(model)} | dict(model.named_parameters())
    plain = Tensor | int | float | None
    return {name: value for name, value in held.items() if all(isinstance(x, plain) for x in tree_leaves(value))}


def check_batching(model: nn.Module, inputs: tuple[Any, ...]) -> Outcome:
    batch, state = several_samples(model, inputs, _SAMPLES), find_state(model)
    if batch is None or (state and state.batch_method == "stored"):
        return "note", "The model takes no batch of another size, so there is nothing to compare."
    tolerance = tolerances.of_batching(model)
    try:
        gap = _gap_to_singles(model, batch)
    except Exception:  # Stored code can raise anything.
        return "note", "The model fails on a single sample. Keep batches at two samples or more."
    if gap <= tolerance:
        return "passed", f"A batch of {_SAMPLES} equals its samples run alone."
    if _time_comes_first(model, batch, tolerance):
        return "note", "The samples lie along the second axis, and are independent; the first axis is time."
    alone = (tensors_in(held_outputs(model, batch.rows(index, 1).values)) for index in range(_SAMPLES))
    if len({tuple(output.shape for output in outputs) for outputs in alone}) > 1:
        return "note", "The size of the outputs depends on the sample, so a batch is not compared with single ones."
    how = "in shape" if gap == torch.inf else f"by {gap:.2g} of the largest value"
    return "failed", (
        f"A batch and its samples run alone differ {how}, so results depend on the batch size. The model mixes "
        "samples, as a mean or softmax over axis 0 does, or BatchNorm without statistics. Correct and export it again."
    )


def _gap_to_singles(model: nn.Module, batch: Batch) -> float:
    return sample_dependence(lambda *inputs: held_outputs(model, inputs), batch)


def _time_comes_first(model: nn.Module, batch: Batch, tolerance: float) -> bool:
    first = batch.values[0]
    if batch.axes[0] != 0 or not 2 <= first.dim() <= 3:
        return False
    try:
        axes = tuple(None if axis is None else 1 for axis in batch.axes)
        return _gap_to_singles(model, Batch(batch.values, axes, first.shape[1]).made_up(_SAMPLES)) <= tolerance
    except Exception:  # Stored code can raise anything.
        return False
