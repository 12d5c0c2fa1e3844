"""Which columns of a table go to which input of a model."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from jitkit.core.state import name_of
from jitkit.data.columns import Numbers, Texts
from jitkit.data.settings import recorded_names
from jitkit.data.split import Header, Split
from jitkit.data.tables.named_columns import asked_in, column_called, names_an_identifier, titles
from jitkit.modalities.feeds import first_where, takes_strings
from jitkit.modalities.options import PreprocessOptions
from jitkit.probing.inputs import InputSpec
from jitkit_converters.errors import JitkitError, listed


@dataclass(frozen=True)
class Selection:
    inputs: list[list[str]]
    """The columns of each input."""
    identifiers: list[str]
    reason: str


def select(
    model: nn.Module, split: Split, specs: Sequence[InputSpec], options: PreprocessOptions, stated: Mapping[str, Any]
) -> Selection:
    """`stated` is the file's record of an earlier table."""
    header, names = split.header or Header(False), list(split.columns)

    ignored = asked_in(split, options.ignore_columns, "--ignore-columns")
    identifiers = asked_in(split, options.id_column, "--id-column")
    rest = [name for name in names if name not in ignored and name not in identifiers]
    known = {column_called(name, names) for name in recorded_names(stated, "identifiers")}
    named_so = [name for name in rest if names_an_identifier(name) or name in known]
    recorded, by_input = recorded_names(stated, "columns"), [column_called(spec.name, rest) for spec in specs]
    widths = [_width(spec) for spec in specs]
    if options.feature_columns is not None:
        features, reason = asked_in(split, options.feature_columns, "--feature-columns"), "as given"
        if taken := [name for name in features if name not in names]:
            raise JitkitError(f"{split.source}: {titles(taken)} holds the labels. Check --label-column.")
    elif recorded and header.named:
        features, reason = found_in(split, recorded, f"{name_of(model)} was trained on"), "the file's record"
    elif all(by_input) and (specs[1:] or _count(split, filter(None, by_input)) == widths[0] != _count(split, rest)):
        features, reason = list(filter(None, by_input)), "by the names of the model's inputs"
    else:
        features, reason = [name for name in rest if name not in named_so], "in the table's order"
        codes = [name for name in named_so if not _is_unique(split, name)]  # As store_id may be.
        if None not in widths and _count(split, [*features, *codes]) == sum(filter(None, widths)):
            features = [name for name in rest if name in features or name in codes]
    identifiers = [name for name in names if name in identifiers + named_so and name not in features]
    if problems := list(_problems(model, split, features, specs)):
        numbers = {name: c for name in features if isinstance(c := split.columns[name], Numbers) and not c.flaw}
        gaps = None if options.fill_missing is not None or stated.get("fill") else missing_values(numbers, split.rows)
        raise JitkitError("\n".join([*problems, *filter(None, [gaps, header.doubt])]))
    return Selection(_grouped(model, split, features, specs), identifiers, reason)


def found_in(split: Split, names: Sequence[str], whose: str) -> list[str]:
    """These columns, as this table spells them."""
    found = [name if name in split.columns else column_called(name, split.columns) for name in names]
    if lacking := [name for name, own in zip(names, found, strict=True) if own is None]:
        others = [name for name in split.columns if name not in found]
        labels = [name for name in lacking if split.header and column_called(name, split.header.labels)]
        hint = f" It has {titles(others)} instead." if others else ""
        hint += f" {titles(labels)} is read as labels." if labels else ""
        raise JitkitError(
            f"{split.source} lacks the column(s) {titles(lacking)}, which {whose}.{hint} Add or rename them, or list "
            "the columns to use, in the model's order, with --feature-columns."
        )
    return list(filter(None, found))


