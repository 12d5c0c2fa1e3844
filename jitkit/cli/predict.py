"""`jitkit predict`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from jitkit.cli import options, output
from jitkit.cli.console import Console
from jitkit.cli.data_options import data_options


@click.command("predict")
@click.argument("model", type=options.FILE)
@click.argument("inputs", metavar="INPUT...", type=options.FILE, nargs=-1, required=True)
@click.option("--top-k", type=click.IntRange(1), metavar="K", default=3, show_default=True, help="Classes to show.")
@click.option("--csv", "table", type=options.FILE, metavar="FILE", help="Also write the predictions as a table.")
@options.runtime_option
@options.batch_size_option
@options.feeding_options
@options.device_option
@data_options
@options.reporting
def command(
    model: Path, inputs: tuple[Path, ...], table: Path | None, data_settings: dict[str, Any], **settings: Any
) -> dict[str, Any]:
    """Classify image files, folders and arrays."""
    from jitkit.core.atomic import check_writable
    from jitkit.data.reading import load_images
    from jitkit.inference.prediction import predict
    from jitkit.reports.table import write_table
    from jitkit_converters.detection import detect

    detect(model)  # Before the images, which take longer to read.
    if table is not None:
        check_writable(table, sparing=(model, *inputs))
    predictions = predict(model, load_images(inputs, **data_settings), progress=Console(), **settings)
    if table is not None:
        write_table(table, predictions)
    elif not click.get_current_context().meta["json"]:
        rows = [(item.input, *(f"{top.name} ({top.score:.3f})" for top in item.top)) for item in predictions]
        output.say(output.table(("Input", "Class (score)", *[""] * (len(rows[0]) - 2)), rows))
    return {"predictions": [asdict(item) for item in predictions]}
