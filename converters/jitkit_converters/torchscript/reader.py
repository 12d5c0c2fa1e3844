"""From a path to a module: the steps in their order."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.errors import UnsupportedError, printable, weights_only
from jitkit_converters.protocol import Finding, Loaded, text_or_bytes
from jitkit_converters.torchscript.codegen.building import Builder, is_number
from jitkit_converters.torchscript.codegen.compilation import Translation, compile_classes, translate
from jitkit_converters.torchscript.codegen.support import limited_steps
from jitkit_converters.torchscript.codegen.translation import literal
from jitkit_converters.torchscript.file import packed
from jitkit_converters.torchscript.file.contents import RECORD, Contents, read_contents
from jitkit_converters.torchscript.file.faults import Fault, explained
from jitkit_converters.torchscript.file.mobile import match_bytecode
from jitkit_converters.torchscript.file.signature import signature_of, traced_batch_size, traced_inputs
from jitkit_converters.torchscript.file.stored import StoredObject, StoredTensor, named_tensors, walk
from jitkit_converters.torchscript.file.syntax import constant_of, literal_of
from jitkit_converters.torchscript.ops.dtypes import CODES, HALVES
from jitkit_converters.torchscript.ops.fake_quantization import Packed
from jitkit_converters.torchscript.ops.resolution import advice_for
from jitkit_converters.torchscript.passes.constants import ConstantPlan, plan_constants
from jitkit_converters.torchscript.passes.effects import may_keep_state, needs_grad
from jitkit_converters.torchscript.passes.repairs import Repairs, is_frozen, plan_repairs
from jitkit_converters.torchscript.passes.shapes import OutputSizes, find_batch_literals, find_output_sizes
from jitkit_converters.torchscript.passes.xnnpack import without_xnnpack
from jitkit_converters.torchscript.writeback.source_file import ArchiveSourceFile, unheld_storages

TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
INT8_TOLERANCE = 5e-2


@dataclass(frozen=True)
class Plan:
    """All that is decided before anything is built or run."""

    contents: Contents
    constants: ConstantPlan
    repairs: Repairs
    output_sizes: OutputSizes
    translation: Translation
    dtype: torch.dtype
    """That of most of the weights, as stored."""
    half: torch.dtype | None
    fixed_batch: int | None
    missing: list[str]


def read(path: Path) -> Loaded:
    """The archive as a trainable module in eval mode."""
    with explained(path):
        stored, storages = read_contents(path)
        plan = make_plan(stored, storages)
        _check_runnable(plan, path)
        # The mode that sets a default device slows every torch call, so it is entered only to undo the caller's.
        on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with limited_steps(), torch.inference_mode(False), on_cpu:
            return _load(plan, stored, storages)


def make_plan(stored: Contents, storages: dict[str, Tensor]) -> Plan:
    contents = without_xnnpack(stored, storages)
    program, root = contents.program, contents.class_of(contents.root)
    if root.kind != "module":
        raise Fault("its outermost object is no module")
    dtypes = _float_dtypes(contents)
    dtype, halves = next(iter(dtypes), torch.float32), [each for each in dtypes if each in HALVES]
    repairs = plan_repairs(contents, {CODES[each] for each in (dtype, *halves)}, dtype in HALVES)
    constants = plan_constants(contents, storages)
    batch = find_batch_literals(program, traced_batch_size(traced_inputs(contents)))
    outputs = find_output_sizes(program, root)
    replacements = {
        **repairs.replacements,
        **{node: "{owner}._jitkit_output_size" + f"({literal_of(node)})" for node in outputs.literals},
        **dict.fromkeys(batch.nodes, f"current_batch_size({batch.size})"),
    }
    texts = {i: _constant_text(i, each, constants, storages) for i, each in enumerate(contents.constants)}
    translation = translate(program, root, contents.version, replacements, texts, bool(halves))
    missing = sorted({*translation.operators.missing, *_unknown_classes(contents)})
    fixed_batch = batch.size if batch.may_depend and "forward" in root.methods else None
    return Plan(
        contents, constants, repairs, outputs, translation, dtype, next(iter(halves), None), fixed_batch, missing
    )


def _float_dtypes(contents: Contents) -> list[torch.dtype]:
    """The most used first."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in contents.tensors:
        if tensor.quantizer:
            return [torch.float32]
        if tensor.storage.dtype in (torch.float32, torch.float64, *HALVES) and tensor.shape:
            sizes[tensor.storage.dtype] += tensor.storage.numel
    return [dtype for dtype, _ in sizes.most_common()]


def _constant_text(index: int, stored: Any, plan: ConstantPlan, storages: dict[str, Tensor]) -> str:
    if index in plan.names:
        return ".".join(("{owner}", *plan.names[index]))
    if is_number(stored):
        return f"Number({literal(stored.view(storages[stored.storage.entry]).item())})"
    return f"{{owner}}._jitkit_constants[{index}]"


def _unknown_classes(contents: Contents) -> Iterator[str]:
    bytecode = {value for value in walk(contents.bytecode) if type(value) is StoredObject}
    for value in contents.objects:
        if (name := packed.custom_class(value)) and name not in packed.SUPPORTED and value not in bytecode:
            yield name.replace(".", "::")


