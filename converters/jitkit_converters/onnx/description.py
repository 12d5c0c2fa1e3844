"""What is in an ONNX file, read without running it or opening its side files."""

from collections import Counter
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto

from jitkit_converters.onnx.file import external_data, protos
from jitkit_converters.onnx.file.protos import text
from jitkit_converters.onnx.file.signature import signature_of
from jitkit_converters.onnx.ops.dtypes import type_name
from jitkit_converters.protocol import Description, NodeSummary, TensorSummary


def describe(path: Path) -> Description:
    """Describe any file that parses, also one with unknown operators or a missing side file."""
    model = protos.parse(path)
    opsets = {f"opset {text(domain) or 'ai.onnx'}": version for domain, version in protos.opsets(model).items()}
    return Description(
        versions={"IR": model.ir_version, **opsets},
        producer=f"{text(model.producer_name)} {text(model.producer_version)}".strip(),
        signature=signature_of(model.graph),
        operators=dict(Counter(_operator(node) for _, node in protos.sites(model)).most_common()),
        nodes=tuple(map(_summary, model.graph.node)),
        tensors=_stored_tensors(model),
        extra_files=tuple(map(text, external_data.locations(model))),
        metadata={text(entry.key): text(entry.value) for entry in model.metadata_props},
    )


def _summary(node: NodeProto) -> NodeSummary:
    return NodeSummary(text(node.name), _operator(node), tuple(map(text, node.input)), tuple(map(text, node.output)))


def _operator(node: NodeProto) -> str:
    return f"{text(node.domain)}.{text(node.op_type)}" if protos.domain_of(node) else text(node.op_type)


def _stored_tensors(model: ModelProto) -> tuple[TensorSummary, ...]:
    """Initializers and Constant nodes, whether or not they are weights, with ONNX's names of their types."""
    named = [(t.name, t) for scope in protos.scopes(model) if isinstance(scope, GraphProto) for t in scope.initializer]
    constants = [node for _, node in protos.sites(model) if node.op_type == "Constant" and node.output]
    named += [(node.output[0], item.t) for node in constants for item in node.attribute if item.HasField("t")]
    return tuple(TensorSummary(text(name), tuple(t.dims), type_name(t.data_type), False) for name, t in named)
