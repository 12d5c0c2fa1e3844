"""`jitkit bench`."""

import re
from dataclasses import asdict
from typing import Any

import click

from jitkit.cli import options, output


def _counts(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    parts = [part for text in texts for part in text.replace(" ", "").split(",")]
    if not all(re.fullmatch(r"[1-9]\d{0,5}", part) for part in parts):
        raise click.BadParameter("give whole numbers from 1, with commas between them")
    return list(dict.fromkeys(map(int, parts)))


_counts_option: dict[str, Any] = {"multiple": True, "callback": _counts, "metavar": "N[,N]"}


@click.command("bench")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--batch-size", default=["1"], help="The batch sizes to time. [default: 1]", **_counts_option)
@click.option("--threads", help="The thread counts to time. [default: torch's]", **_counts_option)
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=1.0,
    show_default=True,
    help="How long to time each file and setting.",
)
@options.input_shape_option
@options.runtime_option
@options.device_option
@options.reporting
def command(models: tuple[str, ...], input_shapes: tuple[str, ...], **settings: Any) -> dict[str, Any]:
    """Time each MODEL in its own runtime, in turns and after a warm-up."""
    from jitkit.cli.console import Console
    from jitkit.inference.bench import bench

    results = bench(*models, input_shape=list(input_shapes), progress=Console(), **settings)
    header = ("Model", "Runtime", "Inputs", "Threads", "Bytes", "Median ms", "p95 ms", "Samples/s", "Speed-up")
    rows = [
        (
            *(each.model, f"{each.runtime} on {each.device}", each.inputs, each.threads, f"{each.bytes:,}"),
            *(f"{each.median_ms:.3f}", f"{each.p95_ms:.3f}", f"{1e3 * each.batch_size / each.median_ms:,.1f}"),
            f"{results[index - index % len(models)].median_ms / each.median_ms:.2f}",
        )
        for index, each in enumerate(results)
    ]
    output.say(output.table(header, rows, "<<<>>>>>>"))
    return {"results": [asdict(each) for each in results]}
