"""What an operator's name stands for: one of jitkit's own, a public torch function, or a schema of torch's."""

import ast
import keyword
import re
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from jitkit_converters.errors import UnsupportedError, printable
from jitkit_converters.torch_compat import dispatcher_overloads, schema_of
from jitkit_converters.torchscript.ops import (
    attention,
    containers,
    numbers,
    old,
    quantized,
    recurrent,
    strings,
    tensors,
    vision,
)
from jitkit_converters.torchscript.ops.registry import Implementation, find_builtin

__all__ = ["Operators", "attention", "containers", "numbers", "old", "recurrent", "strings", "tensors", "vision"]

FORBIDDEN = re.compile(
    r"(::|_)(file|save|load|socket|url)($|_)|^video_reader::|sox_io|PythonOp$|^prim::rpc_|^aten::(_print|dist_|to_here)"
)
"""Operators that reach files, the network or Python, in torch or in a package such as torchvision."""
INTERNAL_NAMESPACES = re.compile(
    r"_.*|c10d.*|symm_mem|fsdp|coor|debug.*|export|inductor.*|streams|triton|prims?|rngprims|profiler|static_runtime"
    r"|cuda|onnx.*|mkl.*|onednn|sparse|quantiz.*|prepacked|(metal|vulkan)_prepack|flex_lib|pippy|higher_order"
)
"""torch's own, besides aten. Some of them talk to other processes or read files, and models need none."""

PACKAGES = {"image": "torchvision", "torchvision": "torchvision", "torchaudio": "torchaudio", "torchtext": "torchtext"}
PACKAGES |= {name: name for name in ("torch_scatter", "torch_sparse", "torch_cluster", "torch_spline_conv")}
PACKAGES |= {"fbgemm": "fbgemm_gpu", "pyg": "pyg_lib", "detectron2": "detectron2", "tensorrt": "torch_tensorrt"}

_PUBLIC = (
    "addmm batch_norm bmm cat conv1d conv2d conv3d dropout dropout_ embedding feature_dropout flatten group_norm "
    "layer_norm lstm_cell matmul max_pool2d permute relu relu_ reshape sigmoid squeeze stack t transpose unsqueeze"
)
_FUNCTIONAL = "avg_pool2d gelu linear pad"
PUBLIC = {
    **{f"aten::{name}": f"torch.{name}" for name in _PUBLIC.split()},
    **{f"aten::{name}": f"torch.nn.functional.{name}" for name in _FUNCTIONAL.split()},
}
"""Common operators whose Python function has their schema's arguments, and is quicker to call."""

_COMPARISONS = {
    "aten::eq": "==",
    "aten::ne": "!=",
    "aten::lt": "<",
    "aten::le": "<=",
    "aten::gt": ">",
    "aten::ge": ">=",
}


def is_forbidden(operator: str) -> bool:
    return FORBIDDEN.search(operator) is not None