def missing_values(columns: Mapping[str, Numbers], rows: Tensor) -> str | None:
    """A message, if these rows lack any."""
    gaps = {
        name: column.locate(gap[0]) for name, column in columns.items() if (gap := first_where(column, rows, np.isnan))
    }
    if not gaps:
        return None
    counts = listed([f"{name!r:.60} ({np.isnan(columns[name].values).sum():,})" for name in gaps], 15)
    return (
        f"Values are missing in {counts}, as in {next(iter(gaps.values()))}. Fill them with --fill-missing median (or "
        "mean, or a number), or leave their columns out with --ignore-columns. If the model takes NaN for a missing "
        "value, pass --fill-missing keep."
    )


def _width(spec: InputSpec) -> int | None:
    sizes = [size for size in (spec.shape or ())[1:] if isinstance(size, int)]
    return math.prod(sizes) if spec.shape is not None and len(sizes) == len(spec.shape[1:]) else None


def _count(split: Split, names: Iterable[str]) -> int:
    return sum(c.values[0].size if isinstance(c := split.columns[name], Numbers) else 1 for name in names)


def _is_unique(split: Split, name: str) -> bool:
    column = split.columns[name]
    return isinstance(column, Texts) and len(set(column.take(split.rows[:1000]))) == min(len(split), 1000)


def _problems(model: nn.Module, split: Split, features: Sequence[str], specs: Sequence[InputSpec]) -> Iterable[str]:
    texts = [name for name in features if isinstance(c := split.columns[name], Texts) and _holds_words(c)]
    texts = [] if any(map(takes_strings, specs)) else texts
    if texts:
        example = split.columns[texts[0]].take(split.rows[:1])[0]
        yield (
            f"{split.source} has text in the column(s) {titles(texts)}, such as {example!r:.40}, "
            f"and {name_of(model)} takes numbers. Leave them out with --ignore-columns {shlex.quote(','.join(texts))}, "
            "or write them as numbers. --id-column keeps a column that names the rows."
        )
    numeric, widths = [name for name in features if name not in texts], [_width(spec) for spec in specs]
    count, width = _count(split, numeric), sum(filter(None, widths))
    if not count or (None not in widths and count != width):
        labels = split.header.labels if split.header else ()
        if count > width:
            advice = "Leave some out with --ignore-columns, or list the model's own with --feature-columns."
            advice += "" if labels else " If one holds labels, name it with --label-column."
        elif count + 1 == width and split.header and split.header.doubt:
            advice = f"With {titles(labels)} they would fit, so it seems to have no labels: use jitkit predict."
        else:
            advice = "Check that the table is this model's" + (
                f", and that {titles(labels)} is no feature." if labels else "."
            )
        whole = not split.labels.is_floating_point() and not split.counts_things()
        outputs = int(split.labels.max()) + 1 if whole else math.prod(split.labels.shape[1:])
        fresh = (
            f' jitkit new "input {count}, batchnorm, dense 32, relu, dense {outputs}" -o new.onnx makes a model for it.'
        )
        yield (
            f"{split.source} has {count} column(s) of features, so the shape [N, {count}], but {name_of(model)} takes "
            f"[N, {width or '?'}]. They are: {titles(numeric) or 'none'}. {advice}{fresh * bool(labels and count)}"
        )


def _holds_words(column: Texts) -> bool:
    return bool(column.numbers.flaw and np.isnan(column.numbers.values).mean() > 0.5)


def _grouped(model: nn.Module, split: Split, features: Sequence[str], specs: Sequence[InputSpec]) -> list[list[str]]:
    groups, rest = [], list(features)
    for spec in specs[:-1]:
        group = [rest.pop(0)] if rest else []
        while rest and _count(split, group) < (_width(spec) or 1):
            group.append(rest.pop(0))
        groups.append(group)
    if not rest or (specs[1:] and any(_width(spec) is None for spec in specs) and len(features) != len(specs)):
        raise JitkitError(
            f"{name_of(model)} takes {titles(spec.name for spec in specs)}, and it is not clear which columns of "
            f"{split.source} go to each. Name the columns after the inputs, or give --input-shape once for each input."
        )
    return [*groups, rest]
