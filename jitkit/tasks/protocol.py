"""`Task`: from a model's outputs to a loss, metrics and predictions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from PIL.Image import Image
from torch import Tensor, nn

from jitkit.adapt.features import HeadSamples
from jitkit.adapt.head import Head, NewHead, replace_head, required_head
from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.core.results import Evaluation, Metric, Prediction
from jitkit.core.sections import Figure, Section
from jitkit.core.state import name_of
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.options import Options
from jitkit.modalities.protocol import Inputs, Judge, Preprocessor
from jitkit.probing.outputs import OutputSpec, find_output
from jitkit.probing.running import spelled_inputs
from jitkit.tasks.classes import class_count, joined_classes
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_leaves

Illustrate = Callable[[int, str], Figure]
"""The sample at this position of the measured split, with this caption."""


@dataclass(frozen=True)
class Context:
    """All that a task is inferred from."""

    model: nn.Module
    preprocessor: Preprocessor
    probe: Inputs
    sources: Sequence[Source]
    """The data with targets, the training data first; none in `predict`."""
    options: Options
    saved: ModelMetadata
    progress: Progress
    new_head: NewHead | None = None
    """Set while the last layer is about to be replaced, so that it need not fit the targets."""
    reference: Source | None = None
    """The data on which to try what has to be found by trying. In `predict` it has no targets."""

    @property
    def asked_output(self) -> int | None:
        return self.saved.output if self.options.output_index is None else self.options.output_index

    @cached_property
    def output(self) -> OutputSpec:
        """The output that holds the scores."""
        splits = [source for source in self.sources if isinstance(source, Split) and not self.new_head]
        try:
            output = find_output(self.model, self.probe, self.asked_output, class_count(splits) if splits else 0)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            shapes = spelled_inputs(self.probe)
            raise JitkitError(
                f"{name_of(self.model)} fails on the first batch, with inputs {shapes}: {error}"
            ) from error
        if not self.new_head and not output.classes:
            self.tell_of(output)
        return output

    def tell_of(self, output: OutputSpec) -> None:
        """Where jitkit picked it among several."""
        if self.asked_output is None and output.outputs > 1:
            reason = f"of {output.outputs}, counted from 0; --output-index picks another"
            self.progress.chose("output", output.output, reason)


@dataclass(frozen=True)
class Batch:
    """One process's share of a batch."""

    inputs: Inputs
    targets: Any
    whole: Any
    """The targets of all processes, on the CPU and not yet encoded."""
    counted: bool = True
    positions: Tensor | None = None
    """Where these samples are in their split."""
    geometry: Any = None


@dataclass(frozen=True)
class Hints:
    """What suits a task where the user leaves it open. None leaves it to the general rule."""

    batch_size: int | None = None
    """The most, also in measuring and predicting; memory may call for less."""
    rates: tuple[float, float] | None = None
    """Adam's, for a new head and for the body."""
    augment: tuple[str, ...] | None = None
    """For photos."""
    renews_statistics: bool = False
    """Whether any batch has values enough for BatchNorm. New statistics then do more than a solved head."""

    def capped(self, batch_size: int) -> int:
        return min(batch_size, self.batch_size or batch_size)


