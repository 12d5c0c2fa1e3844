"""Running `torch.export` on a module, and saying why where that cannot be done."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from jitkit_converters import torch_compat
from jitkit_converters.export.branches import joined
from jitkit_converters.export.constant_folding import with_constant_folding
from jitkit_converters.export.errors import CaptureError, DependsOnValuesError, FixedAxisError, causes, first_line
from jitkit_converters.export.names import identifiers
from jitkit_converters.export.nodes import plain_output
from jitkit_converters.export.paths import CodePath, Forward, all_paths
from jitkit_converters.export.recurrent import any_sequence_length
from jitkit_converters.torch_compat import tree_flatten, tree_flatten_with_path, tree_leaves, tree_map_only
from jitkit_converters.weights import held_tensors


@dataclass(frozen=True)
class Example:
    """Inputs to capture a module with, and what to call things."""

    inputs: tuple[Any, ...]
    names: tuple[str, ...]
    """One for each of `inputs`."""
    free: tuple[Mapping[int, str], ...]
    """For each leaf of `inputs`, the names of the axes whose size may change."""
    output_names: tuple[str, ...] = ()
    """One for each leaf of the output, where the source has names."""


@dataclass(frozen=True)
class Capture:
    module: nn.Module
    example: Example
    program: ExportedProgram
    """The module in eval mode."""
    forward: Forward | None = None
    """What was captured in place of the module's own code."""
    required: tuple[tuple[int, int], ...] = ()
    """The leaves and axes of the input at whose other sizes the graph would run, and be wrong."""
    paths: tuple[CodePath, ...] = ()
    """What `program` was joined from, if the module branches on its input's values."""

    def run(self, inputs: tuple[Any, ...]) -> Any:
        """The graph's outputs in a row, with no check of the inputs' shapes."""
        results = self.program.graph_module(*stored_tensors(self.module, self.program), *tree_leaves(inputs))
        return results[len(results) - self.program.call_spec.out_spec.num_leaves :]

    def axis_names(self) -> dict[str, str]:
        """The example's name for each symbol."""
        pairs = zip(input_values(self.program, self.example), self.example.free, strict=True)
        return {str(value.shape[axis]): name for value, free in pairs for axis, name in free.items()}


def capture(module: nn.Module, example: Example, forward: Forward | None = None) -> Capture:
    program, paths = _whole(module, example, False, forward)
    return Capture(module, example, program, forward, paths=tuple(paths))


def export(module: nn.Module, example: Example, *, training: bool) -> ExportedProgram:
    return _whole(module, example, training, None)[0]


def _whole(
    module: nn.Module, example: Example, training: bool, forward: Forward | None
) -> tuple[ExportedProgram, list[CodePath]]:
    """The program, and the paths that it was joined from if the code branches on its input's values."""
    own = vars(module).get("forward")
    forward = forward or (type(module).forward if own is None else lambda _, *inputs: own(*inputs))

    def trace(function: Forward) -> ExportedProgram:
        program = _traced(module, example, training, function)
        _require_free(program, example)
        return program

    def run(function: Forward) -> Any:
        with in_mode(module, training), torch.no_grad():
            return function(module, *tree_map_only(Tensor, Tensor.clone, example.inputs))

    try:
        return trace(forward), []
    except DependsOnValuesError:
        paths = all_paths(trace, forward, run)
    with quiet():
        return trace(joined(paths, training)), paths


def _traced(module: nn.Module, example: Example, training: bool, forward: Forward) -> ExportedProgram:
    leaves, structure = tree_flatten(example.inputs)
    keys = (str(getattr(step, "key", "")) for path, _ in tree_flatten_with_path(example.inputs)[0] for step in path)
    if not all(map(is_harmless, keys)):
        raise CaptureError("a key of its input holds quotes or control characters, which torch's exporter would run.")
    # One tensor given twice would become one input.
    inputs = structure.unflatten([leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves])
    shapes = structure.unflatten([_dynamism(leaf, free) for leaf, free in zip(leaves, example.free, strict=True)])
    try:
        with in_mode(module, training), quiet(), torch.enable_grad(), any_sequence_length():
            front = _fronted(module, example.names, with_constant_folding(forward, module))
            program = torch.export.export(front, inputs, dynamic_shapes=shapes, strict=False)
            # Tracing a second time turns a vmap into the plain operators that it stands for.
            is_mapped = any(torch_compat.VMAP_OPERATOR in str(node.target) for node in program.graph.nodes)
            return program.run_decompositions({}) if is_mapped else program
    except Exception as error:  # The model's own code runs here, and may raise anything.
        if any(map(torch_compat.is_data_dependent, causes(error))):
            raise DependsOnValuesError from error
        if isinstance(error, CaptureError):
            raise
        raise CaptureError(f"torch.export cannot capture it: {first_line(error)}") from error


def _require_free(program: ExportedProgram, example: Example) -> None:
    leaves = tree_leaves(example.inputs)
    for value, given, free in zip(input_values(program, example), leaves, example.free, strict=True):
        for axis, name in free.items():
            if _is_fixed(value.shape[axis]):
                raise FixedAxisError(name, given.shape[axis])
        if not isinstance(given, Tensor) and given is not None and _is_fixed(value):
            raise CaptureError(
                f"a graph of it would hold only for the input value {given!r}. Floats, bools, strings and integers "
                "that choose a branch cannot stay inputs. A number can be fixed, as with --input-shape =16000."
            )


def input_values(program: ExportedProgram, example: Example) -> list[Any]:
    """Each leaf of the inputs as the graph sees it, with symbols for free sizes."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return [node.meta.get("val") for node in placeholders[len(placeholders) - len(example.free) :]]


def stored_tensors(module: nn.Module, program: ExportedProgram) -> list[Any]:
    """What the program's graph takes before the caller's inputs, as `module` holds it now."""
    held = program.constants | held_tensors(module)
    return [held[spec.target] for spec in program.graph_signature.input_specs if spec.target is not None]


def is_harmless(name: str) -> bool:
    """Whether `name` stays inside quotes that it is pasted between."""
    return name.isprintable() and not any(mark in name for mark in "\"'\\")


@contextlib.contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    before = [(each, each.training) for each in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for each, mode in before:
            each.training = mode


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back what the exporters warn, log and print: their failures also arrive as exceptions."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _is_fixed(size: Any) -> bool:
    return not isinstance(size, torch.SymInt) or bool(torch_compat.size_expr(size).is_number)


def _dynamism(leaf: Any, free: Mapping[int, str]) -> Any:
    if isinstance(leaf, Tensor):
        return dict.fromkeys(free, Dim.AUTO) or None
    return Dim.AUTO if type(leaf) is int else None


def _fronted(module: nn.Module, names: tuple[str, ...], forward: Forward) -> nn.Module:
    """A shallow copy of `module` whose `forward` names its inputs and returns plain containers."""
    front = object.__new__(type(module))
    vars(front).update(vars(module))
    vars(front).pop("forward", None)
    parameters = ", ".join(identifiers(names))
    scope: dict[str, Any] = {"_run": lambda self, *inputs: plain_output(forward(self, *inputs))}
    exec(f"def forward(self, {parameters}): return _run(self, {parameters})", scope)
    front.__class__ = type(type(module).__name__, (type(module),), {"forward": scope["forward"]})
    return front
