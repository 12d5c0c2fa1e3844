"""Whether two model files compute the same, each in its own runtime."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core import tolerances
from jitkit.core.difference import difference
from jitkit.core.isolation import evaluating, state_kept
from jitkit.core.progress import Progress
from jitkit.core.results import Evaluation
from jitkit.core.state import find_state, metadata_of, state_of
from jitkit.data.settings import recorded_reading
from jitkit.data.sources import sources_of
from jitkit.data.split import Data, Split
from jitkit.inference.evaluation import measure_data
from jitkit.inference.runtimes import Runtime, open_runtime
from jitkit.inference.samples import read_samples
from jitkit.modalities.options import Options, PreprocessOptions
from jitkit.probing.inputs import GivenShapes, working_inputs
from jitkit.probing.labelled import output_leaves
from jitkit.probing.noise import draws_noise, held_noise
from jitkit.probing.running import cloned, spelled_inputs
from jitkit.probing.samples import samples_for, varied
from jitkit.runtime.passed_state import PassedState, state_inputs
from jitkit.runtime.sessions import SessionForward
from jitkit.saving.verification import flat_outputs
from jitkit.tasks.binding import infer_preprocessor
from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line
from jitkit_converters.formats import by_suffix
from jitkit_converters.torch_compat import tree_leaves

_Pair = tuple[tuple[Any, ...], tuple[Any, ...]]
"""The same samples as each file takes them."""


@dataclass(frozen=True)
class Comparison:
    max_abs_diff: float
    max_rel_diff: float
    """As a share of the largest value of the first file's output; infinite where the outputs' shapes differ."""
    tolerance: float
    agreement: float | None
    """How often both predict the same class; None unless the first output is a row of scores for each sample."""
    samples: int
    runtimes: tuple[str, str]
    mismatch: str | None = None
    """Why the outputs cannot be compared at all."""
    evaluations: tuple[Evaluation | None, Evaluation | None] = (None, None)
    """Of each file on labelled data, as `evaluate` measures it."""

    @property
    def ok(self) -> bool:
        return self.max_rel_diff <= self.tolerance

    @property
    def passing_tolerance(self) -> float:
        """The smallest with two digits that would pass."""
        if not 0 < self.max_rel_diff < math.inf:
            return self.max_rel_diff
        step = 10 ** (math.floor(math.log10(self.max_rel_diff)) - 1)
        return float(f"{math.floor(self.max_rel_diff / step + 1) * step:.2g}")


@dataclass(frozen=True)
class _Side:
    path: Path
    model: nn.Module
    runtime: str
    forward: Callable[..., Any]

    def run(self, inputs: tuple[Any, ...]) -> list[Any]:
        inputs, state = cloned(inputs), find_state(self.model)
        try:
            outputs = self.forward(*(tree_leaves(inputs) if self.forward is not self.model else inputs))
        except Exception as error:  # Stored code can raise anything.
            raise JitkitError(
                f"{self.path} does not run on inputs like {spelled_inputs(inputs)}: {first_line(error)}\n"
                "Both files must take the same inputs; give their shape with --input-shape. If one of them holds its "
                "own preprocessing, give --data."
            ) from error
        return flat_outputs(output_leaves(outputs, state.loaded.signature.classes) if state else outputs)


def compare(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    data_settings: Mapping[str, Any] | None = None,
    options: PreprocessOptions | None = None,
    tolerance: float | None = None,
    batch_size: int = 256,
    seed: int = 0,
    progress: Progress | None = None,
) -> Comparison:
    """Run both files on the same inputs: the test split of `data`, or made-up ones. A .py file is run as Python."""
    options, progress = options or PreprocessOptions(), progress or Progress()
    sides = _open(Path(first), progress), _open(Path(second), progress)
    tolerance = max(tolerances.of_conversion(side.model) for side in sides) if tolerance is None else tolerance
    result = Comparison(0.0, 0.0, tolerance, None, 0, (sides[0].runtime, sides[1].runtime))
    batches: Iterable[_Pair]
    if data is None:
        batches = [(inputs, inputs) for inputs in _made_up(sides, options.shapes, seed)]
    else:
        # A record's columns choose what is read. Pixels stay as stored, since each file may turn them its own way.
        recorded = recorded_reading(metadata_of(_guide(sides)))
        splits = read_samples(
            data, progress, **data_settings or {}, recorded=recorded if "input_kind" in recorded else {}
        )
        batches = _from_data(sides, splits, options, batch_size, progress)
        if isinstance(splits, Data):
            ours, theirs = (_evaluation(side, splits, options, batch_size, progress) for side in sides)
            result = replace(result, evaluations=(ours, theirs))
    with ExitStack() as stack:
        for side in sides:
            stack.enter_context(evaluating(side.model))
            stack.enter_context(state_kept(side.model, carried=True))
        batches = iter(batches)
        head = list(islice(batches, 1))
        if head and any(map(_is_random, sides, head[0])):
            stack.enter_context(held_noise())
            sides = _without_noise(sides[0]), _without_noise(sides[1])
        if _passes_state(sides[0]) != _passes_state(sides[1]):
            sides = _with_own_state(sides[0]), _with_own_state(sides[1])
        return _measure(sides, chain(head, batches), result)


def _evaluation(
    side: _Side, data: Data, options: PreprocessOptions, batch_size: int, progress: Progress
) -> Evaluation | None:
    runtime = Runtime(
        side.model, side.runtime, torch.device("cpu"), None if side.forward is side.model else side.forward
    )
    try:
        return measure_data(runtime, data, Options(**vars(options)), batch_size, progress).result
    except JitkitError as error:
        progress.warn(f"{side.path.name} has no metrics on this data, because: {error}")
        return None


def _is_random(side: _Side, inputs: tuple[Any, ...]) -> bool:
    with suppress(Exception):  # The comparison itself says why a file does not run.
        return draws_noise(side.model, inputs)
    return False


def _without_noise(side: _Side) -> _Side:
    if side.forward is side.model:
        return side
    return replace(side, forward=SessionForward(side.path, state_of(side.model), hold_noise=True))


def _passes_state(side: _Side) -> bool:
    state = find_state(side.model)
    return state is not None and bool(state_inputs(state.loaded))


def _with_own_state(side: _Side) -> _Side:
    return (
        replace(side, forward=PassedState(side.forward, state_of(side.model).loaded)) if _passes_state(side) else side
    )


def _open(path: Path, progress: Progress) -> _Side:
    named = by_suffix(path)
    if named is None or named.readable or not named.holds_code:
        opened = open_runtime(path, "auto", "cpu", progress)
        return _Side(path, opened.model, opened.name, opened.session or opened.model)
    try:
        module: Any = named.open_runtime(path)
    except Exception as error:  # The file's own code runs here.
        raise JitkitError(
            f"{path} gives no model: {type(error).__name__}: {first_line(error)}\n"
            "It must define load(), as the source from `jitkit convert` does, with its weights beside it."
        ) from error
    return _Side(path, module, "torch", module)


def _made_up(sides: tuple[_Side, _Side], shapes: GivenShapes, seed: int) -> list[tuple[Any, ...]]:
    def tells_its_inputs(side: _Side) -> bool:
        state = find_state(side.model)
        specs = state.loaded.signature.inputs if state else ()
        return bool(
            state and (state.loaded.example_inputs or state.metadata.input_shape or any(s.shape for s in specs))
        )

    guide = min(
        sides, key=lambda side: (_passes_state(side), not tells_its_inputs(side), find_state(side.model) is None)
    )
    samples = samples_for(guide.model, working_inputs(guide.model, shapes, seed), shapes)
    return list(varied(samples, evaluating(guide.model)(guide.run), seed))


def _from_data(
    sides: tuple[_Side, _Side], data: Data | Split, options: PreprocessOptions, batch_size: int, progress: Progress
) -> Iterator[_Pair]:
    *_, split = sources_of(data, batch_size).values()
    assert isinstance(split, Split)

    def batches(model: nn.Module) -> Iterator[tuple[Any, ...]]:
        # Whatever the task is, any sound way to feed them will do to compare two files.
        inferred = infer_preprocessor(model, split, options, progress)
        preprocessor, pieces = inferred.calibrated(model, split, lambda: None, progress), torch.arange(len(split))
        return (preprocessor.inputs(split, piece, torch.device("cpu")) for piece in pieces.split(batch_size))

    first, second = [side.model for side in sides]
    if _takes_bytes(first) != _takes_bytes(second):  # One of them holds its own preprocessing.
        return zip(batches(first), batches(second), strict=True)
    return ((inputs, inputs) for inputs in batches(_guide(sides)))


def _guide(sides: tuple[_Side, _Side]) -> nn.Module:
    """The model that tells more of how data is read and fed."""
    return max(
        (side.model for side in sides),
        key=lambda model: (bool((m := metadata_of(model)).normalization or m.input_kind), bool(find_state(model))),
    )


def _takes_bytes(model: nn.Module) -> bool:
    state = find_state(model)
    return state is not None and any(spec.dtype == torch.uint8 for spec in state.loaded.signature.inputs)


def _measure(sides: tuple[_Side, _Side], batches: Iterable[_Pair], result: Comparison) -> Comparison:
    agreeing = classified = 0
    for inputs, others in batches:
        expected, actual = sides[0].run(inputs), sides[1].run(others)
        gap = difference(actual, expected)
        count = next((len(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.dim()), 1)
        result = replace(
            result,
            max_abs_diff=max(result.max_abs_diff, gap.absolute),
            max_rel_diff=max(result.max_rel_diff, gap.relative),
            samples=result.samples + count,
        )
        if _sizes(expected) != _sizes(actual):
            first, second = (side.path.name for side in sides)
            mismatch = f"{first} returns {spelled_inputs(expected)}, and {second} {spelled_inputs(actual)}"
            return replace(result, max_rel_diff=math.inf, mismatch=mismatch)
        if expected and _is_scores(expected[0]):
            agreeing += int((expected[0].flatten(1).argmax(1) == actual[0].flatten(1).argmax(1)).sum())
            classified += len(expected[0])
        elif expected[1:] and _is_scores(expected[1]) and getattr(expected[0], "shape", None) == (count,):
            agreeing += sum(map(operator.eq, expected[0].tolist(), actual[0].tolist()))  # The files' own labels.
            classified += count
    return replace(result, agreement=agreeing / classified if classified else None)


def _is_scores(output: Any) -> bool:
    if not isinstance(output, Tensor) or output.dim() < 2 or not output.is_floating_point():
        return False
    return sum(size > 1 for size in output.shape[1:]) == 1


def _sizes(values: list[Any]) -> list[list[int]]:
    return [list(getattr(value, "shape", ())) for value in values]
