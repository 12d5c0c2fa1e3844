"""docs/onnx-operators.md, as the table of operators gives it."""

import inspect
import textwrap
import typing
from collections import Counter, defaultdict
from pathlib import Path

import onnx

from jitkit_converters.onnx.ops.registry import OPERATORS
from jitkit_converters.onnx.passes import control
from tests.support.onnx_node_tests import expected_failures

PAGE = Path(__file__).parents[2] / "docs/onnx-operators.md"
LOWERED = {"Constant", *control.BODIES}

TEMPLATE = """\
# ONNX operators

`python -m tools.docs.onnx_operator_page` writes this page from the code, here with onnx {version} (opset {opset}).

jitkit reads every version of each operator below, by the rules of the opset that the file declares. An operator,
attribute or attribute value that is not implemented is refused at load, and the message names the node. A limit that
depends on the shape of an input is an error at the call.

## Implemented

{implemented}

These are expanded at load from ONNX's own definitions:

{expanded}

## Not implemented

{missing}
- **com.microsoft:** all that are not listed above

## Limits

- Graph inputs and outputs cannot have fewer than 8 bits, or be strings other than class labels. Stored 4-bit and 2-bit
  tensors are read. No operator makes strings or 6-bit floats.
- Comparing or dividing uint64 values from 2^63 on is an error.
- Random operators and Dropout draw from torch's generator: `torch.manual_seed` fixes them, and `seed` does not.

| Operator | Limit, or the values that an attribute may have |
|---|---|
{limits}

## How they are checked

On an x86-64 CPU, {passed:,} of the 2,228 node tests of onnx 1.24, each loaded as a file, give the right shape and type
and values within rtol 1e-3 and atol 1e-5 (`python -m tools.benchmarks.onnx_node_tests`). None returns a wrong value.
Of the rest, {refused} are refused at load, {imprecise} compute in 16-bit floats and are within rtol 1e-2 and atol
1e-3, and {random} expect the numbers of numpy's random generator.

`pytest tests/converters/onnx/ops` also checks old opsets and mixes of attributes against onnxruntime, gradients against
finite differences in float64, and the recurrent layers against torch's. `expected_failures.txt` there lists the node
tests that do not pass.

## Where runtimes disagree

jitkit follows onnxruntime:

- **Resize:** nearest positions and the size that a scale gives are computed in float32. Scales that leave the shape as
  it is change nothing, and with `antialias` that holds for each axis.
- **Slice** with a negative step, up to the largest int32 or int64, runs to the start of the axis.
- **AveragePool** with `ceil_mode` and `count_include_pad` does not count what overhangs.
- **ConvTranspose** with `SAME` and a stride longer than the kernel is not lengthened.
- **ReduceMean** of nothing is 0, **NonZero** gives a scalar one axis, and **LSTM**'s `clip` spares the cell state.
- **Loop** stops when its body's condition is false, even if it has no condition input.

jitkit differs from onnxruntime:

| Case | jitkit | onnxruntime |
|---|---|---|
| `tf_crop_and_resize` along an axis that keeps its size | Crops, as specified | Does not |
| Linear Resize of integers | Rounds, as ONNX's reference does | Can be lower by 1 |
| `SAME` padding with a stride longer than the window | No padding | Can shift the windows |
| MaxPool with `SAME` and `dilations` | Pads for the dilated window, as specified | Does not |
| Recurrent Affine, ScaledTanh and ThresholdedRelu without `activation_alpha` | An alpha of 1 | 0 |
| MatMulNBits with `g_idx` and packed zero points | As specified | Its CPU kernel is off even for the plain grouping |
| TfIdfVectorizer's `weights` | In the pool's order, as specified | So in 1.32; in the output's order in 1.27 |
| Inverse one-sided DFT to fewer samples than its bins hold | numpy's `irfft` | Other values |
| Nearest GridSample, reflected, exactly between two pixels | As torch | Can take the other pixel |
| AffineGrid with `align_corners` on an axis of size 1 | Its middle, as torch | Its end |
| Clip of an infinity without a bound on that side | Infinite, as in torch | The largest float |
| NaN in ReduceMax, ReduceMin, ArgMax, ArgMin and ThresholdedRelu | Wins, as in torch | Can be passed over |
| An integer reduction that overflows | Wraps around | Can saturate |
| Running variance of a BatchNormalization that follows `train()` | Unbiased, as in torch | Not updated |
| The Atan of 0/0, a phase in silence | 0 | NaN, or the phase of rounding noise |

A graph that takes the phase of a spectrum can magnify rounding. The first and last bins of a real signal are real:
jitkit gives an imaginary part of exactly 0 and onnxruntime up to 7e-7, whose sign turns a phase of -π into π. So the
waveform of Kokoro-82M differs from onnxruntime's by 0.84 of its peak (8 tokens, a random style), and onnxruntime's from
itself by 0.82 when the style moves by one ulp. Given onnxruntime's inputs, each of the 2,463 nodes is within 5e-6 of
its peak; given onnxruntime's STFT, the waveform is within 6e-6.
"""


def schemas():
    found = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        found[schema.domain, schema.name].append(schema)
    return found


def choices(versions):
    """Each attribute that has a fixed set of values, with that set."""
    parameters = [item for each in versions.values() for item in inspect.signature(each.function).parameters.values()]
    literals = (item for item in parameters if typing.get_origin(item.annotation) is typing.Literal)
    return {(item.name, typing.get_args(item.annotation)) for item in literals}


def limits():
    """The default domain takes all the values that ONNX specifies, so only other sets are shown."""
    specified = set().union(*(choices(versions) for (domain, _), versions in OPERATORS.items() if not domain))
    names = defaultdict(list)
    for (domain, name), versions in sorted(OPERATORS.items()):
        sources = (source for item in versions.values() for source in (item.function, item.check) if source)
        notes = list(dict.fromkeys(source.__doc__ for source in sources if source.__doc__))
        for attribute, values in sorted(choices(versions) - specified):
            notes.append(f"`{attribute}`: {', '.join(str(value) for value in values if value != '')}")
        if notes:
            names[". ".join(notes)].append(f"{name} ({domain})" if domain and ("", name) in OPERATORS else name)
    return "\n".join(f"| {', '.join(group)} | {note} |" for note, group in names.items())


def by_domain(keys):
    names = defaultdict(list)
    for domain, name in sorted(keys):
        names[domain or "Default domain"].append(name)
    items = (f"- **{domain}:** {', '.join(group)}" for domain, group in names.items())
    return "\n".join(textwrap.fill(item, 120, subsequent_indent="  ") for item in items)


def page():
    known = schemas()
    implemented = {*OPERATORS, *(("", name) for name in LOWERED)}
    rest = known.keys() - implemented
    expanded = {key for key in rest if all(s.has_function or s.has_context_dependent_function for s in known[key])}
    outcomes = Counter(expected_failures().values())
    return TEMPLATE.format(
        version=onnx.__version__.rpartition(".")[0],
        opset=onnx.defs.onnx_opset_version(),
        implemented=by_domain(implemented),
        expanded=by_domain(expanded),
        missing=by_domain(rest - expanded),
        limits=limits(),
        passed=2228 - outcomes.total(),
        **outcomes,
    )
