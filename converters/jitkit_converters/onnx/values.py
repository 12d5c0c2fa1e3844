"""Any named value of a graph as an output."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any

from onnx import ModelProto

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.codegen.lowering import Program
from jitkit_converters.onnx.codegen.module import run
from jitkit_converters.onnx.writeback.source_file import OnnxSourceFile
from jitkit_converters.protocol import Loaded


def value_names(loaded: Loaded) -> dict[str, str]:
    graph = _source_file(loaded).program.plan.graph
    # Expanded functions add values that the file does not have.
    named = {name for node in ModelProto.FromString(_source_file(loaded).skeleton).graph.node for name in node.output}
    wanted = named & graph.varying()
    return {name: node.label for node in graph.nodes for name in node.outputs if name in wanted}


def intermediates(loaded: Loaded, names: Sequence[str]) -> Callable[..., dict[str, Any]]:
    """A function of the model's inputs that gives these values by name, on the module's own weights.

    The values come from one pass, so the gradient of a later one reaches an earlier one. It runs the code as stored:
    to have the batch size repaired, call it within `batch.running_batch`.
    """
    plan, wanted = _source_file(loaded).program.plan, list(dict.fromkeys(names))
    known = [*plan.graph.inputs, *(name for node in plan.graph.nodes for name in node.outputs if name)]
    if unknown := set(wanted).difference(known, plan.constants, plan.roles.weights, plan.roles.statistics):
        name = min(unknown)
        close = difflib.get_close_matches(name, known)
        raise JitkitError(f"The model has no value named {name!r}." + (f" The closest are {close}." if close else ""))
    program = Program(plan, wanted)

    def compute(*inputs: Any, **named: Any) -> dict[str, Any]:
        return dict(zip(wanted, run(program, loaded.module, inputs, named), strict=True))

    return compute


def _source_file(loaded: Loaded) -> OnnxSourceFile:
    assert isinstance(loaded.source_file, OnnxSourceFile)
    return loaded.source_file
