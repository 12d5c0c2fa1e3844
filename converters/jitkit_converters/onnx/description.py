"""What is in an ONNX file, read without running it or opening its side files."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto

from jitkit_converters.hub import Signature
from jitkit_converters.onnx import protos, sidefiles, tensors
from jitkit_converters.onnx.signature import signature_of


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    """ONNX's name for it in lower case, such as `float`, `float16` or `int8`."""
    shape: tuple[int, ...]


@dataclass(frozen=True)
class NodeSummary:
    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Description:
    ir_version: int
    opsets: Mapping[str, int]
    producer: str
    signature: Signature
    operators: Mapping[str, int]
    """How often each occurs, subgraphs and functions included, the commonest first."""
    nodes: tuple[NodeSummary, ...]
    """Those of the main graph."""
    tensors: tuple[StoredTensor, ...]
    """Initializers and Constant nodes, whether or not they are weights."""
    side_files: tuple[str, ...]
    metadata: Mapping[str, str]


def describe(path: Path) -> Description:
    """Describe any file that parses, also one with unknown operators or a missing side file."""
    model = protos.parse(path)
    return Description(
        ir_version=model.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in protos.opsets(model).items()},
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        signature=signature_of(model.graph),
        operators=dict(Counter(_operator(node) for _, node in protos.sites(model)).most_common()),
        nodes=tuple(NodeSummary(n.name, _operator(n), tuple(n.input), tuple(n.output)) for n in model.graph.node),
        tensors=_stored_tensors(model),
        side_files=tuple(sidefiles.locations(model)),
        metadata={entry.key: entry.value for entry in model.metadata_props},
    )


def _operator(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if protos.domain_of(node) else node.op_type


def _stored_tensors(model: ModelProto) -> tuple[StoredTensor, ...]:
    named = [(t.name, t) for scope in protos.scopes(model) if isinstance(scope, GraphProto) for t in scope.initializer]
    constants = [node for _, node in protos.sites(model) if node.op_type == "Constant" and node.output]
    named += [(node.output[0], item.t) for node in constants for item in node.attribute if item.HasField("t")]
    return tuple(StoredTensor(name, tensors.type_name(t.data_type), tuple(t.dims)) for name, t in named)
