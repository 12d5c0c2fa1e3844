"""The mode, device and dtype that stored code fixes, and what the translation puts in their place."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from jitkit_converters.errors import printable
from jitkit_converters.protocol import Finding
from jitkit_converters.torchscript.file.contents import Contents
from jitkit_converters.torchscript.file.stored import StoredObject
from jitkit_converters.torchscript.file.syntax import (
    Class,
    Function,
    Use,
    argument,
    attribute_of,
    literal_of,
    operator_of,
)

_DROPOUTS = [f"aten::{kind}dropout{end}" for kind in ("", "feature_", "alpha_", "feature_alpha_") for end in ("", "_")]
_RECURRENT = [f"aten::{kind}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
_NORMS = ("aten::batch_norm", "aten::native_batch_norm", "aten::instance_norm")
_DTYPE_POSITIONS = {"aten::to": (1, 2), "aten::softmax": (2,), "aten::log_softmax": (2,)}
_CONTROL_FLOW = (ast.If, ast.For, ast.While, ast.With)
_LONGEST_CHAIN = 4
FLOAT32 = 6
USUAL_MOMENTUM = 0.1


@dataclass
class Repairs:
    replacements: dict[ast.expr, str] = field(default_factory=dict)
    """Python for some expressions of the stored code. `{owner}` in it stands for the module that runs them."""
    edits: dict[str, list[tuple[ast.expr, str]]] = field(default_factory=lambda: defaultdict(list))
    """By entry, the changes to the stored code without which a saved file would stay in training mode."""
    follows_mode: bool = False
    traced_in_eval: set[Class] = field(default_factory=set)
    """The classes whose code had eval mode fixed, whatever mode the file stores."""
    left_on: bool = False
    """Whether a dropout is on in a trace of eval mode."""
    devices: set[str] = field(default_factory=set)

    def findings(self) -> list[Finding]:
        found = []
        if self.edits:
            message = (
                "The file was traced in training mode, so it stayed random and moved its BatchNorm statistics even "
                "in evaluation. It now follows train() and eval(), and is saved in eval mode."
            )
            found.append(Finding("traced_in_training", message))
        elif self.follows_mode:
            message = "The trace fixed eval mode in its dropout and BatchNorm. They now follow train() and eval()."
            found.append(Finding("mode_repaired", message))
        if self.left_on:
            message = (
                "A dropout is on although the file was traced in eval mode. That is its author's choice, as for "
                "sampling, so it stays on and the outputs are random."
            )
            found.append(Finding("dropout_left_on", message))
        if self.devices:
            message = (
                f"The code names the device {printable(', '.join(sorted(self.devices)))}. It now runs on the device "
                "that the model is on; the saved file keeps the name."
            )
            found.append(Finding("device_repaired", message))
        return found


def is_traced(source: Class) -> bool:
    """Whether the class shows no sign of a compiler. In scripted code a literal mode is the author's choice."""
    return not source.values and not any(
        method.node.args.defaults
        or any(
            isinstance(node, _CONTROL_FLOW) or (type(node) is ast.Attribute and node.attr == "training")
            for node in method.nodes
        )
        for method in source.methods.values()
    )


def is_frozen(source: Class) -> bool:
    return source.kind == "module" and "training" not in source.attributes and "__buffers__" in source.lists


def plan_repairs(contents: Contents, following: Collection[int], widened: bool) -> Repairs:
    """`following` are the dtypes that become the module's own; `widened` says that it is stored in half precision."""
    repairs, program = Repairs(), contents.program
    for _, function in program.all_functions():
        _repair_devices(repairs, function)
        for use in function.uses:
            _repair_dtypes(repairs, use, following, widened)
    # Most BatchNorm of a frozen file is folded away, so the rest keeps its statistics too.
    traced = [
        each for each in program.distinct_classes if each.kind == "module" and not is_frozen(each) and is_traced(each)
    ]
    in_training = _is_trace_of_training(contents, traced)
    for source in traced:
        for method in source.methods.values():
            modes = _Modes(repairs, source, method, in_training)
            for use in method.uses:
                modes.repair(use)
    return repairs


def _is_trace_of_training(contents: Contents, traced: list[Class]) -> bool:
    """The stored mode does not settle it, as `eval()` may have been called between tracing and saving."""
    norms, layers, calls = set[object](), set[object](), set[object]()
    for source in traced:
        for method, (operator, call) in ((each, use) for each in source.methods.values() for use in each.uses):
            if operator in _DROPOUTS:
                (layers if _is_dropout_layer(source.qualname) else calls).add(literal_of(argument(call, 2)))
            elif operator in _NORMS and len(call.args) > 6 and attribute_of(method.resolve(call.args[3])):
                norms.add(literal_of(call.args[5]))
    if True in norms:
        return True
    if _was_training(contents.root):
        return True in layers or False not in layers
    switched_on = any(_is_dropout_layer(str(each.kind)) and _was_training(each) for each in contents.objects)
    return True in layers and not switched_on and False not in (*norms, *layers, *calls)


def _is_dropout_layer(qualname: str) -> bool:
    return qualname.startswith("__torch__.torch.nn.modules.dropout.")


def _was_training(stored: StoredObject) -> bool:
    """Also where the file is too old to say."""
    return type(stored.state) is not dict or stored.state.get("training") is not False


