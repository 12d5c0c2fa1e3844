"""Printing. Results go to standard output; progress, warnings and errors go to standard error."""

import io
import json
import math
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_CONTROLS = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_MARKS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def plain(text: object) -> str:
    """`text` with control characters spelled out, so that a name from a file cannot drive the terminal."""
    return "".join(
        ascii(c)[1:-1] if c != "\n" and (unicodedata.category(c) in _CONTROLS or c in _DIRECTION_MARKS) else c
        for c in str(text)
    )


def say(text: object = "") -> None:
    """A line of the result. With --json it goes to standard error, since standard output is the object's alone."""
    click.echo(plain(text), sys.stderr if click.get_current_context().meta.get("json") else sys.stdout)


def note(text: object) -> None:
    click.echo(plain(text), sys.stderr)


def warn(text: object) -> None:
    click.echo(click.style("Warning: ", fg="yellow") + plain(text), sys.stderr)


def show_findings(findings: Iterable[Any]) -> None:
    for finding in findings:
        click.echo(click.style(f"Finding ({plain(finding.code)}): ", fg="yellow") + plain(finding.message), sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Columns of text. `align` has a "<" or ">" for each; the default is "<"."""
    sides = align.ljust(len(header))
    columns = (
        Column(_cell(name), justify="right" if side == ">" else "left")
        for name, side in zip(header, sides, strict=True)
    )
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*map(_cell, row))
    # So wide that no name is wrapped or cut, wherever the text goes.
    Console(file=(text := io.StringIO()), width=1 << 20, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _cell(value: object) -> Text:
    return Text(plain(value).replace("\n", "\\n"))


def print_json(result: dict[str, Any]) -> None:
    """Numbers that are not finite become null, which JSON has in their place."""
    click.echo(json.dumps(_finite(result), default=str), sys.stdout)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