class Task(ABC):
    """Only the abstract members have to be written. The others are for tasks that need more than their default."""

    legend: tuple[Metric, ...] = ()
    """The task's metrics. The first picks the best epoch; with none, the validation loss does."""
    hints = Hints()

    @classmethod
    def claims(cls, context: Context) -> bool:
        """Whether the data poses this task, where neither the user nor the file's record says."""
        return False

    @classmethod
    def infer(cls, context: Context) -> Self:
        return cls()

    @abstractmethod
    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean over a batch."""

    @abstractmethod
    def metric(self) -> MetricAccumulator: ...

    @abstractmethod
    def decode(self, outputs: Any, geometry: Any) -> Sequence[Prediction]: ...

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The fields of `ModelMetadata` from which `infer` makes this task again."""

    def choices(self) -> dict[str, Any]:
        """What a resumed run must share, by its flag."""
        return {"the task": self.config()}

    @property
    def monitor(self) -> Metric | None:
        return next(iter(self.legend), None)

    def forward(self, model: Callable[..., Any], *inputs: Any) -> Any:
        """Run `model` for the outputs that `loss`, `metric` and `decode` take."""
        return model(*inputs)

    def recover(self, returned: Any) -> Any:
        """The same from what a file returns in another runtime, which cannot be looked into."""
        return returned

    def in_session(self, session: Callable[..., Any], *inputs: Any) -> Any:
        """`forward` in such a runtime."""
        return self.recover(session(*inputs))

    def rebound(self, model: nn.Module, probe: Inputs, *, training: bool = False) -> Self:
        """For the model in another mode or format, where it may end in other calls."""
        return self

    def aligned(self, split: Split, model: nn.Module) -> Split:
        """The split with its targets checked, and numbered as the model numbers them."""
        return split

    def targets(self, split: Split, positions: Tensor) -> Any:
        """On the CPU. Worker threads call this."""
        return split.labels[positions]

    def checked(self, targets: Any) -> Any:
        """The targets of one of the user's own batches, which `aligned` never saw."""
        return targets

    def encode(self, targets: Any, geometry: Any) -> Any:
        """On the device, as `loss` takes them: where the inputs were moved or resized, the targets follow."""
        return targets

    def arguments(self, inputs: Inputs, targets: Any) -> Inputs:
        """What `forward` gets for a labelled batch. A model with its own loss also needs the encoded targets."""
        return inputs

    def weight(self, targets: Any) -> Tensor | float:
        """What `loss` divides by, up to a constant. Weighted by it, the means of parts add up to that of the whole."""
        return float(sample_count(targets))

    def for_training(self, train: Source, smoothing: float, weights: str | Sequence[float] | None) -> Self:
        if smoothing or weights:
            raise JitkitError("--label-smoothing and --class-weights go with the cross-entropy and bce losses only.")
        return self

    def head(self, model: nn.Module, probe: Inputs) -> set[str]:
        """The names of the last layer's parameters."""
        return set(required_head(model, probe, find_output(model, probe)).axes)

    def head_size(self, context: Context) -> int:
        raise JitkitError("This task does not say how many outputs it needs, so --new-head cannot be used.")

    def replace_head(self, context: Context, asked: NewHead) -> ModelMetadata:
        """Give the model a last layer that fits the data, in place. Tells what the task is then inferred from."""
        return self.resize_head(context, asked, context.output)

    def resize_head(self, context: Context, asked: NewHead, output: OutputSpec) -> ModelMetadata:
        size, classes = self.head_size(context), context.sources[0].classes
        kept = asked.kept_rows(classes) if size > 1 and output.num_classes == len(asked.old_classes or ()) else {}
        if asked.add_classes:
            classes = joined_classes(context.sources[0], asked, output.num_classes, size, name_of(context.model))
            size, kept = len(classes), {row: row for row in range(output.num_classes)}
        replace_head(context.model, context.probe, output, size, asked.seed, kept)
        known = f"; {len(kept)} that the model knew keep their weights" if kept else ""
        context.progress.chose("new head", f"{size} output(s)", f"in place of {output.num_classes}{known}")
        return replace(context.saved, output=output.output, classes=classes if asked.add_classes else None)

    def solvable_head(self, model: nn.Module, probe: Inputs) -> Head | None:
        """The last layer, if the loss is convex in it. The task then has `head_samples`."""
        return None

    def head_samples(self, model: nn.Module, weight: Tensor, batches: Iterable[Batch], most: int) -> HeadSamples | None:
        """What the layer of `weight` takes and gives; None where that cannot be seen."""
        return None

    def is_off_scale(self, result: Evaluation) -> bool:
        """Whether the outputs are so far from the targets that small steps would not get there."""
        return False

    def fed(self, context: Context) -> Preprocessor:
        """The preprocessor, with what is usual for this kind of model in all that is still open."""
        return context.preprocessor

    def judge(self, model: nn.Module, source: Source) -> Judge | None:
        """What lets a preprocessor compare ways of feeding the model; None where the outputs cannot tell."""
        return None

    def headroom(self, result: Evaluation) -> float:
        """The share of the answers that is still to be learned, from 0 to 1. The picked rate is in proportion."""
        return 0.15

    def at_chance(self, result: Evaluation) -> bool:
        """Whether the result is no better than that of a model that ignores its input."""
        return False

    def is_skewed(self, train: Source) -> bool:
        """Whether some classes are far rarer than others, or absent."""
        return False

    def absent_classes(self, train: Source) -> list[int]:
        return []

    def warnings(self, model: nn.Module, train: Source) -> Iterator[str]:
        """What looks wrong before training."""
        return iter(())

    def caveats(self, result: Evaluation) -> Iterator[str]:
        """What the metrics of an evaluation may hide."""
        return iter(())

    def sections(self, result: Evaluation, before: Evaluation | None, illustrate: Illustrate | None) -> list[Section]:
        """What to show beyond the metrics. The terminal has no `illustrate`."""
        return []


