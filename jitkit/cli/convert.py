"""`jitkit convert`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from jitkit.cli import options, output


@click.command("convert")
@click.argument("source", type=options.FILE)
@click.argument("target", type=options.FILE)
@options.input_shape_option
@click.option("--opset", type=int, metavar="N", help="Of an ONNX target, from 11 to 23. [default: 18]")
@click.option("--weights", type=options.FILE, help="A state dict, safetensors file or tensor archive to put in first.")
@click.option("--partial", is_flag=True, help="Take those of --weights that fit, and list the others.")
@click.option("--free-batch", is_flag=True, help="Within one format: make the file take any batch size.")
@click.option("--rebuild", is_flag=True, help="Within one format: write the file afresh, as from another format.")
@options.reporting
def command(
    source: Path,
    target: Path,
    input_shapes: tuple[str, ...],
    opset: int | None,
    weights: Path | None,
    partial: bool,
    free_batch: bool,
    rebuild: bool,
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
    from jitkit.core.state import state_of
    from jitkit.model import load
    from jitkit.saving import save
    from jitkit.saving.weights import load_weights
    from jitkit_converters.formats import FORMATS

    model = load(source)
    state = state_of(model)
    findings = [*state.loaded.findings, *state.findings]
    if weights is not None:
        findings += load_weights(model, weights, strict=not partial)
    output.show_findings(findings)
    saved = save(model, target, input_shapes=input_shapes, opset=opset, free_batch=free_batch, rebuild=rebuild)
    output.show_findings(saved.findings)
    written = FORMATS[saved.format]
    beside = f", with its weights in {file.name}" if (file := written.weights_file(target)) else ""
    output.say(f"Wrote {target} ({saved.format}){beside}.")
    if written.holds_code and saved.max_abs_diff is not None:
        output.say(f"Loaded again in {saved.runtime}, its outputs differ by at most {saved.max_abs_diff:.3g}.")
    return {
        "output": str(target),
        "format": saved.format,
        "runtime": saved.runtime,
        "max_abs_diff": saved.max_abs_diff,
        "findings": [asdict(finding) for finding in (*findings, *saved.findings)],
    }
