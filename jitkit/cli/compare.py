"""`jitkit compare`."""

from pathlib import Path
from typing import Any

import click

from jitkit.cli import options, output
from jitkit.cli.data_options import data_options


@click.command("compare")
@click.argument("first", metavar="A", type=options.FILE)
@click.argument("second", metavar="B", type=options.FILE)
@click.option("--data", type=options.FILE, help="Run both on this data's test split, not on made-up inputs.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    metavar="SHARE",
    help="The difference to allow, as a share of A's largest output. [default: 0.001; more for float16 and int8]",
)
@options.input_shape_option
@options.input_kind_option
@options.normalize_options
@options.table_options
@options.batch_size_option
@options.seed_option
@data_options
@options.reporting
def command(
    first: Path,
    second: Path,
    data: Path | None,
    tolerance: float | None,
    input_shapes: tuple[str, ...],
    normalize: str,
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    batch_size: int,
    seed: int,
    data_settings: dict[str, Any],
    **feeding: Any,
) -> dict[str, Any]:
    """Do two files compute the same?

    A and B are TorchScript, ONNX or .pt2 files, or Python source from `jitkit convert`, which is run as it stands.
    The exit status is 1 if they differ.
    """
    from jitkit.checks.compare import compare
    from jitkit.cli.console import Console
    from jitkit.modalities.options import PreprocessOptions

    result = compare(
        first,
        second,
        data,
        data_settings=data_settings,
        options=PreprocessOptions(input_shape=list(input_shapes), normalize=normalize, mean=mean, std=std, **feeding),
        tolerance=tolerance,
        batch_size=batch_size,
        seed=seed,
        progress=Console(),
    )
    source = "made-up samples" if data is None else f"samples of {data}"
    output.say(f"{first} ({result.runtimes[0]}) and {second} ({result.runtimes[1]}), on {result.samples:,} {source}:")
    if result.mismatch:
        output.say(f"They differ: {result.mismatch}.")
    else:
        output.say(f"  Largest difference  {result.max_abs_diff:.3g}")
        output.say(f"  Relative to output  {result.max_rel_diff:.3g}")
        if result.agreement is not None:
            output.say(f"  Same class          {result.agreement:.2%}")
        verdict = "They are the same within" if result.ok else "They differ by more than"
        output.say(f"{verdict} {result.tolerance:g}; --tolerance {result.passing_tolerance:g} would pass.")
    figures = [each.figures() if each else {} for each in result.evaluations]
    if any(figures):
        labels = figures[0] | figures[1]
        rows = [(label[:1].upper() + label[1:], *(each.get(label, "") for each in figures)) for label in labels]
        output.say(output.table(("", first.name, second.name), rows, "<>>"))
    metrics = [each and each.metrics for each in result.evaluations]
    fields = ("max_abs_diff", "max_rel_diff", "agreement", "tolerance", "passing_tolerance", "samples", "runtimes")
    return {name: getattr(result, name) for name in ("ok", *fields, "mismatch")} | {"metrics": metrics}