class Operators:
    """Gives the expression that calls each operator of one archive, and gathers those that have none."""

    def __init__(self, version: int, used: Collection[str], has_numbers: bool) -> None:
        self._version, self.has_numbers = version, has_numbers
        self._has_quantized_values = "aten::quantize_per_tensor" in used or "aten::dequantize" in used
        self._resolved: dict[Any, str] = {}
        self.library = SimpleNamespace()
        """The `lib` of the generated code."""
        self.missing: set[str] = set()

    def expression(self, operator: str, call: ast.Call) -> str:
        key = (operator, len(call.args), *(given.arg for given in call.keywords))
        if key not in self._resolved:
            self._resolved[key] = self._resolve(operator, len(call.args), {given.arg for given in call.keywords})
        return self._resolved[key]

    def inline(self, operator: str, call: ast.Call) -> str | None:
        """Python's own spelling of the call, with `{}` for each argument, where that does the same."""
        match operator, call.args, call.keywords:
            case "aten::__not__", [_], []:
                return "(not {})"
            case "aten::__is__" | "aten::__isnot__", [ast.Name(), ast.Constant(None)], []:
                return "({} is {})" if operator == "aten::__is__" else "({} is not {})"
            case _, [_, _], [] if operator in _COMPARISONS and not (self.has_numbers or self._has_quantized_values):
                return f"({{}} {_COMPARISONS[operator]} {{}})"
        return None

    def offer(self, name: str, function: Implementation) -> str:
        """The expression for a function that the generated code needs."""
        name = name.lstrip("_") if not name.endswith("__") else name
        name += "_" * keyword.iskeyword(name)
        while vars(self.library).setdefault(name, function) is not function:
            name += "_"
        return f"lib.{name}"

    def _resolve(self, operator: str, count: int, keywords: set[Any]) -> str:
        namespace, _, name = operator.partition("::")
        own = find_builtin(operator, self._version) if "out" not in keywords else None
        if own is not None and namespace in PACKAGES and _overloads(operator):
            own = None  # The package has been imported, and its kernel is faster.
        if own is None and not _overloads(operator):
            self.missing.add(operator)
            return self.offer(f"missing_{len(self._resolved)}", _refusing(operator))
        function, path = (own, "") if own else self._by_schema(operator, count, keywords)
        if self._has_quantized_values and namespace == "aten" and name not in quantized.QUANTIZERS:
            return self.offer(name, quantized.keeping_qparams(name, function))
        if operator == "aten::dim" and not self.has_numbers:
            return self.offer(name, torch.Tensor.dim)
        if own or name.startswith("__"):
            return self.offer(name if namespace in ("aten", "prim") else f"{namespace}_{name}", function)
        if operator == "aten::mean" and not keywords:
            return "torch.mean"
        return PUBLIC[operator] if operator in PUBLIC and "out" not in keywords else path

    def _by_schema(self, operator: str, count: int, keywords: set[Any]) -> tuple[Implementation, str]:
        """The one overload that takes such arguments; where there are several, torch picks by type at each call."""
        namespace, _, name = operator.partition("::")
        packet = getattr(getattr(torch.ops, namespace), name)
        fitting = [
            each for each, overload in _overloads(operator).items() if _fits(schema_of(overload), count, keywords)
        ]
        if len(fitting) == 1 and not keyword.iskeyword(fitting[0]):
            return getattr(packet, fitting[0]), f"ops.{namespace}.{name}.{fitting[0]}"
        return packet, f"ops.{namespace}.{name}"


def _refusing(operator: str) -> Implementation:
    def refuse(*args: Any, **options: Any) -> NoReturn:
        name = printable(operator)
        raise UnsupportedError(f"This call needs {name}, which jitkit cannot run.\n{advice_for([name])}", [name])

    return refuse


def _overloads(operator: str) -> dict[str, Any]:
    namespace, _, name = operator.partition("::")
    if is_forbidden(operator) or INTERNAL_NAMESPACES.fullmatch(namespace) or not operator.isascii():
        return {}
    return dispatcher_overloads(namespace, name)


def _fits(schema: Any, count: int, keywords: set[Any]) -> bool:
    arguments = schema.arguments
    if count > sum(not each.kwarg_only for each in arguments):
        return False
    rest = arguments[count:]
    needed = {each.name for each in rest if not each.has_default_value()}
    return needed <= keywords <= {each.name for each in rest}


def advice_for(missing: Collection[str]) -> str:
    """The next step for a file whose operators these are."""
    namespaces = {operator.partition("::")[0] for operator in missing}
    packages = sorted({PACKAGES[namespace] for namespace in namespaces if namespace in PACKAGES})
    if any(map(is_forbidden, missing)):
        return "Operators that reach files, other processes or Python are never run. Export the model without them."
    if any("mkldnn" in operator.lower() for operator in missing):
        return (
            "torch.jit.optimize_for_inference tied it to one machine's kernels and may have left its weights out. "
            "Use the file from before that step."
        )
    if packages:
        return f"Install {' and '.join(packages)}, and import it before jitkit.load: that registers its operators."
    if any(namespace != "aten" and not INTERNAL_NAMESPACES.fullmatch(namespace) for namespace in namespaces):
        return "Import the package that registers them, or call torch.ops.load_library, before jitkit.load."
    return "Neither jitkit nor the installed torch has them. Export the model again with ordinary operators."
