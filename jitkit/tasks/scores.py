"""What the tasks share whose model gives a row of scores for each sample, token or pixel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from jitkit.adapt.features import HeadSamples, LayerInput, row_of
from jitkit.adapt.head import Head, NewHead, find_head, required_head
from jitkit.core.metadata import ModelMetadata
from jitkit.core.state import find_state, name_of
from jitkit.data.loader import Loader
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.protocol import Inputs
from jitkit.probing.outputs import OutputSpec, find_output
from jitkit.tasks.attaching import attach_head, is_backbone
from jitkit.tasks.classes import Classes, check_labels, class_count, numbers_of, renumbered
from jitkit.tasks.objectives import Objective, are_distributions, choose_objective, class_weights
from jitkit.tasks.protocol import Batch, Context, Task
from jitkit_converters.errors import JitkitError, listed


@dataclass(frozen=True)
class ScoreTask(Task):
    usual_loss: ClassVar[str] = "auto"

    output: OutputSpec
    objective: Objective
    classes: Classes = None
    """The name of each output."""
    named_by: str = "the model"
    top_k: int = 5

    @classmethod
    def infer(cls, context: Context) -> Self:
        output, objective, model = context.output, objective_of(context, cls.usual_loss), name_of(context.model)
        first = next(iter(context.sources), None)
        if output.rank != 2 and not isinstance(first, Loader) and not context.new_head:
            raise JitkitError(
                f"{model} is no classifier: it returns {output.rank - 1} axes for each sample, not a row of scores. "
                "If those are features, train --new-head attaches a head. In Python, jitkit.fit also takes a "
                "DataLoader and a loss of your own."
            )
        if objective.name == "cross-entropy" and output.num_classes == 1 and not context.new_head:
            raise JitkitError("Cross-entropy over one output is always 0. Use --loss bce, or --new-head.")
        # Validation data that was loaded by itself may lack a class, and so number the others differently.
        classes, owner = context.saved.classes or (None if context.new_head else _own_labels(output)), model
        if first is not None and not classes:
            classes, owner = first.classes, first.source
        elif isinstance(first, Split):
            classes = renumbered(first, classes, owner).classes
        return cls(output, objective, classes, owner, context.options.top_k)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return self.objective(outputs, targets)

    def weight(self, targets: Any) -> Tensor | float:
        return self.objective.weight(targets)

    def config(self) -> dict[str, Any]:
        loss = None if self.objective.function else self.objective.name
        return {
            "classes": self.classes,
            "loss": loss,
            "output": self.output.output if self.output.outputs > 1 else None,
        }

    def choices(self) -> dict[str, Any]:
        return {"the classes": self.classes, "--output-index": self.output.output, "--loss": self.objective.name}

    def forward(self, model: Callable[..., Any], *inputs: Any) -> Any:
        if self.objective.takes == "logits":
            return self.output.logits(model, *inputs)
        return self.recover(model(*inputs))

    def recover(self, returned: Any) -> Any:
        if self.objective.takes == "logits":
            return self.output.recovered(returned)
        return self.output.scores(returned) if self.objective.takes == "scores" else returned

    def scores(self, outputs: Any) -> Tensor:
        """From what `forward` gave, which for the user's own loss is all that the model returns."""
        return self.output.scores(outputs) if self.objective.takes == "outputs" else outputs

    def name_of(self, label: int) -> str:
        return self.classes[label] if self.classes and label < len(self.classes) else str(label)

    def rebound(self, model: nn.Module, probe: Inputs, *, training: bool = False) -> Self:
        return replace(self, output=find_output(model, probe, self.output.output, training=training))

    def aligned(self, split: Split, model: nn.Module) -> Split:
        split = renumbered(split, self.classes, self.named_by)
        if self.objective.name in ("cross-entropy", "bce") or self.output.num_classes > 1 or split.labels.dim() > 1:
            check_labels(split, self.output.num_classes, name_of(model))
        return split

    def checked(self, targets: Any) -> Any:
        return self.objective.checked(self.output, targets)

    def for_training(self, train: Source, smoothing: float, weights: str | Sequence[float] | None) -> Self:
        if self.objective.name not in ("cross-entropy", "bce"):
            return super().for_training(train, smoothing, weights)
        labels = train.labels if isinstance(train, Split) else None
        tensor = class_weights(weights, labels, self.output.num_classes) if weights else None
        return replace(self, objective=replace(self.objective, smoothing=smoothing, class_weights=tensor))

    def head(self, model: nn.Module, probe: Inputs) -> set[str]:
        return set(required_head(model, probe, self.output).axes)

    def replace_head(self, context: Context, asked: NewHead) -> ModelMetadata:
        labels = context.sources[0].labels
        for_each_sample = isinstance(labels, Tensor) and labels.dim() <= 1 + labels.is_floating_point()
        if self.output.classes:
            raise JitkitError(
                f"{name_of(context.model)} holds its class labels in its graph ({listed(self.output.classes)}), so its "
                "head cannot be replaced. Train it on those classes, or build a model for others with jitkit new."
            )
        if not asked.pool and not ((for_each_sample or self.output.rank == 2) and is_backbone(context)):
            return super().replace_head(context, asked)
        if asked.add_classes:
            raise JitkitError(f"{name_of(context.model)} has no classes to add to. Use --new-head alone.")
        attach_head(context, replace(self, output=replace(self.output, rank=2)).head_size(context))
        return replace(context.saved, output=0)

    def solvable_head(self, model: nn.Module, probe: Inputs) -> Head | None:
        convex = self.output.rank == 2 and self.objective.takes != "outputs"
        return find_head(model, probe, self.output) if convex else None

    def head_samples(self, model: nn.Module, weight: Tensor, batches: Iterable[Batch], most: int) -> HeadSamples | None:
        parts, count, state = [], 0, find_state(model)
        for batch in batches:
            if not isinstance(batch.targets, Tensor):
                return None
            mapped = state is not None and state.batch_method == "mapped"
            rows = [(row_of(batch.inputs, i), batch.targets[i : i + 1]) for i in range(len(batch.targets) * mapped)]
            for inputs, targets in rows or [(batch.inputs, batch.targets)]:
                with LayerInput(weight) as seen:
                    logits = self.forward(model, *inputs)
                if (features := seen.features(len(logits), weight.numel() // self.output.num_classes)) is None:
                    return None
                parts.append((features, logits.float(), targets))
            if (count := count + len(batch.targets)) >= most:
                break
        features, logits, targets = (torch.cat(column) for column in zip(*parts, strict=True))
        return HeadSamples(features, logits, targets)

    def head_size(self, context: Context) -> int:
        splits = [source for source in context.sources if isinstance(source, Split)]
        loaders = [source for source in context.sources if isinstance(source, Loader)]
        needed = (_needed(targets, self.output.rank) for loader in loaders for _, targets in loader.items())
        size = class_count(splits) if splits else max(needed)
        labels = context.sources[0].labels
        if labels.dim() > 1 or labels.is_floating_point():
            return size
        one_logit = context.options.loss == "bce" or (self.output.num_classes == 1 and bool(splits))
        return 1 if size <= 2 and one_logit else max(size, 2)


def objective_of(context: Context, usual: str = "auto") -> Objective:
    """The loss that the user asked for, else that of the file's record, else the one that the targets call for."""
    output, saved = context.output, context.saved.loss
    loss = usual if context.options.loss == "auto" else context.options.loss
    if not context.sources:
        guess = (
            "mse"
            if gives_values(context)
            else "bce"
            if output.num_classes == 1 or "sigmoid" in output.kind
            else "cross-entropy"
        )
        return Objective(saved or guess if usual == "auto" else usual)
    first = context.sources[0]
    if loss == "auto" and _are_quantities(context):
        loss = "mse"
    elif loss == "auto" and saved in ("bce", "mse"):
        loss = saved if isinstance(first, Split) else loss
    elif loss == "auto" and isinstance(first, Loader) and "sigmoid" not in output.kind:
        loss = "cross-entropy" if are_distributions(first.labels, output) else loss
    return choose_objective(loss, first.labels, output)


def _own_labels(output: OutputSpec) -> Classes:
    """Numbers from 0 say nothing, and the data may have names for them."""
    numbered = output.classes == tuple(map(str, range(len(output.classes))))
    return output.classes if len(output.classes) == max(output.num_classes, 2) and not numbered else None


def gives_values(context: Context) -> bool:
    """With no targets and no record to tell: whether the outputs for rows, arrays or text are no class scores."""
    output, state = context.output, find_state(context.model)
    if context.preprocessor.config().get("input_kind") in (None, "image") or context.options.task != "auto":
        return False
    names = [spec.name for spec in state.loaded.signature.outputs] if state else []
    if output.classes or context.saved.classes or output.kind != "logits" or output.final_activation:
        return False
    return output.num_classes == 1 or names == ["variable"]  # As skl2onnx calls a regressor's output.


def _are_quantities(context: Context) -> bool:
    """Whole numbers in a table or beside arrays are values to predict, if the model or their spread says so."""
    first, output = context.sources[0], context.output
    if not isinstance(first, Split) or first.holds_images or first.labels.is_floating_point() or first.labels.dim() > 1:
        return False
    if context.options.task == "classification" or numbers_of(first) is None or context.saved.loss == "bce":
        return False
    if output.classes:
        return False
    if context.new_head is not None:
        return first.counts_things()
    several = (
        len(first.classes or ()) > 2 or len(first.labels.unique()) > 2 or (not first.classes and first.labels.max() > 2)
    )
    return output.num_classes == 1 and "sigmoid" not in output.kind and bool(several)


def has_class_labels(context: Context) -> bool:
    """Whether the targets are class numbers, one for each row of several scores."""
    labels, output = context.sources[0].labels if context.sources else None, context.output
    if not isinstance(labels, Tensor) or labels.is_floating_point() or output.num_classes == 1:
        return False
    if context.options.loss == "auto" and _are_quantities(context):
        return False
    return sum(size > 1 for size in labels.shape[1:]) <= output.rank - 2


def _needed(targets: Any, rank: int) -> int:
    if not isinstance(targets, Tensor):
        raise JitkitError(
            f"new_head takes its size from the targets, which are a {type(targets).__name__}, not a tensor."
        )
    if targets.is_floating_point() or (targets.dim() == rank and targets.shape[-1] > 1):
        return targets.shape[-1] if targets.dim() > 1 else 1
    return max(int(targets.max()) + 1, 2)
