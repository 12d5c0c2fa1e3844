"""An ONNX file as a trainable module."""

from dataclasses import replace
from pathlib import Path

from onnx import ModelProto, TensorProto

from jitkit_converters.errors import UnsupportedError
from jitkit_converters.onnx.codegen.lowering import Program
from jitkit_converters.onnx.codegen.module import module_for
from jitkit_converters.onnx.file import external_data, protos, tensors
from jitkit_converters.onnx.file.signature import signature_of, unsupported_values
from jitkit_converters.onnx.passes.building import Builder
from jitkit_converters.onnx.passes.layer_names import layer_names
from jitkit_converters.onnx.passes.plan import plan_for, tolerance
from jitkit_converters.onnx.writeback.source_file import METADATA_KEY, OnnxSourceFile, Place
from jitkit_converters.protocol import Loaded

_KEPT_APART_BYTES = 2**12
_NO_GRADIENTS = (
    "Trees and support vector machines are not learned by gradient descent, so they cannot be tuned: fit them again "
    "in the library that made them."
)
# Attributes of the wrong type, or text that is no UTF-8, can surface anywhere.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)


def read(path: Path) -> Loaded:
    model = protos.parse(path)
    try:
        return _load(model, path)
    except protos.DamageError as error:
        raise protos.damaged(path, error) from error
    except _MALFORMED as error:
        raise protos.damaged(path, f"its graph is malformed ({type(error).__name__}: {error})") from error


def _load(model: ModelProto, path: Path) -> Loaded:
    builder = Builder(model, path)
    graph = builder.build()
    _refuse_missing(path, dict.fromkeys(unsupported_values(model.graph), "") | builder.missing)
    stored = builder.stored
    plan, state, findings = plan_for(graph, stored, signature_of(model.graph))
    slots = {name: item.slot for name, item in stored.items() if item.slot is not None}
    sources = {name: alias.source for name, alias in plan.roles.aliases.items()}
    places = {
        name: Place(slots.get(name), stored[sources.get(name, name)].data_type, tuple(tensor.shape))
        for name, tensor in state.items()
    }
    kept = {}
    for name, slot in slots.items():
        item = stored[name]
        if item.data_type == TensorProto.INT32 if name in state else item.tensor.nbytes > _KEPT_APART_BYTES:
            kept[slot] = item.tensor
    emptied = {*kept, *(place.slot for place in places.values())}
    tensor_at = {slot: stored[name].tensor for name, slot in slots.items()}
    for index, proto in enumerate(builder.slots):
        if index in emptied:
            tensors.strip(proto)
        elif external_data.is_external(proto):
            kept[index] = tensor_at[index] if index in tensor_at else builder.tensor(proto)
    texts = {protos.text(entry.key): protos.text(entry.value) for entry in model.metadata_props}
    metadata = texts.pop(METADATA_KEY, None)
    program = Program(plan)
    aliases = layer_names(plan.graph, protos.sites(model), state)
    source_file = OnnxSourceFile(
        model.SerializeToString(),
        program,
        places,
        kept,
        slots,
        tuple(findings),
        metadata,
        tolerance(plan, stored),
        aliases,
    )
    return replace(source_file, extra_files=texts).loaded(module_for(program, state))


def _refuse_missing(path: Path, missing: dict[str, str]) -> None:
    if missing:
        listed = "".join(f"\n  {what}" + (f", first in {where}" if where else "") for what, where in missing.items())
        unlearned = any(name in what for what in missing for name in ("TreeEnsemble", "SVMClassifier", "SVMRegressor"))
        advice = _NO_GRADIENTS if unlearned else "Export the model without these."
        raise UnsupportedError(
            f"{path} uses what jitkit cannot run in torch:{listed}\n{advice} `jitkit inspect` still shows what is in "
            "it, and eval, predict and compare take it if onnxruntime does.",
            missing,
        )
