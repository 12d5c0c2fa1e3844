"""A new ONNX file from any module, through torch's exporter."""

import re
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes

from jitkit_converters.export.errors import CaptureError, causes, first_line
from jitkit_converters.export.names import unused
from jitkit_converters.export.nodes import graph_modules
from jitkit_converters.export.program import Capture, quiet
from jitkit_converters.onnx.export.attention import prepare_attention
from jitkit_converters.onnx.export.checks import enforce_checks
from jitkit_converters.onnx.export.dropout import spell_out_active_dropout, switch_off, switched_on
from jitkit_converters.onnx.export.opsets import EXPORTED, lower
from jitkit_converters.onnx.export.portability import omit_usual_beta, pool_by_mean
from jitkit_converters.onnx.export.translations import translations_for
from jitkit_converters.onnx.file.ir_models import values_of, write_model
from jitkit_converters.protocol import ExportOptions, Finding
from jitkit_converters.torch_compat import MappingKey, tree_flatten_with_path, type_promotion_without_new_symbols


def write(capture: Capture, path: Path, options: ExportOptions) -> list[Finding]:
    opset = options.opset or EXPORTED
    with quiet():
        enforce_checks(capture.program)
        idle = spell_out_active_dropout(capture.program)
        for module in graph_modules(capture.program.graph_module):
            prepare_attention(module)
            pool_by_mean(module)
        branches = capture.program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond)
        with switched_on(idle), type_promotion_without_new_symbols() if branches else nullcontext():
            model = _translate(capture, max(opset, EXPORTED))
        _tidy_around_weights(model, capture.program.state_dict)
        switch_off(model)
        lower(model, opset)
        omit_usual_beta(model)
        _name_interface(model, capture)
    # The exporter's notes hold stack traces, with paths of this machine.
    passes.ClearMetadataAndDocStringPass()(model)
    for value in values_of(model):
        value.metadata_props.clear()
    model.metadata_props.clear()
    model.metadata_props.update(options.notes)
    if options.metadata is not None:
        model.metadata_props["jitkit"] = options.metadata
    model.producer_name, model.producer_version = "jitkit", None
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    _save_checked(model, path)
    return []


def _save_checked(model: ir.Model, path: Path) -> None:
    write_model(model, path)
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CaptureError(f"the result does not pass ONNX's checker: {first_line(error)}") from error


def _translate(capture: Capture, opset: int) -> ir.Model:
    try:
        program = torch.onnx.export(
            capture.program,
            dynamo=True,
            opset_version=opset,
            optimize=False,
            verbose=False,
            custom_translation_table=translations_for(opset),
        )
    except torch.onnx.OnnxExporterError as error:
        cause = causes(error)[-1]
        missing = re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", str(cause))
        reason = f"ONNX has no counterpart of {missing[1]}" if missing else f"torch's exporter: {first_line(cause)}"
        raise CaptureError(f"{reason}. Convert it to .pt2, .pt or .py instead.") from error
    assert program is not None
    if program.model.opset_imports[""] != opset:
        raise CaptureError(f"torch's exporter cannot write it in opset {opset}. Leave out --opset.")
    return program.model


def _tidy_around_weights(model: ir.Model, names: Iterable[str]) -> None:
    """Optimize with the weights posing as inputs, so that none is folded, fused, merged or renamed."""
    graph = model.graph
    inputs = list(graph.inputs)
    weights = [graph.initializers.pop(name) for name in names if name in graph.initializers]
    tensors = [weight.const_value for weight in weights]
    for weight in weights:
        weight.const_value = None
    graph.inputs.extend(weights)
    try:
        onnxscript.optimizer.optimize(model)
    except Exception as error:  # Its passes share no base class.
        raise CaptureError(
            f"onnxscript's optimizer failed: {first_line(causes(error)[-1])}. Convert it to .pt2, .pt or .py instead."
        ) from error
    del graph.inputs[len(inputs) :]
    for weight, tensor in zip(weights, tensors, strict=True):
        weight.const_value = tensor
        if weight.uses():
            graph.register_initializer(weight)


def _name_interface(model: ir.Model, capture: Capture) -> None:
    graph, example = model.graph, capture.example
    inputs = _leaf_names(dict(zip(example.names, example.inputs, strict=True)), "")
    results = capture.program.graph.output_node().args[0]
    outputs = _leaf_names(capture.program.call_spec.out_spec.unflatten(results), "output")
    if len(example.output_names) == len(outputs):
        outputs = list(example.output_names)
    if len(inputs) != len(graph.inputs) or len(outputs) != len(graph.outputs):
        raise CaptureError("it takes or returns something that is neither a tensor nor a number.")
    values = list(values_of(model))
    interface = [*graph.inputs, *graph.outputs]
    others = {value.name: value for value in values if value not in interface}
    taken = {str(name) for name in capture.program.state_dict}
    for value, name in zip(interface, inputs + outputs, strict=True):
        value.name = unused(name, taken)
        taken.add(value.name)
        if value.name in others:
            others[value.name].name = unused(value.name, {*taken, *map(str, others)})
    axes = capture.axis_names()
    for value in values:
        if value.shape is not None:
            value.shape = ir.Shape([_renamed(size, axes) for size in value.shape])


def _renamed(size: int | ir.SymbolicDim, axes: dict[str, str]) -> int | str | None:
    if isinstance(size, int) or size.value is None:
        return size if isinstance(size, int) else None
    return re.sub(r"\bs\d+\b", lambda symbol: axes.get(symbol[0], symbol[0]), size.value)


def _leaf_names(tree: Any, stem: str) -> list[str]:
    """Dict keys and positions, joined; `stem` leads where no key does."""
    names = []
    for path, leaf in tree_flatten_with_path(tree)[0]:
        steps = [str(step.key if isinstance(step, MappingKey) else getattr(step, "idx", "")) for step in path]
        if leaf is not None:
            names.append("_".join(steps if path and isinstance(path[0], MappingKey) else [stem, *steps]))
    return names
