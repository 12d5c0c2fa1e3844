"""Options that several commands share, and the way that every command ends."""

import contextlib
import functools
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from jitkit.cli import output, process
from jitkit.core.locations import fetched, is_hub_name
from jitkit.modalities.image.normalization import PRESETS
from jitkit.modalities.image.resize import CHANNEL_ORDERS, RULES
from jitkit_converters.errors import JitkitError

Command = Callable[..., Any]
_TASK_HELP = (
    "classification, regression (also of images), segmentation or detection. auto takes the file's record, else what "
    "the model and the data show."
)

FILE = click.Path(path_type=Path, readable=False)
"""A path that click does not check: a missing file is a refusal (status 1) with its own message, not wrong usage."""


def reporting(function: Callable[..., dict[str, Any]]) -> Command:
    """Adds --json and --debug, and turns refusals into a message and an exit status.

    The command prints through `output` and returns the object for --json. If that has `"ok": False`, the status is 1.
    """

    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    @click.option("--debug", is_flag=True, help="Show the traceback of an error.")
    @functools.wraps(function)
    def run(as_json: bool, debug: bool, **arguments: Any) -> None:
        context = click.get_current_context()
        context.meta["json"] = as_json
        process.route_messages()
        try:
            # A model's own print statements must not reach the JSON.
            with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
                result = function(**_with_models_fetched(arguments))
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            _fail(error, as_json, debug or context.find_root().params.get("debug", False))
        if as_json and result:
            output.print_json(result)
        if result.get("ok") is False:
            sys.exit(1)

    return run


def _with_models_fetched(arguments: dict[str, Any]) -> dict[str, Any]:
    """Every command takes hf:// names for the files that it reads models and weights from."""
    names = ("model", "path", "source", "first", "second", "weights")
    return arguments | {name: fetched(arguments[name]) for name in names if is_hub_name(arguments.get(name))}


def _fail(error: BaseException, as_json: bool, debug: bool) -> NoReturn:
    if debug:
        output.note("".join(traceback.format_exception(error)))
    if isinstance(error, KeyboardInterrupt):
        message = str(error) or "Interrupted."
    elif isinstance(error, JitkitError):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}\njitkit did not expect this; --debug shows where it happened."
    message = "\n".join([message, *getattr(error, "__notes__", ())])
    if not isinstance(error, KeyboardInterrupt):
        output.note(f"Error: {message}" if process.is_first() else f"Error in rank {os.environ['RANK']}: {message}")
    elif process.is_first():
        output.note(message)
    if as_json and process.is_first():
        missing = getattr(error, "missing", ())
        output.print_json({"ok": False, "error": message, **({"missing": missing} if missing else {})})
    sys.exit(getattr(error, "status", 130) if isinstance(error, KeyboardInterrupt) else 1)


def _device_name(context: click.Context, parameter: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise click.BadParameter("use auto, cpu, cuda, cuda:N or mps")
    return name


def numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(part) for part in text.split(","))
    except ValueError:
        raise click.BadParameter("give numbers with commas between them") from None


def _shapes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    if texts:
        from jitkit.probing.inputs import parse_shape

        try:
            for text in texts:
                parse_shape(text)
        except JitkitError as error:
            raise click.BadParameter(str(error)) from None
    return texts


def _task(context: click.Context, parameter: click.Parameter, name: str) -> str:
    if name != "auto":
        from jitkit.tasks.kinds import TASKS

        click.Choice(["auto", *TASKS]).convert(name, parameter, context)
    return name


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda function: functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), function)


device_option = click.option(
    "--device", default="auto", show_default=True, callback=_device_name, help="auto, cpu, cuda[:N] or mps."
)
_input_shape = functools.partial(
    click.option,
    multiple=True,
    callback=_shapes,
    metavar="SHAPE",
    help="Where the file doesn't say; batch first, once per input: 1,1,28,28 or 1,length:int64, or =16000 for a value.",
)
input_shape_option = _input_shape("--input-shape", "input_shapes")
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", default=0, show_default=True, help="Seeds all randomness."
)
batch_size_option = click.option(
    "--batch-size", type=click.IntRange(1), metavar="N", default=256, show_default=True, help="Samples in a batch."
)
normalize_options = together(
    click.option(
        "--normalize",
        type=click.Choice(["auto", *PRESETS]),
        default="auto",
        show_default=True,
        help="How pixels are scaled. auto takes the file's record or configuration, or else tries the presets.",
    ),
    click.option("--mean", callback=numbers, help="Subtract this from pixels in 0..1; one number, or one a channel."),
    click.option("--std", callback=numbers, help="Then divide by this."),
)
input_kind_option = click.option(
    "--input-kind",
    type=click.Choice(["auto", "image", "array", "table", "text"]),
    default="auto",
    help="What the data is. auto takes the file's record, else what the model and the data show.",
)
table_options = together(
    click.option("--feature-columns", metavar="COLUMNS", help="The columns that go to the model, in its order."),
    click.option("--ignore-columns", metavar="COLUMNS", help="Columns to leave out, with commas between them."),
    click.option("--id-column", metavar="COLUMN", help="A column that names the rows; predict repeats it."),
    click.option(
        "--fill-missing",
        metavar="HOW",
        help="What stands in for a table's missing values: median, mean, a number, or keep for NaN.",
    ),
)
binding_options = together(
    click.option("--task", default="auto", metavar="NAME", callback=_task, help=_TASK_HELP),
    input_kind_option,
    normalize_options,
    click.option(
        "--resize",
        type=click.Choice(["auto", *RULES]),
        default="auto",
        help="How an image gets the model's size. auto is squash, unless the file or its configuration says otherwise.",
    ),
    click.option(
        "--channel-order",
        type=click.Choice(["auto", *CHANNEL_ORDERS]),
        default="auto",
        help="auto is rgb, unless the file or its configuration says otherwise.",
    ),
    click.option(
        "--config/--no-config",
        default=True,
        help="Whether preprocessing and class names are taken from the file's metadata and the files beside it.",
    ),
    table_options,
    click.option("--text-column", metavar="COLUMN", help="The column with the text, or a pair with a comma."),
    click.option(
        "--tokenizer",
        type=click.Path(),
        metavar="FILE",
        help="For text. [default: tokenizer.json beside the model, or one folder up]",
    ),
    click.option(
        "--max-length",
        type=click.IntRange(1),
        metavar="N",
        help="Cut texts at this many tokens. [default: the limit of the tokenizer or the model]",
    ),
    _input_shape("--input-shape"),
    click.option("--output-index", type=click.IntRange(0), metavar="N", help="Which output holds the scores, from 0."),
    click.option(
        "--box-layout",
        type=click.Choice(["auto", "yolov5", "yolov7", "yolov8", "yolo11", "yolox", "ssd", "torchvision"]),
        default="auto",
        help="How a detector lays out its boxes and scores. auto takes the file's record, else its outputs.",
    ),
)
loss_option = click.option(
    "--loss",
    type=click.Choice(["auto", "cross-entropy", "ce", "bce", "mse"]),
    default="auto",
    show_default=True,
    help="auto follows the labels and the number of outputs.",
)
runtime_option = click.option(
    "--runtime",
    type=click.Choice(["auto", "torch", "onnxruntime"]),
    default="auto",
    show_default=True,
    help="auto runs ONNX in onnxruntime and the rest in torch.",
)
