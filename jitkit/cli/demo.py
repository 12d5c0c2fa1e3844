"""`jitkit demo`."""

import tempfile
from pathlib import Path
from typing import Any

import click

from jitkit.cli import options, output
from jitkit.cli.train import train
from jitkit.training.recipe import Recipe

_FILES = Path(__file__).parent.parent / "demo"


@click.command("demo")
@click.option("-o", "--output", "target", type=options.FILE, help="Where to save; a temporary folder if left out.")
@click.option(
    "--epochs", type=click.IntRange(1), metavar="N", default=5, show_default=True, help="Passes over the data."
)
@click.option("--report", type=options.FILE, metavar="FILE.html", help="Write a page about the run.")
@options.seed_option
@options.device_option
@options.reporting
def command(target: Path | None, epochs: int, report: Path | None, seed: int, device: str) -> dict[str, Any]:
    """Run the whole job on an embedded model and data."""
    output.note("Teaching a TorchScript model of handwritten digits to tell clothes apart (Fashion-MNIST).")
    target = target or Path(tempfile.mkdtemp(prefix="jitkit-demo-"), "fashion.pt")
    recipe = Recipe(epochs=epochs, seed=seed)
    result = train(
        _FILES / "digits.pt", _FILES / "fashion.npz", target, recipe, device, report=report, normalize="unit"
    )
    output.note("Now with your own: jitkit train MODEL DATA -o OUT")
    return result
