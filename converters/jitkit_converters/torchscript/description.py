"""What is in an archive, told without running any of it, so also where jitkit cannot load it."""

import ast
import json
from collections import Counter
from pathlib import Path

from jitkit_converters.protocol import Description, TensorSummary
from jitkit_converters.torchscript.file.contents import Contents, read_contents
from jitkit_converters.torchscript.file.faults import explained
from jitkit_converters.torchscript.file.signature import signature_of
from jitkit_converters.torchscript.file.stored import StoredTensor, named_tensors
from jitkit_converters.torchscript.passes.repairs import is_frozen, is_traced
from jitkit_converters.torchscript.reader import Plan, make_plan


def describe(path: Path) -> Description:
    with explained(path):
        contents, storages = read_contents(path)
        plan = make_plan(contents, storages)
        root = contents.class_of(contents.root)
        operators = Counter(use.operator for _, function in contents.program.all_functions() for use in function.uses)
        mobile = "" if contents.bytecode is None else ", with mobile bytecode"
        return Description(
            producer=f"{_producer(contents)}, {_made_by(contents)}{mobile}",
            versions={"archive version": contents.version},
            signature=signature_of(contents, root.methods.get("forward"), plan.fixed_batch),
            operators=dict(operators.most_common()),
            methods=tuple(name + _declaration(method.node) for name, method in root.methods.items()),
            extra_files=tuple(name.removeprefix("extra/") for name in contents.entries if name.startswith("extra/")),
            tensors=_tensors(plan),
        )


def _producer(contents: Contents) -> str:
    """An archive names no release of torch, so this is what its layout shows."""
    if contents.is_legacy:
        return f"{json.loads(contents.entries['model.json']).get('producerName', 'pytorch')} 1.2 or earlier"
    return "pytorch 2.1 or later" if ".data/serialization_id" in contents.entries else "pytorch 1.3 or later"


def _made_by(contents: Contents) -> str:
    modules = [source for source in contents.program.distinct_classes if source.kind == "module"]
    if not any(source.methods for source in modules):
        return "tensors only"
    if is_frozen(contents.class_of(contents.root)):
        return "frozen"
    return "traced" if all(map(is_traced, modules)) and not contents.program.functions else "scripted"


def _declaration(node: ast.FunctionDef) -> str:
    arguments = ast.arguments([], node.args.args[1:], None, [], [], None, node.args.defaults)
    return f"({ast.unparse(arguments)}) -> {ast.unparse(node.returns) if node.returns else 'None'}"


def _tensors(plan: Plan) -> tuple[TensorSummary, ...]:
    contents = plan.contents
    weights = {".".join(name): contents.constants[index] for index, name in plan.constants.names.items()}
    weights = {name: stored for name, stored in weights.items() if type(stored) is StoredTensor}
    parameters = {*contents.parameters, *weights.values()}
    return tuple(
        TensorSummary(name, stored.shape, str(dtype).removeprefix("torch."), trains)
        for name, stored in (*named_tensors(contents.root), *weights.items())
        for dtype in [stored.storage.dtype]
        for trains in [
            stored in parameters
            and stored.place not in plan.constants.fixed
            and (dtype.is_floating_point or dtype.is_complex)
        ]
    )
