"""The flags that settle what a data file leaves open."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from jitkit.data.settings import CHOICES, DataSettings


def _sizes(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"[1-9]\d{0,8}([,x][1-9]\d{0,8}){1,2}", text := text.replace(" ", "").lower()):
        raise click.BadParameter("give two or three sizes in the order stored, such as 28,28 or 32,32,3.")
    return tuple(map(int, re.split("[,x]", text)))


_OPTIONS = (
    click.option("--dataset", metavar="NAME", help="Which data set to read from a folder that holds several."),
    click.option(
        "--labels",
        type=click.Path(),
        help="The labels: a table of file names for a folder, or an IDX or .npy file for a file.",
    ),
    click.option(
        "--labels-as",
        type=click.Choice(CHOICES["labels_as"]),
        default="auto",
        help="Read labels as class numbers, class names, or values to predict.",
    ),
    click.option(
        "--label-column",
        metavar="COLUMN",
        help="A table's column of labels: a name, a number from 1, first, last or none; several with commas.",
    ),
    click.option("--header/--no-header", default=None, help="Whether a CSV file's first row names its columns."),
    click.option("--encoding", metavar="NAME", help="The encoding of a CSV file that is not Unicode."),
    click.option(
        "--decimal",
        type=click.Choice(CHOICES["decimal"]),
        default="auto",
        help="A table's decimal mark, where 1,234 could be read either way.",
    ),
    click.option("--image-shape", metavar="H,W[,C]", callback=_sizes, help="The size of images stored as flat rows."),
    click.option(
        "--channels",
        type=click.Choice(CHOICES["channels"]),
        default="auto",
        help="Where the colour axis lies in stored arrays.",
    ),
    click.option(
        "--pixel-max",
        type=click.FloatRange(0, min_open=True),
        metavar="VALUE",
        help="The value of a white pixel, if it is not 1 or 255.",
    ),
    click.option(
        "--transpose/--no-transpose", default=None, help="Swap the images' rows and columns, as EMNIST needs."
    ),
    click.option("--invert/--no-invert", default=None, help="Swap black and white."),
    click.option("--skip-damaged", is_flag=True, help="Leave out, and list, unreadable files and rows with no label."),
    click.option(
        "--stream/--no-stream", default=None, help="Leave image files on disk. [default: when they are large]"
    ),
)


def data_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags, and pass those that were given as `data_settings`, the keywords of `load_data`."""

    @functools.wraps(command)
    def gather(*args: Any, **kwargs: Any) -> Any:
        values = {field: kwargs.pop(field.name) for field in fields(DataSettings) if field.name in kwargs}
        given = {field.name: value for field, value in values.items() if value != field.default}
        given |= {"read_as": kwargs["input_kind"]} if kwargs.get("input_kind", "auto") != "auto" else {}
        return command(*args, data_settings=given, **kwargs)

    for option in reversed(_OPTIONS):
        gather = option(gather)
    return gather
