"""A run whose output replaces its input. When a scheduler starts it again, the model that it began with is gone."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from torch import nn

from jitkit.core.results import Evaluation, Metric
from jitkit.core.state import state_of
from jitkit.training.checkpoint import Checkpoint, digest, read_checkpoint, write_checkpoint
from jitkit.training.defaults import LEAP
from jitkit.training.job import Request
from jitkit_converters.errors import JitkitError

_KEY = "replaced"


@contextmanager
def noted_in_checkpoint(model: nn.Module, output: Path, folder: Path | None, before: Evaluation) -> Iterator[None]:
    """Around the save. Noted before it too, since a kill may come right after the rename."""

    def note(file: str | None) -> None:
        with suppress(JitkitError):  # A full disk under the checkpoints must not cost the model.
            if folder is not None and _is_input(model, output) and (stored := read_checkpoint(folder)):
                start = {name: getattr(before, name) for name in ("accuracy", "loss", "samples", "metrics")}
                write_checkpoint(
                    folder, replace(stored, values=stored.values | {_KEY: {"file": file, "before": start}})
                )

    note(None)
    yield
    if folder is not None and _is_input(model, output):
        note(_digest_of_file(output))


def is_own_result(model: nn.Module, output: Path, stored: Checkpoint | None) -> bool:
    """Whether `model` is what the stored run saved, and no longer what it began with."""
    if stored is None or _KEY not in stored.values or not stored.position.finished or not _is_input(model, output):
        return False
    if (file := stored.values[_KEY]["file"]) is not None:
        return bool(file == _digest_of_file(output))
    return bool(digest(model.state_dict()) != stored.identity["the model's weights"])


def for_the_result(request: Request, stored: Checkpoint) -> tuple[Request, Checkpoint]:
    """A request that leaves the model as it is, and the checkpoint with what that can still be held against."""
    head = {"new_head": False, "add_classes": False, "pool": None}
    changed = {
        "the model's weights",
        "the start",
        LEAP,
        "the task",
        "--output-index",
        "--new-head",
        "--add-classes",
        "--pool",
    }
    identity = {name: value for name, value in stored.identity.items() if name not in changed}
    options = replace(request.options, output_index=None)
    return replace(request, recipe=replace(request.recipe, **head), options=options), replace(stored, identity=identity)  # type: ignore[arg-type]


def stored_start(stored: Checkpoint, legend: tuple[Metric, ...]) -> Evaluation:
    return Evaluation(**stored.values[_KEY]["before"], legend=legend)


def _is_input(model: nn.Module, output: Path) -> bool:
    return output.resolve() == state_of(model).path.resolve()


def _digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
