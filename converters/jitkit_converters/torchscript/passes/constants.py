"""Which constants of a frozen file are weights, what to call them, and which weights of any file stay fixed."""

import ast
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.learned.patterns import formula_of
from jitkit_converters.learned.places import Kind, fixed_finding, fixed_tensors, left_out_finding
from jitkit_converters.protocol import Finding
from jitkit_converters.torchscript.file import limits
from jitkit_converters.torchscript.file.contents import Contents
from jitkit_converters.torchscript.file.faults import OverLimit
from jitkit_converters.torchscript.file.stored import StoredObject, StoredTensor, named_tensors
from jitkit_converters.torchscript.file.syntax import Class, Function, Use, argument, constant_of, operator_of
from jitkit_converters.torchscript.passes.dataflow import Dataflow
from jitkit_converters.torchscript.passes.repairs import is_frozen


def _slots(layer: str, operators: str, first: int, roles: str) -> dict[str, tuple[str, dict[int, str]]]:
    return {f"aten::{name}": (layer, dict(enumerate(roles.split(), first))) for name in operators.split()}


_CONVOLUTIONS = "conv1d conv2d conv3d _convolution _convolution_mode convolution"
_ATTENTION = "in_proj_weight in_proj_bias out_proj_weight out_proj_bias"
_FEED_FORWARD = (
    "norm1_weight norm1_bias norm2_weight norm2_bias linear1_weight linear1_bias linear2_weight linear2_bias"
)
WEIGHT_SLOTS = {
    **_slots("conv", f"{_CONVOLUTIONS} conv_transpose1d conv_transpose2d conv_transpose3d", 1, "weight bias"),
    **_slots("linear", "linear", 1, "weight bias"),
    **_slots("linear", "addmm", 0, "bias weight weight"),
    **_slots("linear", "matmul mm bmm", 0, "weight weight"),
    **_slots("bilinear", "bilinear", 2, "weight bias"),
    **_slots("einsum", "einsum", 1, "weight"),
    **_slots("embedding", "embedding embedding_bag", 0, "weight"),
    **_slots("layer_norm", "layer_norm", 2, "weight bias"),
    **_slots("group_norm", "group_norm", 2, "weight bias"),
    **_slots("rms_norm", "rms_norm", 2, "weight"),
    **_slots("batch_norm", "batch_norm", 1, "weight bias fixed fixed"),
    **_slots("instance_norm", "instance_norm", 1, "weight bias fixed fixed"),
    **_slots("prelu", "prelu", 1, "weight"),
    **_slots("rnn", "lstm gru rnn_tanh rnn_relu", 2, "weight weight"),
    **_slots("rnn", "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", 2, "weight_ih weight_hh bias_ih bias_hh"),
    **_slots("attention", "_native_multi_head_attention", 5, _ATTENTION),
    **_slots("encoder", "_transformer_encoder_layer_fwd", 3, f"{_ATTENTION} - - - {_FEED_FORWARD}"),
}
"""For each operator, the name of its kind of layer, and the role of the argument at each position."""
LOOSE_SLOTS = {
    **_slots("offset", "add add_", 0, "bias bias"),
    **_slots("scale", "mul mul_", 0, "weight weight"),
    **_slots("scale", "addcmul", 0, "bias weight weight"),
    **_slots("token", "cat", 0, "weight"),
}
"""Where a frozen file has position embeddings, layer scales and class tokens, but also masks and preprocessing."""
_VIEWS = "t transpose permute view reshape expand expand_as repeat to contiguous unsqueeze squeeze slice select"
VIEWS = {f"aten::{name}" for name in _VIEWS.split()}
_WITH_WEIGHTS = (*WEIGHT_SLOTS, "quantized::", "aten::quantized_")
_FURTHER = {
    Kind.LAYER: ("product", "weight"),
    Kind.NORM: ("norm", "weight"),
    Kind.LOOKUP: ("table", "weight"),
    Kind.SCALE: ("scale", "weight"),
    Kind.SHIFT: ("offset", "bias"),
    Kind.JOIN: ("token", "weight"),
}
"""The names of weights that are in none of the slots above, by the step that they reach."""
_SAVED_OFF = "saved with requires_grad off"
MASKED = -100


@dataclass
class ConstantPlan:
    names: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """For a weight, its layer and its role; for the packed weights of a layer, only that."""
    users: dict[str, set[int]] = field(default_factory=dict)
    """The constants that each module class holds."""
    shared: int = 0
    """How many weights are used by more than one layer."""
    fixed: set[tuple[Any, ...]] = field(default_factory=set)
    """The places of the parameters whose `requires_grad` is off."""
    findings: list[Finding] = field(default_factory=list)


