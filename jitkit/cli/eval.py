"""`jitkit eval`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jitkit.cli import options, output, process
from jitkit.cli.console import Console, headline
from jitkit.cli.data_options import data_options
from jitkit_converters.errors import JitkitError

if TYPE_CHECKING:
    from jitkit.tasks.metrics import Evaluation

_CLASS_ROWS = 50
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
@options.feeding_options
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
    from jitkit.data.reading import load_data
    from jitkit.data.split import Data
    from jitkit.inference.evaluation import evaluate, measured_split
    from jitkit.reports.page import write_report
    from jitkit_converters.detection import detect

    detect(model)  # Before the data, which takes longer to read.
    if report is not None:
        check_writable(report, sparing=(model, data))
    splits = load_data(data, **data_settings)
    if split is not None:
        present = [name for name, part in vars(splits).items() if part is not None]
        if split not in present:
            raise JitkitError(f"{data} has no {split} split, only {' and '.join(present)}.")
        splits = Data(train=splits.train, test=getattr(splits, split))
    process.keep_freed_memory()
    result = evaluate(model, splits, progress=Console(), **settings)
    _show(result)
    if report is not None:
        write_report(report, f"{model.name} on {data.resolve().name}", result, measured_split(splits))
        output.say(f"Report: {report}")
    return {name: value for name, value in asdict(result).items() if name != "mistakes"}


def _show(result: Evaluation) -> None:
    if result.classes and len(result.classes) <= _CLASS_ROWS:
        rows = [(c.name, f"{c.samples:,}", _percent(c.precision), _percent(c.recall)) for c in result.classes]
        output.say(output.table(("Class", "Samples", "Precision", "Recall"), rows, "<>>>") + "\n")
    if result.confusion and len(result.confusion) <= _CONFUSION_COLUMNS:
        names = [item.name for item in result.classes]
        matrix = [(name, *row) for name, row in zip(names, result.confusion, strict=True)]
        header = ("True \\ predicted", *(name[:8] for name in names))
        output.say(output.table(header, matrix, "<" + ">" * len(names)) + "\n")
    if len(result.classes) > _CONFUSION_COLUMNS:
        output.say("With this many classes, --json and --report give the details.")
    top = f", top-{result.top_k} {result.top_k_accuracy:.2%}" if result.top_k_accuracy is not None else ""
    summary = f"{headline(result)}{top} on {result.samples:,} samples, in {result.runtime} on {result.device}"
    output.say(summary[0].upper() + summary[1:])


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
