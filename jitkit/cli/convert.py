"""`jitkit convert`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jitkit.cli import options, output
from jitkit.cli.data_options import data_options

if TYPE_CHECKING:
    from jitkit.shipping.rewriting import Shipped


@click.command("convert")
@click.argument("source", type=options.FILE)
@click.argument("target", type=options.FILE)
@click.option("--opset", type=int, metavar="N", help="Of an ONNX target, from 11 to 23. [default: 18]")
@click.option("--weights", type=options.FILE, help="A state dict, safetensors file or tensor archive to put in first.")
@click.option("--partial", is_flag=True, help="Take those of --weights that fit, and list the others.")
@click.option("--free-batch", is_flag=True, help="Within one format: make the file take any batch size.")
@click.option("--rebuild", is_flag=True, help="Within one format: write the file afresh, as from another format.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float16", "int8"]),
    help="Of an ONNX target. int8 is calibrated on --data, or else dynamic; float32 undoes the other two.",
)
@click.option("--keep-float", multiple=True, metavar="GLOB", help="Leave these layers in float32; may be repeated.")
@click.option("--embed-preprocessing", is_flag=True, help="The ONNX target takes uint8 RGB images of any size.")
@click.option("--data", type=options.FILE, help="Calibrate on its training split, and measure on its test split.")
@options.binding_options
@data_options
@options.reporting
def command(
    source: Path,
    target: Path,
    weights: Path | None,
    partial: bool,
    data: Path | None,
    data_settings: dict[str, Any],
    input_shape: tuple[str, ...],
    **settings: Any,
) -> dict[str, Any]:
    """Write a model in another format, and check that it is the same model.

    SOURCE is a TorchScript, ONNX or .pt2 file. The suffix of TARGET picks the format:

    \b
    .onnx          for onnxruntime and other ONNX runtimes
    .pt            TorchScript, for libtorch and torch.jit.load
    .pt2           for torch.export.load
    .py            readable PyTorch source, with a .safetensors file beside it
    .safetensors   the weights alone
    """
    if partial and weights is None:
        raise click.UsageError("--partial goes with --weights.")
    if data_settings and data is None:
        raise click.UsageError(f"--{min(data_settings).replace('_', '-')} goes with --data.")
    from jitkit.cli.console import Console
    from jitkit.core.atomic import check_writable
    from jitkit.core.state import state_of
    from jitkit.data.settings import recorded_reading
    from jitkit.inference.samples import read_samples
    from jitkit.model import load
    from jitkit.saving.weights import load_weights
    from jitkit.shipping.rewriting import Shipped
    from jitkit.shipping.saving import save
    from jitkit_converters.formats import FORMATS

    inputs = (weights, data, data_settings.get("labels"), settings["tokenizer"])
    check_writable(target, sparing=[Path(each) for each in inputs if each])
    model = load(source)
    state = state_of(model)
    findings = [*state.loaded.findings, *state.findings]
    if weights is not None:
        findings += load_weights(model, weights, strict=not partial)
    output.show_findings(findings)
    console = Console()
    samples = data and read_samples(data, console, **data_settings, recorded=recorded_reading(state_of(model).metadata))
    saved = save(model, target, input_shapes=input_shape, data=samples, progress=console, **settings)
    losses = [finding for finding in saved.findings if finding.code == "precision_lost"]
    output.show_findings(finding for finding in saved.findings if finding not in losses)
    written = FORMATS[saved.format]
    beside = f", with its weights in {file.name}" if (file := written.weights_file(target)) else ""
    output.say(f"Wrote {target} ({saved.format}){beside}.")
    if written.holds_code and saved.max_abs_diff is not None:
        where = " on the inputs of that check; --data measures it on yours" * (isinstance(saved, Shipped) and not data)
        output.say(f"Loaded again in {saved.runtime}, its outputs differ by at most {saved.max_abs_diff:.3g}{where}.")
    figures = _shown_figures(saved, source) if isinstance(saved, Shipped) else {}
    for loss in losses:
        output.warn(loss.message)
    return {
        "output": str(target),
        "format": saved.format,
        "runtime": saved.runtime,
        "max_abs_diff": saved.max_abs_diff,
        "findings": [asdict(finding) for finding in (*findings, *saved.findings)],
        **figures,
    }


def _shown_figures(saved: Shipped, source: Path) -> dict[str, Any]:
    if saved.before is None or saved.after is None:
        return {}
    sides = {source.name: saved.before, f"{saved.path.name} (new)": saved.after}
    results = [side.evaluation.figures() if side.evaluation else {} for side in sides.values()]
    rows = [
        *((label[:1].upper() + label[1:], *(each.get(label, "") for each in results)) for label in results[0]),
        ("Bytes", *(f"{side.bytes:,}" for side in sides.values())),
        ("Median ms at batch 1", *(f"{side.median_ms:.3f}" for side in sides.values())),
    ]
    output.say(output.table((f"In {saved.runtime}", *sides), rows, "<>>"))
    return {
        "source_metrics": saved.source_metrics,
        "metrics": saved.metrics,
        "source_bytes": saved.before.bytes,
        "bytes": saved.after.bytes,
        "source_median_ms": saved.before.median_ms,
        "median_ms": saved.after.median_ms,
    }
