"""What runs a model: torch, or the runtime of its file's format."""

from __future__ import annotations

import copy
import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jitkit.core.devices import device_of, resolve_device
from jitkit.core.locations import fetched
from jitkit.core.progress import Progress
from jitkit.core.state import ModelState, format_of, name_of, state_of
from jitkit.model import load
from jitkit.runtime.opaque import opaque_model
from jitkit.runtime.sessions import SessionForward
from jitkit_converters.detection import detect
from jitkit_converters.errors import JitkitError, UnsupportedError
from jitkit_converters.formats import FORMATS

ModelLike = nn.Module | str | os.PathLike[str]


@dataclass(frozen=True)
class Runtime:
    """A model, and what runs it."""

    model: nn.Module
    name: str
    device: torch.device
    session: Callable[..., Any] | None = None


def open_runtime(
    model: ModelLike, runtime: str, device: str | torch.device | None, progress: Progress, anywhere: bool = False
) -> Runtime:
    """With "auto", a file runs in its format's own runtime if it has one, and anything else in torch.

    With `anywhere`, that runtime may use the CPU where it cannot use the named device.
    """
    names = ["auto", "torch", *(each.runtime for each in FORMATS.values() if each.has_sessions)]
    if runtime not in names:
        raise JitkitError(f"There is no runtime called {runtime}. Use {', '.join(names[:-1])} or {names[-1]}.")
    named = runtime not in ("auto", "torch")
    if isinstance(model, nn.Module):
        if device is not None and resolve_device(device) != device_of(model):
            model = copy.deepcopy(model).to(resolve_device(device))  # The caller's model stays where it is.
        return _as_it_stands(model, runtime) if named else Runtime(model, "torch", device_of(model))
    target = resolve_device(device or "cpu")
    try:
        loaded = load(model)
    except UnsupportedError as error:
        return _without_torch(fetched(model), runtime, error)
    own = FORMATS[state_of(loaded).format]
    if named or (runtime == "auto" and own.has_sessions):
        try:
            session = SessionForward(
                state_of(loaded).path, _state_for(loaded, runtime if named else own.runtime), target
            )
        except JitkitError as error:
            if named:
                raise
            progress.warn(f"Running in torch, because {error}")
        else:
            cause = f"{own.runtime} cannot use {target} here" + f" ({session.cuda_failure})" * bool(
                session.cuda_failure
            )
            if session.device != target and device != "auto" and not anywhere:
                raise JitkitError(f"{cause}. Use --runtime torch, or --device cpu.")
            if session.device != target:
                progress.chose("runtime's device", session.device, cause)
            return Runtime(loaded, own.runtime, session.device, session)
    return Runtime(loaded.to(target), "torch", target)


def _without_torch(path: Path, runtime: str, unsupported: UnsupportedError) -> Runtime:
    """A file that torch cannot run, on the CPU in its format's runtime."""
    own = detect(path)
    if not own.has_sessions or runtime not in ("auto", own.runtime):
        raise unsupported
    try:
        model = opaque_model(path, own)
    except JitkitError as error:
        raise unsupported from error
    return Runtime(model, own.runtime, model.session.device, model.session)


def _as_it_stands(model: nn.Module, runtime: str) -> Runtime:
    """A loaded model in its format's runtime, with the weights that it has now and not those of its file."""
    state = _state_for(model, runtime)
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        file = Path(folder, f"model{FORMATS[state.format].suffixes[0]}")
        state.loaded.source_file.write(model, file, None)
        session = SessionForward(file, state, device_of(model))
        # Windows does not remove a side file that is mapped, so the folder goes when the runtime has let go of it.
        cleanup.callback(vars(session).clear)
        weakref.finalize(session, cleanup.pop_all().close)
    return Runtime(model, runtime, session.device, session)


def _state_for(model: nn.Module, runtime: str) -> ModelState:
    wanted = next(each for each in FORMATS.values() if each.runtime == runtime)
    if format_of(model) is not wanted:
        raise JitkitError(
            f"{runtime} runs {wanted.name.upper()} files, and {name_of(model)} is none. Use --runtime torch."
        )
    return state_of(model)
