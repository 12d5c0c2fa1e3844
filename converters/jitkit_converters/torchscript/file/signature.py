"""The inputs and outputs of `forward`, from its annotations and from the shapes that a trace recorded."""

import ast
from contextlib import suppress
from typing import Any, Literal

from jitkit_converters.protocol import Axis, Signature, ValueSpec
from jitkit_converters.torchscript.file.contents import Contents
from jitkit_converters.torchscript.file.faults import MALFORMED, Fault
from jitkit_converters.torchscript.file.stored import StoredTensor, untagged
from jitkit_converters.torchscript.file.syntax import Function, Program, dotted, literal_of
from jitkit_converters.torchscript.file.unpickling import unpickle

Kind = Literal["tensor", "int", "float", "bool", "other"]
KINDS: dict[str, Kind] = {
    "Tensor": "tensor",
    "Optional[Tensor]": "tensor",
    "int": "int",
    "float": "float",
    "bool": "bool",
}


def traced_inputs(contents: Contents) -> list[Any]:
    """The records of the inputs that `forward` was traced with. torch stores their shapes, but not their values."""
    # The model runs without them, so a record that cannot be read is no reason to refuse it.
    with suppress(Fault, *MALFORMED):
        return list(untagged(untagged(unpickle(contents.entries["traced_inputs.pkl"], "traced_inputs"))["forward"]))
    return []


def traced_batch_size(inputs: list[Any]) -> int | None:
    return next((each.shape[0] for each in inputs if type(each) is StoredTensor and each.shape), None)


def signature_of(contents: Contents, forward: Function | None, fixed_batch: int | None) -> Signature:
    if forward is None:
        return Signature((), ())
    examples = traced_inputs(contents)
    batch = traced_batch_size(examples) if fixed_batch is None else None
    arguments = forward.node.args.args[1:]
    required = len(arguments) - len(forward.node.args.defaults)
    inputs = []
    for i, argument in enumerate(arguments):
        example = examples[i] if i < len(examples) and type(examples[i]) is StoredTensor else None
        shape: tuple[Axis, ...] | None = example.shape if example else None
        if shape and shape[0] == batch:
            shape = ("batch", *shape[1:])
        dtype = example.storage.dtype if example else None
        inputs.append(ValueSpec(argument.arg, dtype, shape, _kind(argument.annotation), i < required))
    return Signature(tuple(inputs), _outputs(contents.program, forward))


def _kind(annotation: ast.expr | None) -> Kind:
    return KINDS.get(ast.unparse(annotation), "other") if annotation else "tensor"


def _outputs(program: Program, forward: Function) -> tuple[ValueSpec, ...]:
    returns, last = forward.node.returns, forward.node.body[-1]
    result = forward.resolve(last.value) if isinstance(last, ast.Return) and last.value else None
    named = program.classes.get(dotted(returns) or "")
    if named and named.kind == "tuple":
        return tuple(ValueSpec(name, kind=_kind(kind)) for name, kind in named.attributes.items())
    match returns:
        case ast.Subscript(ast.Name("Tuple"), inner):
            kinds = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            return tuple(ValueSpec(f"output_{i}", kind=_kind(kind)) for i, kind in enumerate(kinds))
        case ast.Subscript(ast.Name("Dict"), ast.Tuple([_, kind])) if isinstance(result, ast.Dict):
            keys = [literal_of(key) for key in result.keys]
            if keys and all(isinstance(key, str) for key in keys):
                return tuple(ValueSpec(str(key), kind=_kind(kind)) for key in keys)
    return (ValueSpec("output", kind=_kind(returns)),)
