"""`jitkit predict`."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from jitkit.cli import options, output
from jitkit.cli.console import Console
from jitkit.cli.data_options import data_options


class _Console(Console):
    """Keeps the guesses for after the table."""

    guesses: Sequence[str] = ()

    def guessed(self, sentences: Sequence[str]) -> None:
        self.guesses = sentences


@click.command("predict")
@click.argument("model", type=options.FILE)
@click.argument("inputs", metavar="INPUT...", type=click.Path(readable=False), nargs=-1, required=True)
@click.option("--top-k", type=click.IntRange(1), metavar="K", default=3, show_default=True, help="Classes to show.")
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    metavar="S",
    help="Leave out boxes with a lower score. [default: 0.25, and 0.001 in --json]",
)
@click.option("--csv", "table", type=options.FILE, metavar="FILE", help="Also write the predictions as a table.")
@click.option(
    "-o",
    "--output",
    "folder",
    type=options.FILE,
    metavar="FOLDER",
    help="Write masks, restored images, or images with their boxes, as PNG files.",
)
@options.runtime_option
@options.batch_size_option
@options.binding_options
@options.device_option
@data_options
@options.reporting
def command(
    model: Path,
    inputs: tuple[str, ...],
    table: Path | None,
    folder: Path | None,
    data_settings: dict[str, Any],
    **settings: Any,
) -> dict[str, Any]:
    """Give the answers of MODEL for files, folders and arrays, or for texts in quotes."""
    from jitkit.core.atomic import check_writable
    from jitkit.inference.prediction import predict
    from jitkit.reports.table import write_table

    given = [Path(each) if os.path.exists(each) else each for each in inputs]
    if table is not None:
        check_writable(table, sparing=(model, *(each for each in given if isinstance(each, Path))))
    console = _Console()
    predictions = predict(model, given, output=folder, progress=console, **settings, **data_settings)
    if table is not None:
        write_table(table, predictions)
    elif not click.get_current_context().meta["json"]:
        rows = [(item.input, *item.identifiers.values(), item.shown()) for item in predictions]
        output.say(output.table(("Input", *predictions[0].identifiers, "Prediction"), rows))
    if folder is not None:
        output.note(f"Wrote {len(predictions):,} picture(s) to {folder}.")
    for guess in console.guesses:
        console.warn(guess)
    return {"predictions": [asdict(item) for item in predictions], "guesses": console.guesses}
