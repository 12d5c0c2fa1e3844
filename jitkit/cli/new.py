"""`jitkit new`."""

from pathlib import Path
from typing import Any

import click

from jitkit.cli import options, output


@click.command("new")
@click.argument("layers")
@click.option("-o", "--output", "target", type=options.FILE, required=True, help="The suffix picks the format.")
@click.option(
    "--init",
    default="default",
    show_default=True,
    help="The first weights: default (torch's own), xavier, kaiming, or constant:WEIGHT[,BIAS].",
)
@options.seed_option
@options.reporting
def command(layers: str, target: Path, init: str, seed: int) -> dict[str, Any]:
    """Build a fresh model from a list of layers.

    LAYERS is a preset (mlp, lenet) or a line such as "input 1x28x28, conv 8 5, relu, maxpool 2, flatten, dense 10".

    \b
    input SHAPE                 one sample: 784, 28x28 or 3x32x32
    dense UNITS
    conv CHANNELS [KERNEL] [stride N] [padding N|same]
    maxpool, avgpool [KERNEL] [stride N] [padding N]
    lstm UNITS                  steps x features in, the last step out
    flatten, globalpool, batchnorm, dropout [RATE]
    relu, leakyrelu [SLOPE], relu6, elu, gelu, silu, hardswish, softplus,
    sigmoid, tanh, softmax, logsoftmax
    """
    from jitkit.builder.building import new
    from jitkit.builder.kinds import spelled

    network = new(layers, init=init, seed=seed)
    saved = network.save(target)
    counts = {name: sum(p.numel() for p in layer.parameters()) for name, layer in network.named_children()}
    rows = [(name, spelled(shape), f"{counts[name]:,}") for name, shape in network.output_shapes.items()]
    output.say(
        output.table(("Layer", "Output", "Parameters"), [("input", spelled(network.input_shape), ""), *rows], "<>>")
    )
    output.show_findings(saved.findings)
    output.say(f"Wrote {target} ({saved.format}, {sum(counts.values()):,} parameters).")
    return {"output": str(target), "format": saved.format, "parameter_count": sum(counts.values())}