def plan_constants(contents: Contents, storages: dict[str, Tensor]) -> ConstantPlan:
    program = contents.program
    plan = ConstantPlan()
    modules = [source for source in program.distinct_classes if source.kind == "module"]
    # A free function or a plain object reads constants from whichever module called it.
    outside = {
        index
        for source, function in program.all_functions()
        if source is None or source.kind != "module"
        for index in _mentioned(function)
    }
    own = {source: {index for method in source.methods.values() for index in _mentioned(method)} for source in modules}
    instances = [*modules, *(program.classes.get(str(stored.kind)) for stored in contents.objects)]
    if sum(len(outside) + len(own[source]) for source in instances if source in own) > limits.VALUES:
        raise OverLimit(f"its modules hold more than {limits.VALUES:,} constants")
    plan.users = {source.qualname: outside | own[source] for source in modules}
    naming = _Naming(plan, contents.constants, storages, outside | _fixed(modules))
    holders = [source for source in modules if is_frozen(source) or not contents.parameters]
    for source in holders:
        naming.name_weights(source)
    plan.shared = sum(count > 1 for count in naming.uses.values())
    fixed = naming.follow_dataflow(holders)
    plan.fixed = {contents.constants[index].place for index in fixed}
    reasons = {".".join(plan.names[index]): reason for index, reason in fixed.items()}
    reasons |= _judge_parameters(plan, contents, storages)
    left_out = sorted({index for source in holders for index in own[source]} - plan.names.keys())
    shapes = {index: list(tensor.shape) for index in left_out if (tensor := naming.floats(index)) is not None}
    plan.findings += fixed_finding(reasons)
    plan.findings += left_out_finding([f"CONSTANTS.c{index} {shape}" for index, shape in shapes.items()])
    return plan


def _judge_parameters(plan: ConstantPlan, contents: Contents, storages: dict[str, Tensor]) -> dict[str, str]:
    """Where all parameters have `requires_grad` off, that was done for inference, and says nothing of any one."""
    floats = [each for each in contents.parameters if _is_inexact(each.storage.dtype)]
    off = {each.place: each for each in floats if not each.requires_grad}
    if any(each.requires_grad for each in floats):
        fixed = dict.fromkeys(off, _SAVED_OFF)
    else:
        values = {place: each.view(storages[each.storage.entry]) for place, each in off.items()}
        fixed = {place: formula for place, tensor in values.items() if (formula := formula_of(tensor))}
    if count := len(off) - len(fixed):
        message = f"{count} parameter(s) were saved with requires_grad off. They train now; --freeze holds them still."
        plan.findings.append(Finding("requires_grad_off", message))
    plan.fixed.update(fixed)
    return (
        {name: fixed[each.place] for name, each in named_tensors(contents.root) if each.place in fixed} if fixed else {}
    )


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _mentioned(function: Function) -> set[int]:
    return {index for node in function.nodes if (index := constant_of(node)) is not None}


def _behind(method: Function, node: ast.expr | None) -> Iterator[int]:
    """The constants that an argument is, is a view of, or lists."""
    node = method.resolve(node) if node else None
    if type(node) is ast.List:
        for item in node.elts:
            if type(method.resolve(item)) is not ast.List:
                yield from _behind(method, item)
    elif type(node) is ast.Call and operator_of(node) in VIEWS and node.args:
        yield from _behind_views(method, node)
    elif node is not None and (index := constant_of(node)) is not None:
        yield index


def _behind_views(method: Function, node: ast.expr) -> Iterator[int]:
    for _ in VIEWS:
        if type(node) is ast.Call and operator_of(node) in VIEWS and node.args:
            node = method.resolve(node.args[0])
    if (index := constant_of(node)) is not None:
        yield index


def _fixed(modules: list[Class]) -> set[int]:
    """Running statistics, and what is changed in place. Freezing merges equal constants, so one may be a weight too."""
    return {
        index
        for source in modules
        for method in source.methods.values()
        for operator, call in method.uses
        for position in _fixed_positions(operator)
        for index in _behind(method, argument(call, position))
    }


def _fixed_positions(operator: str) -> list[int]:
    if operator.endswith("_") and not operator.endswith("__"):
        return [0]
    return [position for position, role in WEIGHT_SLOTS.get(operator, ("", {}))[1].items() if role == "fixed"]


