"""`jitkit inspect`."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jitkit.cli import options, output

if TYPE_CHECKING:
    from jitkit.checks.inspect.inspection import HeadSummary, Inspection, Port
    from jitkit.checks.inspect.outline import Layer

_MOST_ROWS = 48
_MOST_CHARACTERS = 64
_WIDTH = 116


@click.command("inspect")
@click.argument("path", metavar="MODEL", type=options.FILE)
@options.input_shape_option
@click.option("--all", "everything", is_flag=True, help="Show every layer and parameter, however many.")
@click.option("--code", is_flag=True, help="Print the torch code that jitkit runs, and nothing else.")
@options.reporting
def command(path: Path, input_shapes: tuple[str, ...], everything: bool, code: bool) -> dict[str, Any]:
    """Show what is in a model file: its inputs, layers, parameters and findings."""
    from jitkit.checks.inspect.inspection import inspect_file
    from jitkit.core.state import state_of
    from jitkit.model import load

    if code:
        model = load(path)
        text = state_of(model).loaded.source_file.code(model)
        output.say(text)
        return {"format": state_of(model).format, "code": text}
    found = inspect_file(path, input_shapes)
    if not click.get_current_context().meta["json"]:
        _show(path, found, everything)
    return asdict(found)


def _show(path: Path, found: Inspection, everything: bool) -> None:
    versions = [f"{name} {version}" for name, version in found.versions.items()]
    _line("File", f"{path} ({path.stat().st_size:,} bytes)")
    _line("Format", ", ".join([found.format, *versions]))
    _line("Producer", found.producer)
    for title, ports in (("Input", found.inputs), ("Output", found.outputs)):
        for [text] in _shortened([[_port(port)] for port in ports], everything):
            _line(title, text)
    _line("Head", _head(found.head) if found.head else "")
    _line("Operators", ", ".join(f"{name} x{count}" for name, count in found.operators.items()))
    for [text] in _shortened([[method] for method in found.methods], everything):
        _line("Method", text)
    _line("Files", ", ".join(found.extra_files))
    for [text] in _shortened([[f"{key}: {value}"] for key, value in found.metadata.items()], everything):
        _line("Metadata", text if everything else _clipped(text, 300))
    _show_layers(found.layers, everything)
    _show_parameters(found, everything)
    output.say()
    for finding in found.findings:
        _line("Finding", f"({finding.code}) {finding.message}")
    _line("Missing", ", ".join(found.missing))
    _line("Findings", "" if found.findings else "none")


def _line(title: str, text: str) -> None:
    if text:
        plain = output.plain(text)
        output.say(
            textwrap.fill(
                plain,
                _WIDTH,
                initial_indent=f"{title:<11}",
                subsequent_indent=" " * 11,
                break_long_words=False,
                break_on_hyphens=False,
            )
        )


def _port(port: Port) -> str:
    shape = "of unknown shape" if port.shape is None else _shape(port.shape)
    plain_value = port.dtype in ("int", "float", "bool", "other") and not port.shape
    words = [f"{port.name}:", port.dtype, not plain_value and shape, not port.declared and "(in a run; not stored)"]
    return " ".join(word for word in words if word)


def _shape(shape: Iterable[object]) -> str:
    return f"[{', '.join('?' if axis is None else str(axis) for axis in shape)}]"


def _head(head: HeadSummary) -> str:
    text = f"{', '.join(head.parameters) or 'no layer of its own'}; {head.outputs:,} output(s)"
    return f"{text}, then {' and '.join(head.ends_in)} (the loss uses the values before it)" if head.ends_in else text


def _show_layers(layers: Sequence[Layer], everything: bool) -> None:
    deepest = depth = max((layer.depth for layer in layers), default=0)
    while not everything and depth and sum(layer.depth <= depth for layer in layers) > _MOST_ROWS:
        depth -= 1
    # A few rows that hide everything tell less than many rows cut short.
    if depth < deepest and sum(layer.depth <= depth for layer in layers) < 5:
        depth += 1
    rows = [
        [
            "  " * layer.depth + layer.name,
            layer.kind,
            " ".join(map(_shape, layer.outputs)),
            f"{layer.parameters:,}" if layer.parameters else "",
        ]
        for layer in layers
        if layer.depth <= depth
    ]
    _table(("Layer", "Kind", "Output", "Parameters"), rows, "<<<>", everything)
    if len(rows) < len(layers):
        output.say(f"{len(layers) - len(rows):,} layers lie inside these; --all shows them.")


def _show_parameters(found: Inspection, everything: bool) -> None:
    rows = [[w.name, _shape(w.shape), w.dtype, "yes" if w.trainable else "no"] for w in found.parameters]
    header = ["Parameter", "Shape", "Dtype", "Trains"]
    if any(weight.alias for weight in found.parameters):
        header.append("Also called")
        rows = [[*row, weight.alias or ""] for row, weight in zip(rows, found.parameters, strict=True)]
    _table(header, rows, "", everything)
    total = sum(math.prod(weight.shape) for weight in found.parameters)
    trained = sum(math.prod(weight.shape) for weight in found.parameters if weight.trainable)
    output.say(f"{total:,} values in {len(rows):,} tensor(s); {trained:,} train." if rows else "\nNo parameters.")


def _table(header: Sequence[str], rows: list[list[str]], align: str, everything: bool) -> None:
    if rows:
        shown = [row if everything else [_clipped(cell) for cell in row] for row in _shortened(rows, everything)]
        output.say("\n" + output.table(header, shown, align))


def _shortened(rows: list[list[str]], everything: bool) -> list[list[str]]:
    if everything or len(rows) <= _MOST_ROWS:
        return rows
    kept = _MOST_ROWS // 3
    gap = [f"... {len(rows) - 2 * kept:,} more; --all shows them", *[""] * (len(rows[0]) - 1)]
    return [*rows[:kept], gap, *rows[-kept:]]


def _clipped(text: str, most: int = _MOST_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-most // 2 + 1 :]}"
