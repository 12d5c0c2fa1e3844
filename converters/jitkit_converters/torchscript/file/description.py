"""What is in an archive, told without running any of it, so also where jitkit cannot load it."""

import ast
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from jitkit_converters.protocol import Signature
from jitkit_converters.torchscript.file.contents import Contents, read_contents
from jitkit_converters.torchscript.file.faults import explained
from jitkit_converters.torchscript.file.signature import signature_of
from jitkit_converters.torchscript.file.stored import StoredTensor
from jitkit_converters.torchscript.passes.repairs import is_frozen, is_traced
from jitkit_converters.torchscript.reader import Plan, make_plan, named_tensors


@dataclass(frozen=True)
class TensorDescription:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool


@dataclass(frozen=True)
class Description:
    """Its names are the file's own, so they may hold control characters."""

    producer: str
    """An archive names no release of torch, so this is what its layout shows."""
    version: int
    made_by: str
    """"traced", "scripted", "frozen" or "tensors only"."""
    mobile: bool
    signature: Signature
    operators: dict[str, int]
    """How often the code names each."""
    methods: dict[str, str]
    """Those of the outermost module, each with its arguments and result."""
    extra_files: dict[str, int]
    """With their sizes in bytes."""
    tensors: tuple[TensorDescription, ...]
    missing: tuple[str, ...]


def describe(path: Path) -> Description:
    with explained(path):
        contents, storages = read_contents(path)
        plan = make_plan(contents, storages)
        root = contents.class_of(contents.root)
        operators = Counter(use.operator for _, function in contents.program.all_functions() for use in function.uses)
        extras = {name: len(data) for name, data in contents.entries.items() if name.startswith("extra/")}
        return Description(
            producer=_producer(contents),
            version=contents.version,
            made_by=_made_by(contents),
            mobile=contents.bytecode is not None,
            signature=signature_of(contents, root.methods.get("forward"), plan.fixed_batch),
            operators=dict(operators.most_common()),
            methods={name: _declaration(method.node) for name, method in root.methods.items()},
            extra_files={name.removeprefix("extra/"): size for name, size in extras.items()},
            tensors=_tensors(plan),
            missing=tuple(plan.missing),
        )


def _producer(contents: Contents) -> str:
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


def _tensors(plan: Plan) -> tuple[TensorDescription, ...]:
    contents = plan.contents
    weights = {".".join(name): contents.constants[index] for index, name in plan.constants.names.items()}
    weights = {name: stored for name, stored in weights.items() if type(stored) is StoredTensor}
    parameters = {*contents.parameters, *weights.values()}
    return tuple(
        TensorDescription(name, stored.shape, dtype, stored in parameters and dtype.is_floating_point)
        for name, stored in (*named_tensors(contents.root), *weights.items())
        for dtype in [stored.storage.dtype]
    )
