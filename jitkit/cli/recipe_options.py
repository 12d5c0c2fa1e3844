"""The flags of `jitkit train` that make up a `Recipe`."""

from typing import Any

import click

from jitkit.cli import options
from jitkit.training.recipe import AUGMENTATIONS, BATCH_SIZE, OPTIMIZERS, POOLS, PRECISIONS, SCHEDULES, Recipe
from jitkit_converters.errors import JitkitError

_GLOBS: dict[str, Any] = {"multiple": True, "metavar": "GLOB"}


def _flag(name: str, kind: Any, text: str, *aliases: str, **more: Any) -> Any:
    default = getattr(Recipe, name.removeprefix("--").replace("-", "_"))
    if kind is bool:
        return click.option(name, *aliases, is_flag=True, help=text)
    shown = default not in (None, ())
    return click.option(
        name, *aliases, type=kind, default=default if shown else None, show_default=shown, help=text, **more
    )


def _one_of(choices: tuple[str, ...]) -> dict[str, str]:
    """Not a click.Choice, because `Recipe` also takes other spellings."""
    return {"metavar": f"[{'|'.join(choices)}]"}


def _class_weights(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    return text if text in (None, "balanced") else options.numbers(context, parameter, text)


recipe_options = options.together(
    _flag("--epochs", int, "Passes over the training data."),
    _flag("--batch-size", int, f"{BATCH_SIZE}; without --lr, less where the data is too small for 32 steps an epoch."),
    options.seed_option,
    _flag("--val-fraction", float, "Held out of the training split, unless the data has its own; 0 trains on all."),
    _flag("--patience", int, "Stop after this many epochs without a better validation result."),
    _flag("--optimizer", str, "How gradients become steps.", **_one_of(OPTIMIZERS)),
    _flag("--lr", float, "Constant unless --schedule is given. Left out, jitkit picks a rate and a schedule."),
    _flag("--body-lr", float, "The rate of all but the last layer."),
    _flag("--momentum", float, "Of SGD (0.9) and RMSprop (0), or the first beta of Adam (0.9)."),
    _flag("--weight-decay", float, "0.01 for AdamW, otherwise 0."),
    _flag("--schedule", str, "How the rate changes.", **_one_of(SCHEDULES)),
    _flag("--warmup", float, "Raise the rate from zero over this many epochs.", metavar="EPOCHS"),
    _flag("--step-size", int, "Epochs between the drops of --schedule step. A third of the run if left out."),
    _flag("--gamma", float, "The factor of each drop."),
    _flag("--clip-norm", float, "Limit the norm of all gradients together."),
    _flag("--clip-value", float, "Limit each element of a gradient."),
    _flag("--accumulate", int, "Batches in each optimizer step."),
    _flag("--label-smoothing", float, "The share of each label that is spread over all classes."),
    _flag("--class-weights", str, "balanced, or a number for each class.", callback=_class_weights, metavar="W,W,..."),
    _flag(
        "--augment",
        str,
        f"none, or some of {','.join(AUGMENTATIONS)}. Photos get crop,flip.",
        metavar="NAMES",
    ),
    _flag("--new-head", bool, "Replace the last layer with one for the data's classes, or attach one."),
    _flag("--add-classes", bool, "A new head for the model's classes and the data's together."),
    _flag("--pool", str, "Attach a new head to the first token, or to the mean of all.", **_one_of(POOLS)),
    _flag("--head-only", bool, "Train the last layer alone."),
    _flag("--freeze", str, "Leave the tensors with such names alone. Repeatable.", **_GLOBS),
    _flag("--unfreeze", str, "Train these, though jitkit or a wider --freeze holds them fixed. Repeatable.", **_GLOBS),
    _flag("--freeze-batchnorm", bool, "Leave BatchNorm's weights and statistics alone."),
    _flag("--lora", int, "Train low-rank updates of dense and convolution weights.", metavar="RANK"),
    _flag("--lora-target", str, "Give only these layers such updates. Repeatable.", **_GLOBS),
    _flag("--precision", str, "Mixed precision, for a GPU or a CPU that has bf16.", **_one_of(PRECISIONS)),
    _flag("--compile", bool, "Use torch.compile, with CUDA graphs on a GPU."),
    click.option("--fast/--no-fast", default=True, help="--no-fast runs the model and the optimizer plainly."),
    _flag("--cache-mb", int, "Memory for the outputs of frozen layers."),
)


def recipe_of(values: dict[str, Any]) -> Recipe:
    try:
        return Recipe(**values)
    except JitkitError as error:
        raise click.UsageError(str(error)) from None