class _Naming:
    def __init__(
        self, plan: ConstantPlan, constants: Sequence[Any], storages: dict[str, Tensor], fixed: set[int]
    ) -> None:
        self.plan, self.constants, self.storages, self.fixed = plan, constants, storages, fixed
        self.layers: Counter[str] = Counter()
        self.uses: Counter[int] = Counter()
        self.taken: set[str] = set()

    def name_weights(self, source: Class) -> None:
        self.taken = {*source.attributes, *source.methods}
        # `forward` comes first, so that the layers are numbered in its order.
        for _, method in sorted(source.methods.items(), key=lambda item: item[0] != "forward"):
            past_preprocessing = not any(use.operator.startswith(_WITH_WEIGHTS) for use in method.uses)
            for use in method.uses:
                if use.operator in WEIGHT_SLOTS:
                    past_preprocessing = True
                    self._name(method, use, *WEIGHT_SLOTS[use.operator])
                elif use.operator.startswith(("quantized::", "aten::quantized_")):
                    past_preprocessing |= self._name_packed(method, use)
                elif use.operator in LOOSE_SLOTS and past_preprocessing and is_frozen(source):
                    self._name(method, use, *LOOSE_SLOTS[use.operator])

    def follow_dataflow(self, holders: list[Class]) -> dict[int, str]:
        """Name the weights that the slots miss, after the others so that their names stay. Gives the fixed ones."""
        flow = Dataflow(WEIGHT_SLOTS)
        for method in (method for source in holders for method in source.methods.values()):
            flow.add(method)
        self.taken = {name for source in holders for name in (*source.attributes, *source.methods)}
        further = dict(self._further_weights(flow, any(map(is_frozen, holders))))
        values = {index: tensor for index in (*self.plan.names, *further) if (tensor := self.floats(index)) is not None}
        fixed = fixed_tensors(flow.steps, flow.inputs, flow.varying, values)
        for index, kind in further.items():
            if index not in fixed:
                layer, role = _FURTHER[kind]
                self.plan.names[index] = (self._new_layer(layer), role)
        return {index: reason for index, reason in fixed.items() if index not in further}

    def _further_weights(self, flow: Dataflow, loose_too: bool) -> Iterator[tuple[int, Kind]]:
        origins: dict[Hashable, list[int]] = {index: [index] for index in range(len(self.constants))}
        scalings = [step for step in flow.steps if step.kind in (Kind.SCALE, Kind.DIVIDE)]
        scaled = {value for step in scalings if any(x in origins for x in step.inputs) for value in step.inputs}
        for step in flow.steps:
            reached = list(dict.fromkeys(index for value in step.inputs for index in origins.get(value, ())))
            loose = step.kind in (Kind.SCALE, Kind.SHIFT, Kind.JOIN)
            if flow.varying.isdisjoint(step.inputs):
                origins[step.outputs[0]] = reached
            # What is subtracted before a scaling is the mean of a normalization.
            elif (
                step.kind in _FURTHER
                and (loose_too or not loose)
                and not (step.kind is Kind.SHIFT and step.outputs[0] in scaled)
            ):
                for index in reached:
                    if index not in self.plan.names and self._is_further_weight(index):
                        yield index, step.kind

    def _is_further_weight(self, index: int) -> bool:
        values = None if index in self.fixed else self.floats(index)
        return values is not None and values.numel() > 1 and (values.is_complex() or not _is_mask(values.float()))

    def floats(self, index: int) -> Tensor | None:
        """The constant, if it is a tensor of real or complex floats and not just a traced Python number."""
        stored = self.constants[index] if index < len(self.constants) else None
        if not isinstance(stored, StoredTensor) or not _is_inexact(stored.storage.dtype):
            return None
        is_number = not stored.shape and stored.storage.dtype == torch.float64
        return None if is_number else stored.view(self.storages[stored.storage.entry])

    def _new_layer(self, kind: str) -> str:
        while (name := f"{kind}_{self.layers[kind]}") in self.taken:
            self.layers[kind] += 1
        self.layers[kind] += 1
        return name

    def _name(self, method: Function, use: Use, kind: str, roles: dict[int, str]) -> None:
        weights = {
            index: role
            for position, role in roles.items()
            for index in _behind(method, argument(use.call, position))
            if role != "-" and self._is_weight(index, use.operator in LOOSE_SLOTS)
        }
        self.uses.update(weights.keys())
        weights = {index: role for index, role in weights.items() if index not in self.plan.names}
        if weights:
            layer, repeats = self._new_layer(kind), Counter(weights.values())
            for number, (index, role) in enumerate(weights.items()):
                self.plan.names[index] = (layer, role if repeats[role] == 1 else f"{role}_{number}")

    def _name_packed(self, method: Function, use: Use) -> bool:
        kind = next((kind for kind in ("linear", "conv", "embedding") if kind in use.operator), "rnn")
        indices = [index for node in use.call.args for index in _behind(method, node) if index < len(self.constants)]
        packed = [index for index in indices if isinstance(self.constants[index], StoredObject)]
        for index in packed:
            if index not in self.plan.names:
                self.plan.names[index] = (self._new_layer(kind),)
        return bool(packed)

    def _is_weight(self, index: int, loose: bool) -> bool:
        stored = self.constants[index] if index < len(self.constants) and index not in self.fixed else None
        if not isinstance(stored, StoredTensor) or not stored.shape or not stored.storage.dtype.is_floating_point:
            return False
        return not (loose and _is_mask(stored.view(self.storages[stored.storage.entry]).float()))


def _is_mask(values: Tensor) -> bool:
    zeros = values == 0
    marks = (values == 1) | (values <= MASKED)
    return bool(torch.all(zeros | marks) and zeros.any() and marks.any()) or not bool(values.isfinite().all())
