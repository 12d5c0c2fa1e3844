"""An exported program's graph as a Python function. Its text reaches that code only as identifiers and strings."""

import json
import math
import operator
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import takewhile
from typing import Any

import torch

from jitkit_converters.export.names import attribute, identifier, identifiers
from jitkit_converters.export.nodes import BOOKKEEPING
from jitkit_converters.pt2 import repairs, runtime
from jitkit_converters.pt2.archive import DTYPES
from jitkit_converters.pt2.repairs import Json
from jitkit_converters.torch_compat import OpOverload, schema_of

_NAMESPACES = ("aten", "prims", "torchvision", "quantized_decomposed")
_FORBIDDEN = re.compile(r"from_file|save|_print|set_.*|_?resize_.*|_cu(fft|dnn)_.*cache.*|.*_storage.*|_new_zeros_.*")
_ON_SIZES: dict[str, Any] = {
    **{f"_operator.{name}": getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod")},
    **{f"_operator.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")},
    **{f"_operator.{name}": getattr(operator, name) for name in ("neg", "pos", "pow", "lshift", "rshift")},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "ceil", "floor")},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("not", "int", "float", "ite", "max", "min")},
    "torch._sym_sqrt": torch.sym_sqrt,
    "torch.sym_sum": torch.sym_sum,
}
_FORMATS = ("contiguous_format", "channels_last", "channels_last_3d", "preserve_format")
_LISTS = {"as_tensors": "as_tensor", "as_sym_ints": "as_sym_int", "as_sym_bools": "as_sym_bool"}
_LISTS |= {"as_sym_floats": "as_sym_float", "as_optional_tensors": "as_optional_tensor", "as_ints": "as_int"}
_LISTS |= {"as_floats": "as_float", "as_bools": "as_bool", "as_strings": "as_string", "as_int_lists": "as_ints"}
_LISTS |= {"as_float_lists": "as_floats", "as_nested_tensors": "as_tensors"}


@dataclass(frozen=True)
class Translation:
    code: str
    scope: dict[str, Any]
    """The globals that `code` needs. It defines `run(self, ...)`."""
    inputs: dict[str, Any]
    """For each parameter, the file's description of it; several, in their nesting, for a tuple or a dict."""
    outputs: list[tuple[str, Json]]
    missing: tuple[str, ...]


def translate(program: Json, stored_batch: int | None, half: torch.dtype | None) -> Translation:
    """`half` is the precision of a file that is to compute in float32 instead."""
    return _Translator(stored_batch, half).translate(program["graph_module"])


def first_input(program: Json) -> Json | None:
    """The dtype and sizes of the first tensor that a caller gives."""
    module = program["graph_module"]
    given = [spec["user_input"]["arg"] for spec in module["signature"]["input_specs"] if "user_input" in spec]
    return next(
        (module["graph"]["tensor_values"][each["as_tensor"]["name"]] for each in given if "as_tensor" in each), None
    )


@dataclass(frozen=True)
class Leaf:
    argument: Json


