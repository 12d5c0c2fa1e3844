"""`bind`: how data meets a model, for `fit`, `evaluate`, `predict` and `compare` alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from jitkit.adapt.head import NewHead
from jitkit.core.devices import device_of
from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.core.state import metadata_of
from jitkit.data.labels import plain_spelling
from jitkit.data.loader import Loader
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.batches.targets import for_loss
from jitkit.modalities.choosing import are_images, as_taken
from jitkit.modalities.configuration import class_lists
from jitkit.modalities.kinds import INPUT_KINDS
from jitkit.modalities.options import Options, PreprocessOptions
from jitkit.modalities.protocol import Inputs, Preprocessor
from jitkit.probing.maps import find_scores
from jitkit.tasks.batches import Batches, LoaderBatches, Shard, SplitBatches
from jitkit.tasks.kinds import TASKS
from jitkit.tasks.protocol import Context, Task
from jitkit_converters.errors import JitkitError, listed

T = TypeVar("T")
_BY_THE_DATA = ("image", "table", "array")


@dataclass(frozen=True)
class Binding:
    preprocessor: Preprocessor
    task: Task

    def metadata(self) -> ModelMetadata:
        return ModelMetadata(**self.preprocessor.config(), **self.task.config())

    def batches(self, source: Source, model: nn.Module, size: int, shard: Shard | None = None) -> Batches:
        parts = self.preprocessor, self.task, device_of(model), shard or Shard()
        return SplitBatches(source, *parts, size) if isinstance(source, Split) else LoaderBatches(source, *parts)


def bind(
    model: nn.Module,
    sources: Sequence[Source],
    options: Options,
    progress: Progress,
    *,
    labelled: bool = True,
    reference: Source | None = None,
    new_head: NewHead | None = None,
    calibrate: bool = True,
) -> tuple[Binding, list[Source]]:
    """The pair, and the sources with their targets checked and numbered as the model numbers them.

    What has to be found by trying is tried on `reference`, or else on the first source. With `new_head`, the
    model gets a new last layer for the data. Without `calibrate`, the preprocessor tries nothing.
    """
    for source in sources:
        if isinstance(source, Split) and not len(source):
            raise JitkitError(f"{source.source} has an empty split.")
    if labelled and isinstance(sources[0], Loader):
        loaders, losses = zip(*(for_loss(each, model, options.loss) for each in sources), strict=True)  # type: ignore[arg-type]
        sources, options, reference = loaders, replace(options, loss=losses[0]), None
    given = [*sources, *([reference] if reference else [])]
    preprocessor, sources = preprocessor_for(model, given, options, progress, has_reference=bool(reference))
    saved, trying = metadata_of(model), sources.pop() if reference else sources[0]
    probe, known = preprocessor.probe(sources[0], device_of(model)), sources if labelled else ()
    if options.config and not (saved.classes or saved.loss or saved.normalization):
        saved = replace(saved, classes=_stated_classes(model, probe, () if new_head else known, options, progress))
    if new_head is not None:
        new_head = replace(new_head, old_classes=saved.classes)
        saved = replace(saved, classes=None, loss=None, task=None, task_settings=None)
    context = Context(model, preprocessor, probe, known, options, saved, progress, new_head, trying)
    # The old head still helps to choose how to feed the model, so that is settled first.
    task = _infer_task(context)
    preprocessor = task.fed(context)
    if calibrate:
        preprocessor = preprocessor.calibrated(
            model, trying, lambda: task.judge(model, trying) if known else None, progress
        )
    if new_head is not None:
        saved = task.replace_head(context, new_head)
        options = replace(options, output_index=saved.output)
        task = _infer_task(replace(context, preprocessor=preprocessor, options=options, saved=saved, new_head=None))
    aligned = [task.aligned(each, model) if labelled and isinstance(each, Split) else each for each in sources]
    return Binding(preprocessor, task), aligned


def infer_preprocessor(
    model: nn.Module, source: Source, options: PreprocessOptions, progress: Progress
) -> Preprocessor:
    """The first half of `bind`, for those who need no task."""
    return preprocessor_for(model, [source], options, progress)[0]


def preprocessor_for(
    model: nn.Module,
    sources: Sequence[Source],
    options: PreprocessOptions,
    progress: Progress,
    has_reference: bool = False,
) -> tuple[Preprocessor, list[Source]]:
    """And the sources, read as it takes them. The last may be only a reference, whose samples need not be sound."""
    saved, first = metadata_of(model), sources[0]
    if not isinstance(first, Split):
        kind = _chosen("input kind", INPUT_KINDS, None, model, first, options)
        return kind.infer(model, first, options, saved, progress), list(sources)
    images, reason = are_images(model, first, options, saved)
    splits = [as_taken(model, each, images, saved) for each in sources if isinstance(each, Split)]
    # Rows that a table model knows may come as an array, and the reverse.
    recorded = None if saved.input_kind in _BY_THE_DATA else saved.input_kind
    asked = options.input_kind if options.input_kind != "auto" else recorded or ("image" if images else None)
    kinds = {name: kind for name, kind in INPUT_KINDS.items() if asked or name != "image"}
    kind = _chosen("input kind", kinds, asked, model, splits[0], options)
    name = next(name for name, each in kinds.items() if each is kind)
    if name in _BY_THE_DATA and not kind.claims(model, splits[0], options):
        raise JitkitError(f"{first.source} holds no {name}s. Check --input-kind, and that this is the model's data.")
    if first.reread is not None and options.input_kind == "auto":
        reason = "the model takes tokens" if name == "text" else reason
        progress.chose("input kind", name, f"{reason}; see --input-kind")
    # A table's columns have the order of its training split, whichever split is measured.
    preprocessor = kind.infer(model, splits[-1 if has_reference and name == "table" else 0], options, saved, progress)
    for split in splits[: len(splits) - has_reference]:
        preprocessor.check(split)
    return preprocessor, list(splits)


def _stated_classes(
    model: nn.Module, probe: Inputs, sources: Sequence[Source], options: Options, progress: Progress
) -> tuple[str, ...] | None:
    """The first names in the model's configuration that fit its outputs and leave none of the data's classes out."""
    named = {name for source in sources for name in source.classes or ()}
    spellings = {plain_spelling(name): name for name in named}
    for origin, stated in class_lists(model):
        try:
            asked = metadata_of(model).output if options.output_index is None else options.output_index
            count = find_scores(model, probe, asked, len(stated)).num_classes
        except (JitkitError, RuntimeError, TypeError, ValueError, IndexError):
            return None  # The task says what is wrong.
        if len(stated) != max(count, 2):
            continue
        names = tuple(name if name in named else spellings.get(plain_spelling(name), name) for name in stated)
        if unknown := sorted(name for name in named if names.count(name) != 1):
            progress.warn(
                f"The class names in {origin} are passed over, as they do not tell which output is {listed(unknown)}. "
                "The data's classes are numbered in their own order."
            )
            return None
        progress.chose("class names", listed(names), origin)
        return names
    return None


def _infer_task(context: Context) -> Task:
    options = context.options
    asked = options.task if options.task != "auto" else context.saved.task if options.loss == "auto" else None
    return _chosen("task", TASKS, asked, context).infer(context)


def _chosen(what: str, choices: Mapping[str, type[T]], name: str | None, *evidence: Any) -> type[T]:
    name = name or next((name for name, kind in choices.items() if kind.claims(*evidence)), None)  # type: ignore[attr-defined]
    if name is None or name not in choices:
        problem = f"There is no {what} called {name}." if name else f"The data does not show its {what}."
        raise JitkitError(f"{problem} Give --{what.replace(' ', '-')} as one of {', '.join(choices)}.")
    return choices[name]
