"""What stored code may do besides computing its outputs: write to the module, or take gradients itself."""

import ast
from typing import Literal

from jitkit_converters.torchscript.file.syntax import Class, Function, Program, attribute_of, dotted, operator_of

_CONSTRUCTORS = ("__init__", "__setstate__", "__getstate__", "__enter__", "__exit__")
_WRITING_METHODS = "append extend insert pop popitem remove reverse clear update setdefault _set_item Delete"
_CONTAINER_WRITES = {f"aten::{name}" for name in _WRITING_METHODS.split()}
_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}
_VIEWS = {"slice", "select", "view", "narrow", "reshape", "squeeze", "unsqueeze", "t", "transpose", "permute", "detach"}
_VIEWS |= {"data", "flatten", "to", "contiguous", "view_as", "unbind", "chunk", "split", "diagonal"}


def may_keep_state(program: Program) -> bool:
    """Errs towards yes: a call then shows what really changes."""
    modules = [source for source in program.distinct_classes if source.kind == "module"]
    holds_tensors = any(map(_holds_tensors, modules))
    return any(
        _writes(function, holds_tensors)
        for _, function in program.all_functions()
        if function.node.name not in _CONSTRUCTORS
    )


def needs_grad(program: Program) -> Literal["mode", "inputs"] | None:
    functions = [function for _, function in program.all_functions()]
    called = {dotted(node.func) for function in functions for node in function.nodes if type(node) is ast.Call}
    if called.isdisjoint({"torch.autograd.grad", "torch.autograd.backward", "torch.grad", "torch.backward"}):
        return None
    return "mode" if "torch.requires_grad_" in called else "inputs"


def _holds_tensors(source: Class) -> bool:
    names = source.attributes.keys() - {*source.parameters, *_STATISTICS, "_flat_weights"}
    return any("Tensor" in ast.unparse(source.attributes[name]) for name in names)


def _writes(function: Function, holds_tensors: bool) -> bool:
    if any(type(node) is ast.Assign and type(node.targets[0]) is ast.Attribute for node in function.nodes):
        return True
    for operator, call in function.uses:
        targets = [given.value for given in call.keywords if given.arg == "out"]
        if operator in _CONTAINER_WRITES or (operator.endswith("_") and not operator.endswith("__")):
            targets += call.args[:1]
        for base in (_base(function, target) for target in targets):
            access = attribute_of(base)
            # An argument, or a variable that a branch sets, may be an attribute from elsewhere.
            if access[1] not in _STATISTICS if access else holds_tensors and type(base) is ast.Name:
                return True
    return False


def _base(function: Function, node: ast.expr) -> ast.expr:
    """What `node` is a view or an item of."""
    for _ in function.nodes:
        node = function.resolve(node)
        name = (operator_of(node) or "").partition("::")[2]
        if type(node) is ast.Subscript:
            node = node.value
        elif type(node) is ast.Call and node.args and (name in _VIEWS or dotted(node.func) == "unchecked_cast"):
            node = node.args[0 if name else -1]
        else:
            break
    return node
