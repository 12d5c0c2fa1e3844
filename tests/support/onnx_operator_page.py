"""docs/onnx-operators.md, as the table of operators gives it."""

import inspect
import typing
from collections import Counter, defaultdict
from pathlib import Path

import onnx

from jitkit_converters.onnx.ops.registry import OPERATORS
from jitkit_converters.onnx.passes import control
from tests.support.onnx_node_tests import expected_failures

PAGE = Path(__file__).parents[2] / "docs/onnx-operators.md"
LOWERED = {"Constant", *control.BODIES}
DOMAINS = {
    "": "The default domain",
    "com.microsoft": "com.microsoft",
    "ai.onnx.ml": "ai.onnx.ml",
    "ai.onnx.preview": "ai.onnx.preview",
}

INTRODUCTION = """\
# ONNX operators

`python -m tools.docs.onnx_operator_page` writes this page from the code, here with onnx {version} (opset {opset}).

Each operator follows the rules of the opset that the file declares. A file with an operator, attribute or attribute
value that is not implemented is refused at load, and the message names the node. A limit that depends on the shape
of an input is an error at the call.

| Column | Meaning |
|---|---|
| Opsets | The versions in the specification, all of which are read. "From 1" marks an operator that it does not list. |
| Form | *direct*: a torch function. *function*: ONNX's own definition, expanded at load. *graph*: read by the loader. |
| Values and limits | The values that an attribute may have, where it has a fixed set, and what is left out. |

## Limits of all operators

- Graph inputs and outputs cannot have fewer than 8 bits, or be strings other than class labels.
- Stored 4-bit and 2-bit tensors are read.
- Comparing or dividing uint64 values from 2^63 on is an error.
- Random operators draw from torch's generator: `torch.manual_seed` fixes them, and their `seed` attribute does not.
- Quantized operators pass the gradient straight through the rounding, and stop it where a value is clipped.
- Nothing has run on a GPU.

## How they are checked

| Check | Command |
|---|---|
| ONNX's node tests, each loaded as a file | `python -m tools.benchmarks.onnx_node_tests` |
| Old opsets and mixes of attributes, against onnxruntime | `pytest {tests}/test_against_onnxruntime.py` |
| Gradients, against finite differences in float64 | `pytest {tests}/test_gradients.py` |
| LSTM, GRU and RNN, against torch's layers | `pytest {tests}/test_recurrent.py` |

On an x86-64 CPU, {passed:,} of the 2,228 node tests of onnx 1.24 pass with the right shape and type and values within
rtol 1e-3 and atol 1e-5. `{tests}/expected_failures.txt` lists the rest: {refused} are refused at load,
{imprecise} compute in 16-bit floats and are within rtol 1e-2 and atol 1e-3, and {random} expect the numbers of
numpy's random generator. None returns a wrong value.

## Where runtimes disagree

| Case | jitkit follows |
|---|---|
| Nearest Resize at a position exactly between two pixels; the size that a scale gives | onnxruntime, in float32 |
| Resize with `tf_crop_and_resize` along an axis that keeps its size | The specification: it crops |
| Resize by scales that leave the whole shape as it is | onnxruntime: nothing changes |
| Linear Resize of integers | ONNX's reference: it rounds, where onnxruntime can be lower by 1 |
| Slice with a negative step, up to the largest int32 or int64 | onnxruntime: it runs to the start of the axis |
| `SAME` padding with a stride longer than the window | No padding, where onnxruntime can shift the windows |
| MaxPool with `SAME` padding and `dilations` | The specification: the padding covers the dilated window |
| Recurrent Affine and ScaledTanh without `activation_alpha` | An alpha of 1, where onnxruntime takes 0 |
| AveragePool with `ceil_mode` and `count_include_pad` | onnxruntime and torch: what overhangs is not counted |
| `clip` of LSTM | onnxruntime: it bounds the gates, and not the cell state |
| Running variance of a BatchNormalization that follows `train()` | torch: unbiased |
"""


def schemas():
    found = defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        found[schema.domain, schema.name].append(schema)
    return found


def limits(versions):
    values, notes = defaultdict(dict), {}
    for _, operator in sorted(versions.items()):
        for name, parameter in inspect.signature(operator.function).parameters.items():
            if typing.get_origin(parameter.annotation) is typing.Literal:
                values[name] |= dict.fromkeys(
                    str(value) for value in typing.get_args(parameter.annotation) if value != ""
                )
        for source in (operator.function, operator.check):
            if source is not None and source.__doc__:
                notes[" ".join(source.__doc__.split())] = None
    return ". ".join([*notes, *(f"`{name}`: {', '.join(allowed)}" for name, allowed in sorted(values.items()))])


def form(key, history):
    if key in OPERATORS:
        return "direct"
    if not key[0] and key[1] in LOWERED:
        return "graph"
    return "function" if all(item.has_function or item.has_context_dependent_function for item in history) else None


def page():
    known = schemas()
    forms = {key: form(key, known[key]) for key in sorted({*known, *OPERATORS})}
    outcomes = Counter(expected_failures().values())
    facts = {"version": onnx.__version__.rpartition(".")[0], "opset": onnx.defs.onnx_opset_version()}
    lines = [
        INTRODUCTION.format(tests="tests/converters/onnx/ops", passed=2228 - outcomes.total(), **facts, **outcomes)
    ]
    for domain, title in DOMAINS.items():
        lines += [f"## {title}", "", "| Operator | Opsets | Form | Values and limits |", "|---|---|---|---|"]
        for key in (key for key in forms if key[0] == domain and forms[key]):
            opsets = ", ".join(str(schema.since_version) for schema in known[key]) or "from 1"
            lines.append(f"| {key[1]} | {opsets} | {forms[key]} | {limits(OPERATORS.get(key, {}))} |")
        lines.append("")
    lines += ["## Not implemented", "", "| Domain | Operators |", "|---|---|"]
    for domain in sorted({domain for (domain, _), how in forms.items() if how is None}):
        missing = [name for (its, name), how in forms.items() if its == domain and how is None]
        lines.append(f"| {domain or 'default'} | {', '.join(missing)} |")
    return "\n".join([*lines, "| com.microsoft | All that are not listed above |", ""])