def _repair_devices(repairs: Repairs, function: Function) -> None:
    compared = {id(each) for use in function.uses if use.operator in ("aten::eq", "aten::ne") for each in use.call.args}
    compared |= {id(node) for node in _devices_of_lengths(function)}
    for operator, call in function.uses:
        if operator == "aten::device" and call.args and id(call) not in compared:
            name = literal_of(call.args[0])
            if isinstance(name, str) and name != "meta":
                repairs.replacements[call] = "{owner}._jitkit_device"
                repairs.devices.update({name} - {"cpu"})
        elif operator == "aten::cuda":
            repairs.devices.add("cuda")


def _devices_of_lengths(function: Function) -> Iterator[ast.expr]:
    """The literals that put the lengths of packed sequences, or indices into them, on the CPU, where they must be."""
    for operator, call in function.uses:
        node = call.args[1] if len(call.args) > 1 else None
        if node and operator == "aten::index":
            lists = [each for each in ast.walk(function.resolve(node)) if isinstance(each, ast.List) and each.elts]
            is_lengths = operator_of(function.resolve(call.args[0])) == "aten::_pad_packed_sequence"
            node = lists[0].elts[0] if is_lengths and lists else None
        elif operator != "aten::_pack_padded_sequence":
            continue
        for _ in range(_LONGEST_CHAIN):
            node = node and function.resolve(node)
            if isinstance(node, ast.Call) and node.args and operator_of(node) in ("aten::to", "aten::sort"):
                given = [function.resolve(each) for each in (*node.args, *(option.value for option in node.keywords))]
                yield from (each for each in given if ast.unparse(each) == "torch.device('cpu')")
                node = node.args[0]


def _repair_dtypes(repairs: Repairs, use: Use, following: Collection[int], widened: bool) -> None:
    nodes = [given.value for given in use.call.keywords if given.arg == "dtype"]
    nodes += [use.call.args[i] for i in _DTYPE_POSITIONS.get(use.operator, ()) if i < len(use.call.args)]
    for node in nodes:
        code = literal_of(node)
        if type(code) is int and code in following:
            repairs.replacements[node] = "{owner}._jitkit_dtype"
        elif widened and code == FLOAT32:
            repairs.replacements[node] = "at_least_float32({owner}._jitkit_dtype)"


@dataclass
class _Modes:
    repairs: Repairs
    source: Class
    method: Function
    in_training: bool

    def repair(self, use: Use) -> None:
        call = use.call
        if use.operator in _DROPOUTS:
            mode, matters = argument(call, 2), literal_of(argument(call, 1)) != 0
            if matters and literal_of(mode) is True and not self.in_training:
                self.repairs.left_on = True
            else:
                self._follow(mode, matters)
        elif use.operator in ("aten::rrelu", "aten::rrelu_"):
            self._follow(argument(call, 3))
        elif use.operator in _RECURRENT and len(call.args) == 9:
            # The overload for packed sequences has one more argument at the front, and one less at the end.
            position = 6 if type(literal_of(call.args[3])) is bool else 7
            self._follow(call.args[position], matters=literal_of(call.args[position - 1]) != 0)
        elif use.operator in _NORMS and len(call.args) > 6:
            self._repair_norm(use)
        elif use.operator == "aten::add_" and call.args and self._is_counter(call.args[0]):
            self.repairs.replacements[call] = "None"
            self._edit(call, ast.unparse(call.args[0]))
        elif use.operator == "aten::scaled_dot_product_attention":
            self._repair_attention(argument(call, 4, "dropout_p"))
        elif use.operator == "aten::bernoulli_" and re.search("StochasticDepth|DropPath", self.source.name):
            self._repair_stochastic_depth(call)

    def _follow(self, node: ast.expr | None, matters: bool = True, mode: str = "self.training") -> None:
        if node is not None and type(literal_of(node)) is bool:
            self.repairs.replacements[node] = mode
            self.repairs.follows_mode |= matters
            if matters and literal_of(node):
                self._edit(node, "False")
            elif matters:
                self.repairs.traced_in_eval.add(self.source)

    def _edit(self, node: ast.expr, text: str) -> None:
        self.repairs.edits[self.method.file].append((node, text))

    def _repair_norm(self, use: Use) -> None:
        statistics, mode, momentum = (use.call.args[i] for i in (3, 5, 6))
        if attribute_of(self.method.resolve(statistics)) is None or "Frozen" in self.source.name:
            return
        counts = use.operator != "aten::instance_norm" and "num_batches_tracked" in self.source.attributes
        self._follow(mode, mode="count_batch(self)" if counts else "self.training")
        # In eval mode some BatchNorm passes no momentum, and with none the statistics would never move.
        if literal_of(momentum) == 0 and literal_of(mode) is False:
            self.repairs.replacements[momentum] = repr(USUAL_MOMENTUM)

    def _is_counter(self, node: ast.expr) -> bool:
        access = attribute_of(self.method.resolve(node))
        return access is not None and access[1] == "num_batches_tracked"

    def _repair_attention(self, node: ast.expr | None) -> None:
        rate = literal_of(node)
        if node is not None and isinstance(rate, float) and 0 < rate <= 1:
            self.repairs.replacements[node] = f"({rate!r} if self.training else 0.0)"
            self._edit(node, "0.")

    def _repair_stochastic_depth(self, call: ast.Call) -> None:
        # The mask is divided by its probability next, so filling it with that probability gives ones.
        if len(call.args) == 2 and not call.keywords:
            self.repairs.replacements[call.func] = "(torch.Tensor.bernoulli_ if self.training else torch.fill_)"
            self._edit(call.func, "torch.fill_")
