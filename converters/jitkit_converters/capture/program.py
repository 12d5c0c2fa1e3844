"""Running `torch.export` on a module, and saying why where that cannot be done."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from jitkit_converters.capture.names import identifiers
from jitkit_converters.capture.recurrent import any_sequence_length
from jitkit_converters.errors import JitkitError

Forward = Callable[..., Any]


class CaptureError(JitkitError):
    """The module cannot be written as a graph. The message is the cause alone: the caller knows the files."""


class FixedAxisError(CaptureError):
    """The code works for one size only of an axis that was to be free."""

    def __init__(self, axis: str, size: int) -> None:
        super().__init__(
            f"its code loops or branches over the size of the axis '{axis}', so a graph of it holds only for {size}. "
            "Give that axis a number in --input-shape, or keep the model in its own format."
        )
        self.axis = axis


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

    def run(self, inputs: tuple[Any, ...]) -> Any:
        """The graph's outputs in a row, with no check of the inputs' shapes."""
        results = self.program.graph_module(*stored_tensors(self.module, self.program), *pytree.tree_leaves(inputs))
        return results[len(results) - self.program.call_spec.out_spec.num_leaves :]

    def input_values(self) -> list[Any]:
        """Each leaf of the inputs as the graph sees it, with symbols for free sizes."""
        placeholders = self.program.graph.find_nodes(op="placeholder")
        return [node.meta.get("val") for node in placeholders[len(placeholders) - len(self.example.free) :]]

    def axis_names(self) -> dict[str, str]:
        """The example's name for each symbol."""
        pairs = zip(self.input_values(), self.example.free, strict=True)
        return {str(value.shape[axis]): name for value, free in pairs for axis, name in free.items()}


def capture(module: nn.Module, example: Example, forward: Forward | None = None) -> Capture:
    result = Capture(module, example, export(module, example, training=False, forward=forward), forward)
    for value, given, free in zip(result.input_values(), pytree.tree_leaves(example.inputs), example.free, strict=True):
        for axis, name in free.items():
            if _is_fixed(value.shape[axis]):
                raise FixedAxisError(name, given.shape[axis])
        if not isinstance(given, Tensor) and given is not None and _is_fixed(value):
            raise CaptureError(
                f"a graph of it would hold only for the input value {given!r}. Inputs that are floats, bools or "
                "strings, and integers that choose a branch, cannot be converted: keep the model in its own format."
            )
    return result


def export(module: nn.Module, example: Example, *, training: bool, forward: Forward | None = None) -> ExportedProgram:
    leaves, structure = pytree.tree_flatten(example.inputs)
    keys = (
        str(getattr(step, "key", "")) for path, _ in pytree.tree_flatten_with_path(example.inputs)[0] for step in path
    )
    if not all(map(is_harmless, keys)):
        raise CaptureError("a key of its input holds quotes or control characters, which torch's exporter would run.")
    # One tensor given twice would become one input.
    inputs = structure.unflatten([leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves])
    shapes = structure.unflatten([_dynamism(leaf, free) for leaf, free in zip(leaves, example.free, strict=True)])
    try:
        with in_mode(module, training), quiet(), torch.enable_grad(), any_sequence_length():
            front = _fronted(module, example.names, forward)
            program = torch.export.export(front, inputs, dynamic_shapes=shapes, strict=False)
            # Tracing a second time turns a vmap into the plain operators that it stands for.
            is_mapped = any("_add_batch_dim" in str(node.target) for node in program.graph.nodes)
            return program.run_decompositions({}) if is_mapped else program
    except Exception as error:  # The model's own code runs here, and may raise anything.
        if any(isinstance(cause, GuardOnDataDependentSymNode) for cause in causes(error)):
            raise CaptureError(
                "its control flow or its shapes depend on the values of its input, and a graph would keep only one "
                "case. Keep the model in its own format; in a module of your own, write the branch with torch.cond."
            ) from error
        raise CaptureError(f"torch.export cannot capture it: {first_line(error)}") from error


def stored_tensors(module: nn.Module, program: ExportedProgram) -> list[Any]:
    """What the program's graph takes before the caller's inputs, as `module` holds it now."""
    held = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    held = program.constants | held
    return [held[spec.target] for spec in program.graph_signature.input_specs if spec.target is not None]


def causes(error: BaseException) -> list[BaseException]:
    """`error`, and each that it was raised from."""
    return [error, *(causes(error.__cause__) if error.__cause__ else ())]


def is_harmless(name: str) -> bool:
    """Whether `name` stays inside quotes that it is pasted between."""
    return name.isprintable() and not any(mark in name for mark in "\"'\\")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:400]


def plain_output(value: Any) -> Any:
    """`value` in tuples, lists and dicts only, since no other class exists where a converted file is loaded."""
    if isinstance(value, Mapping):
        return {key: plain_output(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [plain_output(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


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
    return not isinstance(size, torch.SymInt) or bool(size.node.expr.is_number)


def _dynamism(leaf: Any, free: Mapping[int, str]) -> Any:
    if isinstance(leaf, Tensor):
        return dict.fromkeys(free, Dim.AUTO) or None
    return Dim.AUTO if type(leaf) is int else None


def _fronted(module: nn.Module, names: tuple[str, ...], forward: Forward | None) -> nn.Module:
    """A shallow copy of `module` whose `forward` names its inputs and returns plain containers."""
    front = object.__new__(type(module))
    vars(front).update(vars(module))
    own = vars(front).pop("forward", None)
    inner = forward or (type(module).forward if own is None else lambda _, *inputs: own(*inputs))
    parameters = ", ".join(identifiers(names))
    scope: dict[str, Any] = {"_run": lambda self, *inputs: plain_output(inner(self, *inputs))}
    exec(f"def forward(self, {parameters}): return _run(self, {parameters})", scope)
    front.__class__ = type(type(module).__name__, (type(module),), {"forward": scope["forward"]})
    return front
