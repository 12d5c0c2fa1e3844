"""A stand-in for torch.jit's `load`, `save`, `script` and `trace`, which torch 2.16 no longer has."""

from __future__ import annotations

import copy
import inspect
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from jitkit import model as models
from jitkit import saving
from jitkit.core.atomic import staged
from jitkit.core.extra_files import extra_files_of, set_extra_files
from jitkit.core.locations import Location
from jitkit.core.state import find_state, format_of, metadata_of, state_of
from jitkit.probing.inputs import usual_samples, working_inputs
from jitkit.probing.running import failure_on, outputs_of
from jitkit.probing.values import with_leaf
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_map_only

__all__ = ["install", "load", "save", "script", "trace"]

_CALL = "_jitkit_call"
_ARCHIVE = "model.pt"
_USE_TRACE = "Save jit.trace(module, example_inputs) instead."


def load(
    f: Location,
    map_location: str | torch.device | None = None,
    _extra_files: dict[str, Any] | None = None,
    _restore_shapes: bool = False,
) -> models.Model:
    """A file as a module, in the mode that it was stored in. `_extra_files` gets the bytes of those that it names."""
    model = models.load(f, "cpu" if map_location is None else map_location)
    own = format_of(model)
    for name, training in own.stored_modes(state_of(model).loaded).items() if own else ():
        model.get_submodule(name).training = training
    if _extra_files is not None:
        for name in _extra_files:
            content = extra_files_of(model).get(name, b"")
            _extra_files[name] = content.encode() if isinstance(content, str) else content
    return model


def save(m: Any, f: str | os.PathLike[str] | IO[bytes], _extra_files: Mapping[str, str | bytes] | None = None) -> None:
    """Write a module from `load`, `script` or `trace` as TorchScript, whatever the suffix, to a path or a file."""
    if not isinstance(m, nn.Module):
        raise JitkitError("Only a module can be saved. For a function, save jit.trace(function, example_inputs).")
    with tempfile.TemporaryDirectory() as folder, _with_extra_files(m, _extra_files or {}):
        saved = _write(m, Path(folder, _ARCHIVE))
        with saved.path.open("rb") as written:
            if isinstance(f, str | os.PathLike):
                with staged(Path(f)) as file, file.open("wb") as target:
                    shutil.copyfileobj(written, target)
            else:
                shutil.copyfileobj(written, f)
    for finding in saved.findings:
        warnings.warn(finding.message, stacklevel=2)


def script(
    obj: Any,
    optimize: Any = None,
    _frames_up: int = 0,
    _rcb: Callable[[str], Any] | None = None,
    example_inputs: list[tuple[Any, ...]] | dict[Any, list[tuple[Any, ...]]] | None = None,
) -> Any:
    """The same function, class or module. A module remembers the inputs of its last call, and gains `save`."""
    if isinstance(obj, nn.Module) and find_state(obj) is None:
        if _CALL not in vars(obj):
            obj.register_forward_pre_hook(_remember(obj), with_kwargs=True)
        examples = example_inputs.get(obj) if isinstance(example_inputs, dict) else example_inputs
        if examples:
            vars(obj)[_CALL].keep(obj, tuple(examples[0]), {})
    return obj


def trace(
    func: Callable[..., Any],
    example_inputs: Any = None,
    optimize: Any = None,
    check_trace: bool = True,
    check_inputs: list[Any] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    _force_outplace: bool = False,
    _module_class: Any = None,
    _compilation_unit: Any = None,
    example_kwarg_inputs: dict[str, Any] | None = None,
    _store_inputs: bool = True,
) -> nn.Module:
    """A module that runs `func`, shares its tensors, and is saved from these inputs. It is checked on saving."""
    if example_inputs is None and example_kwarg_inputs is None:
        raise JitkitError("jit.trace needs example_inputs or example_kwarg_inputs.")
    owner = getattr(func, "__self__", None)
    source: Any = owner if isinstance(owner, nn.Module) and func == owner.forward else func
    module = _sharing_tensors(source) if isinstance(source, nn.Module) else _Function(func)
    given = () if example_inputs is None else example_inputs
    args = tuple(given) if isinstance(given, tuple | list) else (given,)
    call = _remember(module)
    call.keep(module, args, example_kwarg_inputs or {})
    call.is_fixed = True
    outputs_of(module, call.inputs or ())  # So that inputs which do not fit fail here, as in torch.
    return module


def install() -> list[str]:
    """Put on `torch.jit` those of the four functions that it lacks, for other people's code. Gives their names."""
    home = torch.jit  # noqa: TID251
    missing = [function for function in (load, save, script, trace) if not hasattr(home, function.__name__)]
    for function in missing:
        setattr(home, function.__name__, function)
    return [function.__name__ for function in missing]


