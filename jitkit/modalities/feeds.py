"""What arrays and tables share: stored values go to a model's inputs, and only their dtype may change."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jitkit.core.devices import device_of
from jitkit.core.isolation import evaluating
from jitkit.core.state import find_state, name_of
from jitkit.core.transfer import sent
from jitkit.data.columns import Numbers, Texts
from jitkit.modalities.options import PreprocessOptions
from jitkit.modalities.protocol import Inputs
from jitkit.probing.inputs import InputSpec, by_position, input_specs
from jitkit.probing.labelled import output_leaves
from jitkit.probing.running import run, spelled_inputs, tensors_in
from jitkit_converters.errors import JitkitError
from jitkit_converters.export.errors import first_line
from jitkit_converters.protocol import Axis

Shape = tuple[int, ...]
_MOST_TRIALS = 16
_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Feed:
    """One input of a model, and the columns that fill it."""

    name: str
    columns: tuple[str, ...]
    sample: Shape
    dtype: torch.dtype | None
    """None for strings."""
    stated: torch.dtype | None = None
    """The file's own dtype. A float16 file is trained in float32."""

    def of(self, pieces: Sequence[Any]) -> Any:
        """From the same rows of each of its columns."""
        values = pieces[0] if len(pieces) == 1 else np.hstack([np.reshape(p, (len(p), -1)) for p in pieces])
        if self.dtype is None:
            return np.array(values, object).reshape(-1, *self.sample)
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.dtype).reshape(-1, *self.sample)

    def described(self) -> str:
        dtype = str(self.stated or self.dtype or "strings").removeprefix("torch.")
        return f"{dtype} of shape {spelled(self.sample)}"

    def check(self, column: Numbers, name: str, rows: Tensor) -> None:
        """Refuse the values that would lose more than precision. NaN is left to the caller."""
        dtype = self.stated or self.dtype or torch.float64
        if dtype.is_floating_point or dtype.is_complex:
            wrong = first_where(column, rows, lambda x: np.abs(x.astype(np.float64)) > torch.finfo(dtype).max)
        else:
            low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            wrong = first_where(column, rows, lambda x: (x < low) | (x > high) | (x.astype(np.float64) % 1 > 0))
        if wrong is not None:
            raise JitkitError(
                f"{column.locate(wrong[0])}: {name!r:.60} holds {wrong[1]:g}, which the model's input {self.name} "
                f"cannot, as it is {str(dtype).removeprefix('torch.')}. Correct it, or check the order."
            )


