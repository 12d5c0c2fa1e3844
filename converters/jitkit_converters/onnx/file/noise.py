"""A graph whose random nodes give fixed values, so that two runtimes can be compared on it."""

from onnx import ModelProto, NodeProto, TensorProto, helper

from jitkit_converters.onnx.file import protos
from jitkit_converters.protocol import HELD_NORMAL, HELD_UNIFORM

_NO_SPREAD = 1e-30  # On a scale of 0, onnxruntime aborts the process.


def hold_noise(model: ModelProto) -> None:
    # Inner graphs first, since writing a graph's nodes copies them.
    for scope in reversed(list(protos.scopes(model))):
        nodes = [held for node in scope.node for held in ([node] if protos.domain_of(node) else _held(node))]
        if len(nodes) > len(scope.node):
            del scope.node[:]
            scope.node.extend(nodes)


def _held(node: NodeProto) -> list[NodeProto]:
    if node.op_type.startswith("RandomNormal"):
        _set(node, mean=_get(node, "mean", 0) + _get(node, "scale", 1) * HELD_NORMAL, scale=_NO_SPREAD)
    elif node.op_type.startswith("RandomUniform"):
        value = _get(node, "low", 0) * (1 - HELD_UNIFORM) + _get(node, "high", 1) * HELD_UNIFORM
        _set(node, low=value, high=value)
    elif node.op_type in ("Bernoulli", "Multinomial") or (node.op_type == "Dropout" and any(node.input[2:])):
        return _spelled_out(node)
    return [node]


def _spelled_out(node: NodeProto) -> list[NodeProto]:
    nodes, x, y = list[NodeProto](), node.input[0], node.output[0]

    def add(operator: str, *inputs: str, **attributes: float) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{y}/held_{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return str(nodes[-1].output[0])

    dtype = next((item.i for item in node.attribute if item.name == "dtype"), None)
    if node.op_type == "Multinomial":
        node.input[0] = add("Log", add("Hardmax", x))
        return [*nodes, node]
    if node.op_type == "Bernoulli":
        hit = add("Less", add("RandomUniformLike", x, low=HELD_UNIFORM, high=HELD_UNIFORM), x)
        add("Cast", hit, to=dtype) if dtype else add("CastLike", hit, x)
    else:
        one, real = add("Constant", value_float=1.0), TensorProto.FLOAT
        ratio = add("Cast", node.input[1], to=real) if node.input[1] else add("Constant", value_float=0.5)
        share = add("Sub", one, ratio)
        kept = add("Cast", add("Less", add("Constant", value_float=HELD_UNIFORM), share), to=real)
        add("Mul", x, add("Where", node.input[2], add("Div", kept, share), one))
    nodes[-1].output[0], node.output[0] = y, f"{y}/drawn"
    return [*nodes, node] if len(node.output) > 1 else nodes


def _get(node: NodeProto, name: str, default: float) -> float:
    return next((item.f for item in node.attribute if item.name == name), default)


def _set(node: NodeProto, **values: float) -> None:
    kept = [item for item in node.attribute if item.name not in values]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(name, value) for name, value in values.items())])