class _Translator:
    def __init__(self, stored_batch: int | None, half: torch.dtype | None) -> None:
        self._batch, self._half = stored_batch, half
        self._scope = dict(runtime.SCOPE)
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._missing: dict[str, None] = {}
        self._counters: set[str] = set()
        self._states: set[str] = set()
        self._in_training = False
        self._depth = 1

    def translate(self, module: Json) -> Translation:
        graph, specs = module["graph"], module["signature"]
        call = module["module_call_graph"][0]["signature"]
        given = [spec for spec in specs["input_specs"] if "user_input" in spec or "constant_input" in spec]
        inputs = self._inputs(call, [Leaf(_argument_of(spec)) for spec in given])
        for position, leaf in enumerate(leaf for leaf in map(_argument_of, given) if "as_tensor" in leaf):
            # The first tensor defines the batch by its first axis; a recurrent state has it second.
            self._check_shape(leaf["as_tensor"]["name"], graph, (0, 1) if position else (0,))
        for spec in specs["input_specs"]:
            self._stored(spec)
        self._states = {
            name for node in repairs.all_nodes(graph) for name in repairs.value_names(repairs.arguments(node).get("hx"))
        }
        self._in_training = repairs.is_in_training(graph)
        self._nodes(graph)
        results = [Leaf(spec["user_output"]["arg"]) for spec in specs["output_specs"] if "user_output" in spec]
        for spec in specs["output_specs"]:
            self._write_back(spec)
        tree = _unflatten(json.loads(call["out_spec"])[1], iter(results))
        result = self._nested(tree)
        self._emit(f"return cast({result}, torch.float32, called_with)" if self._half else f"return {result}")
        code = "\n".join([f"def run({', '.join(['self', *inputs])}):", *_releasing(self._lines), ""])
        keys = list(tree) if isinstance(tree, dict) and len(tree) == len(results) else []
        names = keys or ["output" if len(results) == 1 else f"output_{index}" for index in range(len(results))]
        outputs = [(str(name), leaf.argument) for name, leaf in zip(names, results, strict=True)]
        return Translation(code, self._scope, inputs, outputs, tuple(self._missing))

    def _emit(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def _define(self, name: str) -> str:
        self._names[name] = f"_{identifier(name)}__{len(self._lines)}_{len(self._names)}"
        return self._names[name]

    def _inputs(self, call: Json, leaves: list[Leaf]) -> dict[str, Any]:
        positional, keywords = _unflatten(json.loads(call["in_spec"])[1], iter(leaves))
        stored = [name for name in call.get("forward_arg_names") or () if name not in keywords]
        names = [*stored, *(f"input{i}" for i in range(len(stored), len(positional)))][: len(positional)]
        # Globals and locals of the code start with an underscore or are in the scope, so no input hides one.
        safe = identifiers([*self._scope, "device", "called_with", *names, *keywords])[len(self._scope) + 2 :]
        inputs = dict(zip(safe, [*positional, *keywords.values()], strict=True))
        self._emit(f"device = device_of(self, [{', '.join(inputs)}])")
        if self._half:
            self._emit(f"called_with = float_type([{', '.join(inputs)}], {self._half})")
        for name, tree in inputs.items():
            self._unpack(f"cast({name}, {self._half}, torch.float32)" if self._half else name, tree, name)
        return inputs

    def _unpack(self, text: str, tree: Any, parameter: str) -> None:
        if not isinstance(tree, Leaf):
            for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
                self._unpack(f"{text}[{key!a}]", item, parameter)
        elif name := _name_of(tree.argument):
            self._emit(f"{self._define(name)} = {text}")
        else:
            self._emit(f"require({text}, {self._value(tree.argument)}, {parameter!a})")

    def _check_shape(self, name: str, graph: Json, batch_axes: tuple[int, ...]) -> None:
        """A graph may run at a size that it was not exported for, and be wrong there."""
        sizes = [size.get("as_int") for size in graph["tensor_values"][name]["sizes"]]
        fixed = [
            None if size is None or (axis in batch_axes and size == self._batch) else int(size)
            for axis, size in enumerate(sizes)
        ]
        self._emit(f"require_shape({self._names[name]}, {fixed})")

    def _stored(self, spec: Json) -> None:
        ((kind, fields),) = spec.items()
        if kind in ("parameter", "buffer", "tensor_constant"):
            key = fields[f"{kind}_name"]
            self._emit(f"{self._define(fields['arg']['name'])} = {_path(key)}")
            self._counters.update([fields["arg"]["name"]] if key.endswith("num_batches_tracked") else [])
        elif kind not in ("user_input", "constant_input"):
            self._missing[f"inputs of the kind {identifier(kind)}"] = None

    def _write_back(self, spec: Json) -> None:
        ((kind, fields),) = spec.items()
        if kind in ("buffer_mutation", "user_input_mutation"):
            key = fields.get("buffer_name")
            target = _path(key) if key else self._names[fields["user_input_name"]]
            value = self._names[fields["arg"]["name"]]
            counts = " and self.training" if key and key.endswith("num_batches_tracked") else ""
            self._emit(f"if {target} is not {value}{counts}: {target}.detach().copy_({value}.detach())")
        elif kind != "user_output":
            self._missing[f"outputs of the kind {identifier(kind)}"] = None

    def _nodes(self, graph: Json) -> None:
        for node in graph["nodes"]:
            if node["target"].startswith("torch.ops.higher_order."):
                self._higher_order(node)
            elif repairs.operator_name(node) not in BOOKKEEPING:
                self._assign(node["outputs"], self._call(node))

    def _assign(self, outputs: list[Json], expression: str) -> None:
        targets = [self._target(each) for each in outputs]
        self._emit(f"{', '.join(targets)} = {expression}" if targets else expression)

    def _target(self, argument: Json) -> str:
        ((kind, content),) = argument.items()
        if kind in _LISTS:
            return f"[{', '.join(self._target({_LISTS[kind]: each}) for each in content)}]"
        name = _name_of(argument)
        return self._define(name) if name else "_"

    def _call(self, node: Json) -> str:
        function = _ON_SIZES.get(node["target"]) or _operator(node["target"])
        if function is None:
            self._missing[ascii(node["target"].removeprefix("torch.ops."))[1:-1][:100]] = None
            return "None"
        if not isinstance(function, OpOverload):
            operands = ", ".join(self._value(each["arg"]) for each in node["inputs"])
            return f"{self._global(function, function.__name__)}({operands})"
        given = {name: self._value(argument) for name, argument in repairs.arguments(node).items()}
        self._repair(node, given)
        if (text := self._training_form(node, given)) is not None:
            return text
        names = [argument.name for argument in schema_of(function).arguments]
        if unknown := given.keys() - names:
            self._missing[f"{function} with the argument {identifier(min(unknown))}"] = None
        leading = takewhile(lambda each: each.name in given and not each.kwarg_only, schema_of(function).arguments)
        parts = [given.pop(each.name) for each in leading]
        parts += [f"{name}={given[name]}" for name in names if name in given]
        text = f"{self._global(function, str(function))}({', '.join(parts)})"
        counts = schema_of(function).is_mutable and next(repairs.value_names(node["inputs"]), None) in self._counters
        return f"{text} if self.training else {parts[0]}" if counts else text

    def _global(self, function: Any, name: str) -> str:
        name = "_" + re.sub(r"\W", "_", name.removesuffix(".default"))
        while self._scope.setdefault(name, function) is not function:
            name += "_"
        return name

    def _repair(self, node: Json, given: dict[str, str]) -> None:
        name, stored = repairs.operator_name(node), repairs.arguments(node)
        if self._in_training or not repairs.is_on(node):
            if flag := repairs.mode_flag(node):
                given[flag] = "self.training"
            elif "train" in given:
                given["train"] = "torch.is_grad_enabled()"  # cuDNN keeps what a backward pass needs only if told so.
            if "dropout_p" in given:
                given["dropout_p"] += " if self.training else 0.0"
        is_state = name == "zeros" and not self._states.isdisjoint(repairs.value_names(node["outputs"]))
        key, axis = ("size", 1) if is_state else (repairs.SHAPED.get(name, ""), 0)
        sizes = [str(int(size)) for size in stored.get(key, {}).get("as_ints", ())]
        if self._batch is not None and sizes[axis : axis + 1] == [str(self._batch)]:
            sizes[axis] = f"batch_size({self._batch})"
            given[key] = f"[{', '.join(sizes)}]"

    def _training_form(self, node: Json, given: dict[str, str]) -> str | None:
        """A decomposed BatchNorm, as the operator that works in both modes."""
        name = repairs.operator_name(node)
        if name not in ("_native_batch_norm_legit_no_training", "_native_batch_norm_legit_functional"):
            return None
        statistics = f"{given['running_mean']}, {given['running_var']}"
        tensors = f"{given['input']}, {given['weight']}, {given['bias']}, {statistics}"
        result = f"torch.batch_norm({tensors}, self.training, {given['momentum']}, {given['eps']}, True), None, None"
        return f"{result}, {statistics}" if name.endswith("functional") else result

    def _higher_order(self, node: Json) -> None:
        name, given = node["target"].rpartition(".")[2], [each["arg"] for each in node["inputs"]]
        if name == "cond":
            test, operands = self._value(given[0]), self._value(given[3])
            self._block(f"if {test}:", given[1], operands)
            self._block("else:", given[2], operands)
        elif name == "wrap_with_set_grad_enabled":
            header = f"with torch.set_grad_enabled({self._value(given[0])} and torch.is_grad_enabled()):"
            self._block(header, given[1], f"[{', '.join(map(self._value, given[2:]))}]")
        elif name == "wrap_with_autocast":
            header = f"with torch.autocast({', '.join(map(self._value, given[:4]))}):"
            self._block(header, given[4], f"[{', '.join(map(self._value, given[5:]))}]")
        else:
            self._missing[f"higher_order.{identifier(name)}"] = None
        outputs = node["outputs"]
        is_list = len(outputs) == 1 and next(iter(outputs[0])) in _LISTS
        targets = self._target(outputs[0]) if is_list else f"[{', '.join(map(self._target, outputs))}]"
        self._emit(f"{targets} = _results")

    def _block(self, header: str, body: Json, operands: str) -> None:
        graph, outer = body["as_graph"]["graph"], dict(self._names)
        self._emit(header)
        self._depth += 1
        self._emit(f"[{', '.join(map(self._target, graph['inputs']))}] = {operands}")
        self._nodes(graph)
        self._emit(f"_results = [{', '.join(map(self._value, graph['outputs']))}]")
        self._depth -= 1
        self._names = outer

    def _nested(self, tree: Any) -> str:
        if isinstance(tree, Leaf):
            return self._value(tree.argument)
        if isinstance(tree, dict):
            return f"{{{', '.join(f'{key!a}: {self._nested(item)}' for key, item in tree.items())}}}"
        items = "".join(f"{self._nested(item)}, " for item in tree)
        return f"[{items}]" if isinstance(tree, list) else f"({items})"

    def _value(self, argument: Json) -> str:
        ((kind, content),) = argument.items()
        if name := _name_of(argument):
            return self._names[name]
        if kind in _LISTS:
            return f"[{', '.join(self._value({_LISTS[kind]: each}) for each in content)}]"
        if kind in ("as_sym_int", "as_sym_bool", "as_sym_float", "as_optional_tensor"):
            return self._value(content)
        if kind == "as_scalar_type":
            return str(torch.float32 if DTYPES[content] == self._half else DTYPES[content])
        if kind not in _LITERALS:
            self._missing[f"arguments of the kind {identifier(kind)}"] = None
            return "None"
        return str(_LITERALS[kind](content))


def _float(content: Any) -> str:
    number = float(content)
    return repr(number) if math.isfinite(number) else f"float('{number}')"


_LITERALS: dict[str, Any] = {
    "as_none": lambda _: None,
    "as_int": int,
    "as_bool": bool,
    "as_float": _float,
    "as_string": lambda text: ascii(str(text)),
    "as_complex": lambda parts: f"complex({_float(parts['real'])}, {_float(parts['imag'])})",
    "as_device": lambda _: "device",
    "as_layout": lambda number: {7: torch.strided}[number],
    "as_memory_format": lambda number: f"torch.{_FORMATS[number - 1]}",
}


def _releasing(lines: list[str]) -> Iterator[str]:
    """The lines, with each value deleted after its last use: otherwise a call would hold all of them at once."""
    local = re.compile(r"\b_\w+__\d+_\d+\b")
    outermost = [index for index, line in enumerate(lines) if re.match(r"    (?!if |else:|with )\S", line)]
    defined = {
        name for index in outermost for name in local.findall(lines[index].partition(" = ")[0]) if " = " in lines[index]
    }
    last_use = {name: index for index, line in enumerate(lines) for name in local.findall(line) if name in defined}
    ending: dict[int, list[str]] = {}
    for name, index in last_use.items():
        ending.setdefault(outermost[bisect_left(outermost, index)], []).append(name)
    for index, line in enumerate(lines):
        yield f"{line}; del {', '.join(ending[index])}" if index in ending and index < len(lines) - 1 else line


def _operator(target: str) -> OpOverload | None:
    match = re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", target, re.ASCII)
    if match is None or match[1] not in _NAMESPACES or _FORBIDDEN.fullmatch(match[2]):
        return None
    found = getattr(getattr(getattr(torch.ops, match[1]), match[2], None), match[3], None)
    return found if isinstance(found, OpOverload) else None


def _name_of(argument: Json) -> str | None:
    ((kind, content),) = argument.items()
    if kind == "as_tensor":
        return str(content["name"])
    return content.get("as_name") if kind in ("as_sym_int", "as_sym_bool", "as_sym_float") else None


def _argument_of(spec: Json) -> Json:
    argument: Json = spec["user_input"]["arg"] if "user_input" in spec else spec["constant_input"]["value"]
    return argument


def _path(key: str) -> str:
    return reduce(attribute, key.split("."), "self")


def _unflatten(spec: Json, leaves: Iterator[Leaf]) -> Any:
    """The nesting that torch's pytree describes. A class of the exporting program becomes a dict or a tuple."""
    if spec["type"] is None:
        return next(leaves)
    children = [_unflatten(child, leaves) for child in spec["children_spec"]]
    if spec["type"] in ("builtins.tuple", "collections.namedtuple", "builtins.list"):
        return children if spec["type"] == "builtins.list" else tuple(children)
    keys = json.loads(spec["context"]) if isinstance(spec["context"], str) else None
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys
    if isinstance(keys, list) and len(keys) == len(children) and all(type(key) in (str, int) for key in keys):
        return dict(zip(keys, children, strict=True))
    return tuple(children)
