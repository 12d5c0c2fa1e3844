"""Writing a model so that nothing unchecked, and nothing half written, ever has the target's name."""

from __future__ import annotations

import copy
import importlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from jitkit.devices import device_of
from jitkit.difference import difference
from jitkit.isolation import evaluating
from jitkit.model import adopt
from jitkit.probes import working_inputs
from jitkit.state import ModelState, state_of
from jitkit_converters import formats
from jitkit_converters.errors import JitkitError
from jitkit_converters.hub import Finding


@dataclass(frozen=True)
class Saved:
    path: Path
    format: str
    runtime: str | None
    """What loaded the file again and ran it; None if no input could be made up to check with."""
    max_abs_diff: float | None
    findings: tuple[Finding, ...] = ()


def check_writable(path: Path, sparing: Iterable[Path] = ()) -> None:
    """Refuse now what a later write to `path` would fail on, and a write to one of the job's other files."""
    try:
        if any(path.resolve() == other.resolve() for other in sparing):
            raise JitkitError(f"{path} is also the model, the data or the output of this command. Name another file.")
        if path.is_dir():
            raise JitkitError(f"Cannot write {path}: it is a folder. Name a file.")
        if path.exists() and not path.is_file():
            raise JitkitError(f"Cannot write {path}: it is a pipe or a device. Name a file.")
        if not path.parent.is_dir():
            raise JitkitError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
        os.rmdir(_staging_folder(path))
    except OSError as error:
        raise _write_error(path, error) from error


def check_target(model: nn.Module, path: Path) -> None:
    """Refuse, before any training, a target that `model` could not be saved to."""
    state = state_of(model)
    check_writable(path)
    mobile = getattr(state.loaded.origin, "mobile", False)
    if path.suffix.lower() == ".ptl" and not mobile and state.path.suffix.lower() != ".ptl":
        raise JitkitError(f"Cannot write {path}: {state.path.name} holds no mobile bytecode to keep. Save it as .pt.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A path with the same name in a fresh folder beside `path`.

    If the block ends well, what it wrote there is moved into place, the named file last. Otherwise it is removed.
    """
    check_writable(path)
    folder = None
    try:
        folder = _staging_folder(path)
        yield folder / path.name
        _publish(folder / path.name, path)
    except OSError as error:
        raise _write_error(path, error) from error
    finally:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)


def save_model(model: nn.Module, path: Path, example_inputs: Any = None) -> Saved:
    state = state_of(model)
    check_target(model, path)
    if formats.target_format(path, state.format) != state.format:
        saved: Saved = importlib.import_module("jitkit.conversion").save(model, path, example_inputs)
        return saved
    inputs = _as_inputs(example_inputs, model) if example_inputs is not None else working_inputs(model)
    checked = model
    if inputs is None and _precision(model) not in (None, torch.float32):
        # After .double() or .half() the model refuses the file's inputs, and the file keeps its own precision.
        checked = copy.deepcopy(model).float()
        inputs = working_inputs(checked)
    with staged(path) as file:
        findings = state.loaded.origin.write(model, file, state.record.to_json())
        runtime, reloaded = _reload(file, state, findings)
        if inputs is None:
            message = (
                "No input could be made up, so the saved file was loaded again but not run. "
                "Give --input-shape, or example inputs, to have its outputs checked."
            )
            return Saved(path, state.format, None, None, (*findings, Finding("unverified", message)))
        if isinstance(reloaded, nn.Module) and _precision(reloaded) != _precision(checked):
            reloaded.to(_precision(checked))
        gap = _compare(checked, reloaded, inputs, f"{path} was not written: in {runtime}")
    return Saved(path, state.format, runtime, gap, tuple(findings))


def _as_inputs(example: Any, model: nn.Module) -> tuple[Any, ...]:
    inputs = tuple(example) if isinstance(example, tuple | list) else (example,)
    return tuple(tree_map_only(Tensor, lambda tensor: tensor.to(device_of(model)), inputs))


def _reload(file: Path, state: ModelState, findings: list[Finding]) -> tuple[str, Callable[..., Any]]:
    if state.format == "onnx":
        from jitkit.runtimes import onnxruntime_forward

        try:
            return "onnxruntime", onnxruntime_forward(file, state, optimize=False)
        except JitkitError as refusal:
            try:
                onnxruntime_forward(state.path, state, optimize=False)
            except JitkitError:
                message = f"jitkit's own reader checked the file, as the original fails there too: {refusal}"
                findings.append(Finding("not_in_onnxruntime", message))
            else:
                raise JitkitError(f"{refusal}\nThe original loads there, so the new file was not kept.") from refusal
    return "jitkit", adopt(formats.read(file), file)


def _compare(model: nn.Module, reloaded: Callable[..., Any], inputs: tuple[Any, ...], failure: str) -> float:
    tolerance = state_of(model).loaded.tolerance
    if _precision(model) in (torch.float16, torch.bfloat16) or device_of(model).type != "cpu":
        tolerance = max(tolerance, 2e-2)  # Half precision, and the TF32 convolutions of a GPU, keep three digits.
    with evaluating(model):
        gap = difference(reloaded(*tree_map_only(Tensor, Tensor.cpu, inputs)), model(*inputs))
    if not gap.within(tolerance):
        raise JitkitError(
            f"{failure} its outputs differ from the model's by {gap.absolute:.3g}, which is {gap.relative:.3g} of the "
            f"largest (allowed: {tolerance:g}). Saving keeps weights only: remove hooks and changed code, "
            "or run `jitkit doctor` on the original."
        )
    return gap.absolute


def _precision(model: nn.Module) -> torch.dtype | None:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), None)


def _staging_folder(path: Path) -> Path:
    return Path(tempfile.mkdtemp(prefix=".jitkit-", dir=path.parent))


def _publish(file: Path, target: Path) -> None:
    sides = [side for side in file.parent.iterdir() if side != file]
    for written in (file, *sides):
        if written.is_file():
            with written.open("r+b") as handle:
                os.fsync(handle.fileno())
    if target.exists() and not target.is_symlink():
        shutil.copymode(target, file)
    if sides and formats.target_format(target, "onnx") == "onnx":
        importlib.import_module("jitkit_converters.onnx").publish(file, target)
        return
    for written in (*sides, file):
        os.replace(written, target.parent / written.name)


def _write_error(path: Path, error: OSError) -> JitkitError:
    return JitkitError(f"Cannot write {path}: {error.strerror or error}. An existing file is left as it was.")
