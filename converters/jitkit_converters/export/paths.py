"""Every path through code that branches on its input's values, each traced with its decisions prescribed."""

import dis
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from jitkit_converters import torch_compat
from jitkit_converters.export.constant_folding import folded_value
from jitkit_converters.export.errors import CaptureError, DependsOnValuesError, causes, first_line

MARK = "jitkit decides here"
"""The message of the assertion that stands for a decision in a path's graph."""
MOST_PATHS = 64
_MOST_ROUNDS = 8
_TRUTH_TESTS = (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)

Forward = Callable[..., Any]


@dataclass(frozen=True)
class CodePath:
    decisions: tuple[bool, ...]
    program: ExportedProgram | None
    failure: str = ""
    """Without a program: what the model raises on this path."""


def all_paths(
    trace: Callable[[Forward], ExportedProgram], forward: Forward, run: Callable[[Forward], Any]
) -> list[CodePath]:
    """`trace` exports the module with another `forward`; `run` calls that on real inputs."""
    paths: list[CodePath] = []
    changes: set[frozenset[Any]] = set()
    waiting: list[tuple[bool, ...]] = [()]
    while waiting:
        given = waiting.pop()
        decider = _Decider(given)
        try:
            program = trace(decider.steering(forward))
            paths.append(CodePath(tuple(decider.decisions), program))
            changes.add(decider.changed)
        except CaptureError as error:
            if any(isinstance(cause, _EndlessError) for cause in causes(error)):
                raise CaptureError(
                    "it repeats a step until the values of its input say to stop, and a graph would keep only one "
                    "number of rounds. Keep the model in its own format."
                ) from None
            failure = _models_own(error, partial(run, decider.repeating(forward))) if decider.decisions else None
            if failure is None:
                raise
            paths.append(CodePath(tuple(decider.decisions), None, first_line(causes(failure)[-1])))
        waiting += [(*decider.decisions[:index], True) for index in range(len(given), len(decider.decisions))]
        if len(paths) + len(waiting) > MOST_PATHS:
            raise CaptureError(
                f"the values of its input choose among more than {MOST_PATHS} paths through its code. "
                "Keep the model in its own format; in a module of your own, write the branches with torch.cond."
            )
    if len(changes) > 1:
        raise CaptureError("one of its branches keeps state between calls. Pass the state in and out.")
    if not changes:
        raise CaptureError(f"torch.export cannot capture it: {paths[0].failure}")
    return paths


class _EndlessError(Exception):
    """One line of the code asks again and again."""


class _Decider(TorchFunctionMode):
    """Answers each question that the tracer cannot: as it was told to, and with False after that."""

    def __init__(self, given: tuple[bool, ...]) -> None:
        super().__init__()
        self.decisions: list[bool] = []
        self.changed: frozenset[Any] = frozenset()
        """The attributes that the path assigns."""
        self._given = given
        self._places: Counter[Any] = Counter()
        self._tests = 0
        self._by_test: dict[int, bool] = {}

    def steering(self, forward: Forward) -> Forward:
        def steered(module: nn.Module, *inputs: Any) -> Any:
            before = _attributes(module)
            with self, torch_compat.answering_conditions(self._decide_number):
                result = forward(module, *inputs)
            self.changed = frozenset(name for name, _ in before.items() ^ _attributes(module).items())
            return result

        return steered

    def repeating(self, forward: Forward) -> Forward:
        """For real tensors. Only the decisions that were made on a tensor can be prescribed there."""

        def repeated(module: nn.Module, *inputs: Any) -> Any:
            if len(self._by_test) == len(self.decisions):
                with _Prescribed(self._by_test):
                    forward(module, *inputs)

        return repeated

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _TRUTH_TESTS:
            return func(*args, **(kwargs or {}))
        self._tests += 1
        if args[0].numel() != 1 or torch_compat.is_traced_literal(args[0]) or folded_value(args[0]) is not None:
            return func(*args)
        self._by_test[self._tests] = self._decide(args[0] if args[0].dtype == torch.bool else args[0] != 0)
        return self._by_test[self._tests]

    def _decide_number(self, condition: torch.SymBool) -> bool:
        return self._decide(torch.scalar_tensor(condition, dtype=torch.bool))

    def _decide(self, condition: Tensor) -> bool:
        place = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
        self._places[place] += 1
        if self._places[place] > _MOST_ROUNDS:
            raise _EndlessError
        torch_compat.ASSERT_ASYNC(condition, MARK)
        index = len(self.decisions)
        self.decisions.append(index < len(self._given) and self._given[index])
        return self.decisions[-1]


class _Prescribed(TorchFunctionMode):
    def __init__(self, answers: Mapping[int, bool]) -> None:
        super().__init__()
        self._answers, self._tests = answers, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tests += func in _TRUTH_TESTS
        if func in _TRUTH_TESTS and self._tests in self._answers:
            return self._answers[self._tests]
        return func(*args, **(kwargs or {}))


def _models_own(error: CaptureError, repeat: Callable[[], Any]) -> Exception | None:
    """What the model itself raises on this path; None if only the tracer fails there."""
    if isinstance(error, DependsOnValuesError) or error.__cause__ is None:
        return None
    trace = causes(error)[-1].__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS":
        in_torch = trace.tb_frame.f_globals.get("__name__", "").partition(".")[0] == "torch"
        if not in_torch or trace.tb_frame.f_code is torch_compat.ASSERT_CODE:
            return error
    try:
        repeat()
    except Exception as failure:  # The model's own code may raise anything.
        return failure
    return None


def _attributes(module: nn.Module) -> dict[tuple[str, str], Any]:
    """For each attribute, something that differs once it has changed."""

    def state(value: Any) -> Any:
        if isinstance(value, list | dict):
            return tuple(map(state, value.values() if isinstance(value, dict) else value))
        return value if isinstance(value, bool | int | str) else id(value)

    return {
        (path, name): state(value)
        for path, part in module.named_modules()
        for name, value in (vars(part) | torch_compat.own_buffers(part)).items()
    }