def _check_runnable(plan: Plan, path: Path) -> None:
    if plan.missing:
        names = [printable(name) for name in plan.missing]
        raise UnsupportedError(
            f"{path} uses operators or classes that jitkit cannot run: {', '.join(names)}.\n{advice_for(names)}", names
        )
    if not any(source.methods for source in plan.contents.program.distinct_classes):
        raise weights_only(path, "it is a tensor archive of libtorch, without any code")


def _load(plan: Plan, stored: Contents, storages: dict[str, Tensor]) -> Loaded:
    contents = plan.contents
    root = contents.class_of(contents.root)
    matches = match_bytecode(stored, storages)
    module = _build(plan, storages)
    for name in root.lists.get("__forward_pre_hooks__", ()):
        module.register_forward_pre_hook(getattr(type(module), module._jitkit_methods[name]))
    for name in root.lists.get("__forward_hooks__", ()):
        module.register_forward_hook(getattr(type(module), module._jitkit_methods[name]))
    layers = [layer for layer in module.modules() if isinstance(layer, Packed)]
    record = contents.entries.get(RECORD)
    fields = {
        "signature": signature_of(contents, root.methods.get("forward"), plan.fixed_batch),
        "findings": (*plan.repairs.findings(), *_findings(plan, contents is not stored, bool(layers))),
        "metadata": None if record is None else record.decode("utf-8", "surrogateescape"),
        "fixed_batch": plan.fixed_batch,
        "extra_files": {
            name.removeprefix("extra/"): text_or_bytes(data)
            for name, data in contents.entries.items()
            if name.startswith("extra/") and name != RECORD
        },
        "enforces_shapes": False,
        "may_keep_state": "forward" in root.methods and may_keep_state(contents.program),
        "needs_grad": needs_grad(contents.program) if "forward" in root.methods else None,
        "tolerance": INT8_TOLERANCE if layers else TOLERANCES.get(plan.half or plan.dtype, Loaded.tolerance),
    }
    source_file = ArchiveSourceFile(
        contents,
        plan.constants,
        plan.translation.text,
        dict(plan.repairs.edits),
        plan.output_sizes,
        fields,
        matches,
        None if contents is stored else stored,
        kept=unheld_storages(contents, stored, plan.constants, matches, storages),
        traced_in_eval={source.qualname for source in plan.repairs.traced_in_eval},
    )
    return Loaded(module, source_file=source_file, **fields)  # type: ignore[arg-type]


def _build(plan: Plan, storages: dict[str, Tensor]) -> Any:
    contents = plan.contents
    builder = Builder(contents, storages, plan.constants, torch.float32 if plan.dtype in HALVES else plan.dtype)
    defaults = {
        index: builder.value(contents.constants[index])
        for _, function in contents.program.all_functions()
        for default in function.node.args.defaults
        if (index := constant_of(default)) is not None
    }
    builder.classes = compile_classes(plan.translation, defaults)
    return builder.value(contents.root)


def _findings(plan: Plan, xnnpack: bool, quantized: bool) -> Iterator[Finding]:
    contents = plan.contents
    if plan.constants.names:
        yield Finding("frozen", _frozen_message(plan))
    if quantized:
        message = (
            "The packed weights are float parameters here, which train through the rounding and are packed again on "
            "saving. Stored ranges of activations stay as they are, so keep the learning rate low."
        )
        yield Finding("quantized", message)
    if xnnpack:
        saved = "packed again, as its bytecode needs" if contents.bytecode else "with plain operators"
        message = f"The weights were packed for XNNPACK, which torch no longer has. The file is saved {saved}."
        yield Finding("xnnpack", message)
    if plan.half:
        message = f"The file is in {plan.half}. Its weights train in float32, and are rounded again on saving."
        yield Finding("half_precision", message)
    yield from (*plan.constants.findings, *plan.translation.findings)
    if type(contents.root.state) is dict and contents.root.state.get("training") is True and not plan.repairs.edits:
        yield Finding("stored_in_training", "The file was saved in training mode. It loads and is saved in eval mode.")


def _frozen_message(plan: Plan) -> str:
    message = f"{len(plan.constants.names)} constants that the code uses as weights are parameters here."
    if any(map(is_frozen, plan.contents.program.distinct_classes)):
        message += " The file is frozen: its BatchNorm was folded into other layers, and its dropout is gone."
    if plan.constants.shared:
        message += f" {plan.constants.shared} of them serve several layers, which therefore train as one."
    return message


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors among the attributes of an archive, by their dotted names. No code is translated or run."""
    with explained(path):
        contents, storages = read_contents(path)
        return {name: _plain(stored, storages) for name, stored in named_tensors(contents.root)}


def _plain(stored: Any, storages: dict[str, Tensor]) -> Any:
    if type(stored) is not StoredTensor:
        return stored
    tensor = stored.view(storages[stored.storage.entry])
    if stored.quantizer is None:
        return tensor
    return packed.dequantized(tensor, tuple(_plain(part, storages) for part in stored.quantizer)).clone()
