"""`jitkit eval`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jitkit.cli import options, output, process
from jitkit.cli.console import Console
from jitkit.cli.data_options import data_options
from jitkit.core.sections import Confusion, Table
from jitkit_converters.errors import JitkitError

if TYPE_CHECKING:
    from jitkit.inference.evaluation import Measured

_MOST_ROWS = 50
_CONFUSION_COLUMNS = 20


@click.command("eval")
@click.argument("model", type=options.FILE)
@click.argument("data", type=options.FILE)
@click.option(
    "--split", type=click.Choice(["train", "val", "test"]), help="The test split if left out, or the only one."
)
@options.runtime_option
@options.batch_size_option
@click.option("--top-k", type=click.IntRange(1), metavar="K", default=5, show_default=True, help="For top-k accuracy.")
@options.binding_options
@options.loss_option
@options.device_option
@click.option("--report", type=options.FILE, metavar="FILE.html", help="Write a page about the result.")
@data_options
@options.reporting
def command(
    model: Path, data: Path, split: str | None, report: Path | None, data_settings: dict[str, Any], **settings: Any
) -> dict[str, Any]:
    """Measure MODEL on DATA, with no training."""
    from jitkit.core.atomic import check_writable
    from jitkit.core.state import metadata_of
    from jitkit.data.reading import load_data
    from jitkit.data.settings import recorded_reading
    from jitkit.data.split import Data
    from jitkit.inference.evaluation import measure_data
    from jitkit.inference.runtimes import open_runtime
    from jitkit.modalities.options import Options
    from jitkit.reports.page import write_report

    if report is not None:
        check_writable(report, sparing=(model, data))
    asked, console = Options.taken_from(settings), Console()
    runtime = open_runtime(model, settings["runtime"], settings["device"], console)
    splits = load_data(data, **data_settings, recorded=recorded_reading(metadata_of(runtime.model)))
    if split is not None:
        present = [name for name, part in vars(splits).items() if part is not None]
        if split not in present:
            raise JitkitError(f"{data} has no {split} split, only {' and '.join(present)}.")
        splits = Data(train=splits.train, test=getattr(splits, split))
    process.keep_freed_memory()
    measured = measure_data(runtime, splits, asked, settings["batch_size"], console)
    _show(measured)
    if report is not None:
        write_report(report, f"{model.name} on {data.resolve().name}", measured)
        output.say(f"Report: {report}")
    guesses = measured.binding.preprocessor.guesses()
    for guess in guesses:
        console.warn(guess)
    return measured.result.as_json() | {"guesses": guesses}


def _show(measured: Measured) -> None:
    for section in measured.sections():
        if isinstance(section, Table) and len(section.rows) <= _MOST_ROWS:
            output.say(output.table(section.header, section.rows, "<".ljust(len(section.header), ">")) + "\n")
        elif isinstance(section, Confusion) and len(section.names) <= _CONFUSION_COLUMNS:
            header = ("True \\ predicted", *(name[:8] for name in section.names))
            rows = [(name, *row) for name, row in zip(section.names, section.counts, strict=True)]
            output.say(output.table(header, rows, "<".ljust(len(header), ">")) + "\n")
        else:
            output.say(f"{section.title}: too large to print; --json and --report give the details.")
    result = measured.result
    figures = ", ".join(f"{label} {value}" for label, value in result.figures().items())
    output.say(
        f"{figures[0].upper()}{figures[1:]} on {result.samples:,} samples, in {result.runtime} on {result.device}"
    )