@dataclass
class _Call:
    """The inputs that a module is saved from. As a hook, it takes those of each call."""

    inputs: tuple[Any, ...] | None = None
    is_fixed: bool = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.is_fixed and not torch.compiler.is_compiling():
            with suppress(TypeError):  # The call itself will say what is wrong with its arguments.
                self.keep(module, args, kwargs)

    def keep(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if kwargs:
            bound = inspect.signature(module.forward).bind(*args, **kwargs)
            names = list(bound.signature.parameters)
            count = max(names.index(name) + 1 for name in bound.arguments)
            bound.apply_defaults()
            if not kwargs.keys() <= set(names[: len(bound.args)]):
                raise TypeError("a saved forward takes its arguments by position, and some of these have none")
            args = bound.args[:count]
        self.inputs = tree_map_only(Tensor, Tensor.detach, args)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        owner = getattr(function, "__self__", None)
        self.module = owner if isinstance(owner, nn.Module) else None
        self._name = getattr(function, "__name__", "")
        self._function = None if self.module is not None else function
        self.training = self.module.training if self.module is not None else False

    def forward(self, *inputs: Any) -> Any:
        return (self._function or getattr(self.module, self._name))(*inputs)


def _remember(module: nn.Module) -> _Call:
    if not hasattr(type(module), "save"):
        vars(module)["save"] = partial(save, module)
    call: _Call = vars(module).setdefault(_CALL, _Call())
    return call


def _sharing_tensors(module: nn.Module) -> nn.Module:
    """A copy with modes of its own, so that switching one leaves the other alone."""
    held = [value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    return copy.deepcopy(module, {id(each): each for each in (*module.parameters(), *module.buffers(), *held)})


@contextmanager
def _with_extra_files(module: nn.Module, more: Mapping[str, str | bytes]) -> Iterator[None]:
    before = extra_files_of(module)
    set_extra_files(module, {**before, **more})
    try:
        yield
    finally:
        set_extra_files(module, before)


def _write(module: nn.Module, file: Path) -> saving.Saved:
    call: _Call = vars(module).get(_CALL) or _Call()
    if find_state(module):
        return saving.save(module, file, call.inputs)
    traced, call.is_fixed = call.is_fixed, True  # The calls that saving makes are not the user's.
    try:
        inputs = call.inputs if call.inputs is not None else _guessed_inputs(module)
        shapes = _free_shapes(module, inputs)
        if any(isinstance(size, str) for shape in shapes or () if isinstance(shape, tuple) for size in shape):
            with suppress(JitkitError):
                return saving.save(module, file, inputs, saving.SaveOptions(shapes))
            warnings.warn(
                "The file was checked at the sizes of the module's inputs alone, at any batch size.", stacklevel=3
            )
            shapes = [getattr(each, "shape", shape) for each, shape in zip(inputs, shapes or (), strict=True)]
        return saving.save(module, file, inputs, saving.SaveOptions(shapes))
    except JitkitError as error:
        if not traced and _USE_TRACE not in str(error):
            error.args = (f"{error}\njit.script compiles nothing: a module is saved as jit.trace would save it.",)
        raise
    finally:
        call.is_fixed = traced


def _guessed_inputs(module: nn.Module) -> tuple[Any, ...]:
    parameters = inspect.signature(module.forward).parameters.values()
    count = sum(each.default is each.empty and each.kind is not each.VAR_KEYWORD for each in parameters)
    samples = filter(None, [metadata_of(module).input_shape, *usual_samples(module)])
    shapes: list[Any] = [*((2, *sample) for sample in samples), "2,16:int64"]
    for shape in shapes:
        if (inputs := working_inputs(module, [shape] * count)) is not None:
            return inputs
    raise JitkitError(f"{type(module).__name__} has not been called, and no usual input fits it. {_USE_TRACE}")


def _free_shapes(module: nn.Module, inputs: tuple[Any, ...]) -> list[Any] | None:
    """The shapes, with a name for each axis at which the module takes another size too: torch's files would."""
    if not all(isinstance(each, Tensor | int | float) for each in inputs):
        return None
    shapes: list[list[Any]] = [list(getattr(each, "shape", ())) for each in inputs]
    for index, shape in enumerate(shapes):
        for axis in range(1, len(shape)):
            alike = [(i, axis) for i, each in enumerate(shapes) if each[axis : axis + 1] == [shape[axis]]]
            for group in dict.fromkeys([((index, axis),), tuple(alike)]) if isinstance(shape[axis], int) else ():
                doubled = inputs
                for i, at in group:
                    doubled = with_leaf(doubled, i, torch.cat([inputs[i]] * 2, at))
                if not failure_on(module, doubled):
                    for i, at in group:
                        shapes[i][at] = f"size_{index}_{axis}"
                    break
    pairs = zip(inputs, shapes, strict=True)
    return [tuple(shape) if isinstance(each, Tensor) else f"={each}".lower() for each, shape in pairs]
