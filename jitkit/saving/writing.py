"""Writing a model so that nothing unverified, and nothing half written, ever has the target's name."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from jitkit.core.atomic import staged
from jitkit.probing.inputs import GivenShapes
from jitkit.saving.extra_files import write_extra_files
from jitkit_converters.formats import FORMATS
from jitkit_converters.protocol import Finding, Format

Verified = tuple[str | None, float | None, list[Finding]]
"""The runtime that ran a staged file, the largest difference there, and what else was found."""


@dataclass(frozen=True)
class SaveOptions:
    """The keywords of `jitkit.save`, which explains them, less those that rewrite the saved file."""

    input_shapes: GivenShapes = None
    opset: int | None = None
    free_batch: bool = False
    rebuild: bool = False


@dataclass(frozen=True)
class Saved:
    path: Path
    format: str
    runtime: str | None
    """What loaded the file again and ran it; None if no input could be made up to check with."""
    max_abs_diff: float | None
    findings: tuple[Finding, ...] = ()

    @property
    def runnable(self) -> bool:
        """Whether jitkit can load the file and call it as the model: not source, weights alone, or other inputs."""
        rewired = any(finding.code in ("state_as_inputs", "input_fixed") for finding in self.findings)
        return FORMATS[self.format].readable and not rewired


def write_verified(
    module: nn.Module,
    path: Path,
    target: Format,
    write: Callable[[Path], list[Finding]],
    verify: Callable[[Path], Verified],
    afresh: bool = False,
) -> Saved:
    with staged(path, target.publish) as file:
        findings = [*write(file), *write_extra_files(module, file, target, afresh)]
        runtime, gap, more = verify(file)
    return Saved(path, target.name, runtime, gap, (*findings, *more))