def first_where(column: Numbers, rows: Tensor, test: Callable[[np.ndarray], np.ndarray]) -> tuple[int, float] | None:
    """The first of these rows with such a value, and that value."""
    for piece in rows.split(max(64 * _ROWS_AT_ONCE // column.values[0].size, 1)):
        values = column.values[piece.numpy()].reshape(len(piece), -1)
        with np.errstate(all="ignore"):
            if (found := test(values)).any():
                return int(piece[found.any(1).argmax()]), float(values[found][0])
    return None


def spelled(sample: Sequence[Axis]) -> str:
    return f"[{', '.join(['N', *(str(size or '?') for size in sample)])}]"


def specs_of(model: nn.Module, options: PreprocessOptions) -> list[InputSpec]:
    """With the shapes that bind: the user's and the file's own. A trace or a record only shows one that works."""
    state, given = find_state(model), by_position(model, options.shapes)
    declared, specs = state.loaded.signature.inputs if state else (), input_specs(model, options.shapes)
    return [
        spec if place in given else replace(spec, shape=declared[place].shape if declared else None)
        for place, spec in enumerate(specs)
    ]


def refuse_image_options(options: PreprocessOptions, kind: str) -> None:
    if flag := options.image_flag:
        raise JitkitError(f"{flag} is for images; the values of {kind} reach the model as they are. Leave it out.")


def fitting(stored: Shape, spec: InputSpec) -> Shape | None:
    """The shape of a sample for this input. Axes of size 1 may come or go, which moves no value."""
    if spec.shape is None:
        return stored
    wanted, sizes = spec.shape[1:], [size for size in stored if size != 1]
    placed = itertools.combinations(range(len(wanted)), len(sizes)) if len(wanted) != len(stored) else ()
    shapes = [stored, *(tuple(sizes[at.index(a)] if a in at else 1 for a in range(len(wanted))) for at in placed)]
    fits = [
        shape
        for shape in shapes
        if len(shape) == len(wanted)
        and all(not isinstance(w, int) or w == s for w, s in zip(wanted, shape, strict=True))
    ]
    return fits[0] if fits else None


def feeds_for(
    model: nn.Module, spec: InputSpec, names: Sequence[str], columns: Sequence[Any], sample: Shape
) -> list[Feed]:
    """The likeliest first. There are several where the file does not say which dtype it takes."""
    weights = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    feed = Feed(spec.name, tuple(names), sample, spec.dtype, spec.dtype)
    if takes_strings(spec):
        return [feed]
    if spec.dtype is not None:
        return [replace(feed, dtype=weights) if spec.dtype in (torch.float16, torch.bfloat16) else feed]
    kinds = {(c.numbers if isinstance(c, Texts) else c).values.dtype.kind for c in columns}
    whole = [torch.bool, torch.int64] if kinds == {"b"} else [torch.int64]
    dtypes = [*whole, weights] if "f" not in kinds else [weights, torch.int64]
    return [replace(feed, dtype=dtype) for dtype in dtypes]


def takes_strings(spec: InputSpec) -> bool:
    """An input that has a shape, and yet is none of torch's tensors."""
    return spec.kind == "other" and spec.shape is not None


def first_that_runs(
    model: nn.Module, choices: Sequence[Sequence[Feed]], inputs_of: Callable[[tuple[Feed, ...]], Inputs], source: str
) -> tuple[Feed, ...]:
    """`inputs_of` gives a small batch."""
    problems = []
    for feeds in itertools.islice(itertools.product(*choices), _MOST_TRIALS):
        inputs = inputs_of(feeds)
        if (problem := batch_problem(model, inputs)) is None:
            return feeds
        problems.append((feeds, inputs, problem))
    feeds, inputs, problem = min(problems, key=lambda each: sum(feed.dtype == torch.int64 for feed in each[0]))
    known = [spelled(spec.shape[1:]) for spec in input_specs(model) if spec.shape]
    raise JitkitError(
        f"{source} has samples of shape {', '.join(spelled(feed.sample) for feed in feeds)}, which do not fit "
        f"{name_of(model)}{', which takes ' * bool(known)}{', '.join(known)}. On a batch of {spelled_inputs(inputs)} "
        f"{problem}\nStore the values in the shape that the model takes. If they are images, pass --input-kind image."
    )


def batch_problem(model: nn.Module, inputs: Inputs) -> str | None:
    """Why the model does not take this batch. A `view(-1, n)` takes many wrong shapes, but changes the batch size."""
    try:
        with evaluating(model):
            outputs = run(model, sent(inputs, device_of(model)))
    except Exception as error:  # Stored code can raise anything.
        return f"it fails: {first_line(error)}"
    shapes, count = [tuple(leaf.shape) for leaf in tensors_in(output_leaves(outputs))], len(inputs[0])
    if shapes and not any(shape[:1] == (count,) for shape in shapes):
        return f"it does not return one row for each of {count} samples, but {shapes[:8]}."
    return None


def recorded_shape(model: nn.Module, feeds: Sequence[Feed]) -> Shape | None:
    """For a file that declares none, so that it can be converted and checked with no data."""
    state = find_state(model)
    declared = state.loaded.signature.inputs if state else ()
    return None if declared and declared[0].shape is not None else feeds[0].sample
