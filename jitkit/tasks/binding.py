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
from jitkit.modalities.configuration import class_lists
from jitkit.modalities.kinds import INPUT_KINDS
from jitkit.modalities.options import Options, PreprocessOptions
from jitkit.modalities.protocol import Inputs, Preprocessor
from jitkit.probing.outputs import find_output
from jitkit.tasks.batches import Batches, LoaderBatches, Shard, SplitBatches
from jitkit.tasks.kinds import TASKS
from jitkit.tasks.protocol import Context, Task
from jitkit_converters.errors import JitkitError, listed

T = TypeVar("T")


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
) -> tuple[Binding, list[Source]]:
    """The pair, and the sources with their targets checked and numbered as the model numbers them.

    What has to be found by trying is tried on `reference`, or else on the first source. With `new_head`, the
    model gets a new last layer for the data.
    """
    for source in sources:
        if isinstance(source, Split) and not len(source):
            raise JitkitError(f"{source.source} has an empty split.")
    if labelled and isinstance(sources[0], Loader):
        loaders, losses = zip(*(for_loss(each, model, options.loss) for each in sources), strict=True)  # type: ignore[arg-type]
        sources, options, reference = loaders, replace(options, loss=losses[0]), None
    preprocessor, saved = infer_preprocessor(model, sources[0], options, progress), metadata_of(model)
    probe, known = preprocessor.probe(sources[0], device_of(model)), sources if labelled else ()
    if options.config and not (saved.classes or saved.loss or saved.normalization):
        saved = replace(saved, classes=_stated_classes(model, probe, () if new_head else known, options, progress))
    if new_head is not None:
        new_head = replace(new_head, old_classes=saved.classes)
        saved = replace(saved, classes=None, loss=None, task=None, task_settings=None)
    context = Context(model, preprocessor, probe, known, options, saved, progress, new_head)
    # The old head still helps to choose how to feed the model, so that is settled first.
    task, trying = _infer_task(context), reference or sources[0]
    preprocessor = task.fed(context).calibrated(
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
    saved = metadata_of(model)
    asked = (
        None if isinstance(source, Loader) else saved.input_kind if options.input_kind == "auto" else options.input_kind
    )
    kind = _chosen("input kind", INPUT_KINDS, asked, model, source, options)
    return kind.infer(model, source, options, saved, progress)


def _stated_classes(
    model: nn.Module, probe: Inputs, sources: Sequence[Source], options: Options, progress: Progress
) -> tuple[str, ...] | None:
    """The first names in the model's configuration that fit its outputs and leave none of the data's classes out."""
    named = {name for source in sources for name in source.classes or ()}
    spellings = {plain_spelling(name): name for name in named}
    for origin, stated in class_lists(model):
        try:
            asked = metadata_of(model).output if options.output_index is None else options.output_index
            count = find_output(model, probe, asked, len(stated)).num_classes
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