@dataclass(frozen=True)
class Drawn(Prediction):
    """The answer of a `Drawing` task."""

    output: str | None = None
    """The file of its picture, where one was asked for."""

    def cells(self) -> dict[str, str | float]:
        return super().cells() | ({"output": self.output} if self.output else {})


class Drawing(Task):
    """A task whose answers `predict -o` writes as pictures. Its `decode` gives `Drawn` predictions."""

    @abstractmethod
    def picture(self, prediction: Any, image: Any, outputs: Any, geometry: Any, index: int) -> Image:
        """For the sample at `index` of a batch, whose `image` is at its own size and may be drawn on."""


class MetricAccumulator:
    """Sums that stay on the model's device until the end, and that several processes can add together."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.sums: dict[str, Any] = defaultdict(int)
        self.records: list[Any] = []
        """What cannot be summed, on the CPU. Those of all processes are put together, in no set order."""

    def batch_sums(self, outputs: Any, batch: Batch) -> dict[str, Any]:
        """What one batch adds to `sums`, which also hold "samples". Every batch must give the same keys."""
        return {}

    def metrics(self, sums: dict[str, Tensor]) -> dict[str, float]:
        """By the names in the task's legend."""
        return {}

    def more_fields(self, sums: dict[str, Tensor]) -> dict[str, Any]:
        """Of the `Evaluation`."""
        return {}

    def add(self, outputs: Any, batch: Batch) -> None:
        targets, weight = batch.targets, self.task.weight(batch.targets)
        sums = {"loss": self.task.loss(outputs, targets) * weight, "weight": weight, "samples": sample_count(targets)}
        for name, value in (sums | self.batch_sums(outputs, batch)).items():
            # A process whose share of a batch is a stand-in still needs every key, for the exchange.
            self.sums[name] = self.sums[name] + widened(value) * batch.counted

    def result(self) -> Evaluation:
        sums = {name: torch.as_tensor(value).cpu() for name, value in self.sums.items()}
        metrics = self.metrics(sums)
        return Evaluation(
            accuracy=metrics.get("accuracy"),
            loss=float(sums["loss"] / sums["weight"]),
            samples=int(sums["samples"]),
            mean_absolute_error=metrics.get("mae"),
            not_finite=int(sums.get("not_finite", 0)),
            metrics=metrics,
            legend=tuple(metric for metric in self.task.legend if metric.name in metrics),
            **self.more_fields(sums),
        )


def sample_count(values: Any) -> int:
    return next((len(leaf) for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.dim()), 1)


def widened(value: Any) -> Any:
    """In float64, except on MPS, which has none."""
    exact = isinstance(value, Tensor) and value.is_floating_point() and value.device.type != "mps"
    return value.double() if exact else value
