"""Moving source and its weights into place, so that a kill at any moment leaves code with its own weights."""

import glob
import os
import secrets
import shutil
from pathlib import Path

from jitkit_converters.protocol import flushed, rename_all

WEIGHTS = 'Path(__file__).with_suffix(".safetensors")'
"""How the source names its weights."""


def publish(staged: Path, target: Path) -> None:
    """Two files cannot be renamed at once, so the new code first reads a copy of its weights under a passing name."""
    if target.exists():
        name = f"{target.name}.interim-{secrets.token_hex(4)}.safetensors"
        weights, passing = staged.with_suffix(".safetensors"), staged.with_name(name)
        os.replace(flushed(shutil.copyfile(weights, passing), like=weights), target.with_name(name))
        passing.write_text(staged.read_text("utf-8").replace(WEIGHTS, f"Path(__file__).with_name({name!r})"), "utf-8")
        os.replace(flushed(passing, like=staged), target)
    rename_all(staged, target)
    for leftover in target.parent.glob(f"{glob.escape(target.name)}.interim-*.safetensors"):
        leftover.unlink(missing_ok=True)
