"""Single ONNX nodes, with the old opsets and the mixes of attributes that ONNX's own tests leave out."""

import inspect
import itertools
from dataclasses import dataclass

import onnx
import onnxruntime
import torch
from onnx import helper

from jitkit_converters.onnx import ops
from jitkit_converters.onnx.ops import registry

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
WITHOUT_ATTRIBUTES = """
Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity
LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
ThresholdedRelu
"""
_generator = torch.Generator().manual_seed(0)


@dataclass(frozen=True)
class Case:
    name: str
    opset: int
    inputs: tuple
    attributes: dict
    results: int = 1
    domain: str = ""

    def __str__(self):
        settings = ",".join(f"{key}={value}"[:40] for key, value in self.attributes.items())
        return f"{self.name}-{self.opset}-{settings}".replace(" ", "")

    @property
    def operator(self):
        return registry.find(self.domain, self.name, self.opset)

    def call(self, *inputs, **filled_in):
        """The operator's results, with its arguments prepared as the registry describes."""
        operator = self.operator
        arguments = [
            value.tolist() if index in operator.static and value is not None else value
            for index, value in enumerate(inputs or self.inputs)
        ]
        keywords = {
            key: arguments[0].new_tensor(value) if key in operator.learned else value
            for key, value in self.attributes.items()
        }
        taken = inspect.signature(operator.function).parameters
        keywords |= {key: value for key, value in {"num_results": self.results, **filled_in}.items() if key in taken}
        result = operator.function(*arguments, **keywords)
        return result[: self.results] if isinstance(result, tuple) else (result,)

    def in_onnxruntime(self):
        feed = {f"in{i}": ops.dtypes.to_numpy(value) for i, value in enumerate(self.inputs) if value is not None}
        names = [f"in{i}" if value is not None else "" for i, value in enumerate(self.inputs)]
        outputs = [f"out{i}" for i in range(self.results)]
        graph = helper.make_graph(
            [helper.make_node(self.name, names, outputs, domain=self.domain, **self.attributes)],
            "case",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                for name, array in feed.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in outputs],
        )
        imports = [helper.make_opsetid(domain, opset) for domain, opset in {"": 17, self.domain: self.opset}.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return tuple(torch.from_numpy(array) for array in session.run(None, feed))


def case(name, opset, /, *inputs, results=1, domain="", **attributes):
    tensors = tuple(None if value is None else torch.as_tensor(value) for value in inputs)
    return Case(name, opset, tensors, attributes, results, domain)


def fused(name, *inputs, **attributes):
    return case(name, 1, *inputs, domain=MICROSOFT, **attributes)


def normal(*shape):
    return torch.randn(shape, generator=_generator)


def fraction(*shape):
    return torch.rand(shape, generator=_generator) * 0.8 + 0.1


def integers(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_generator).to(dtype)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def mixes(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def elementwise():
    for name in WITHOUT_ATTRIBUTES.split():
        bounded = name in ("Acos", "Asin", "Atanh", "Log", "Sqrt", "Reciprocal", "Tan")
        yield case(name, 24, fraction(2, 5) if bounded else 2 * normal(2, 5))
    yield case("Acosh", 9, fraction(2, 3) + 1)
    for name in ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean"]:
        yield case(name, 8, fraction(2, 1, 3), fraction(4, 1))
    yield case("Div", 7, integers(-9, 9, 12), torch.tensor([-2, 3] * 6))
    yield case("Pow", 13, integers(-3, 4, 6), integers(0, 4, 6))
    yield case("Mod", 13, 4 * normal(6), fraction(6) + 1, fmod=1)
    yield case("Where", 9, normal(2, 1) > 0, normal(3), normal(2, 3))
    yield case("Clip", 7, normal(9), min=-0.5)
    yield case("Clip", 7, normal(9), min=0.0, max=0.6)
    yield case("Clip", 11, normal(9), -0.5, 0.4)
    yield case("Clip", 13, normal(9), None, 0.4)
    yield case("HardSigmoid", 7, 3 * normal(9), alpha=1 / 6)
    yield case("Swish", 24, normal(9), alpha=0.3)
    yield case("Dropout", 7, normal(2, 3), ratio=0.3)
    for shape in [(1,), (3,), (3, 1), (3, 1, 1), (1, 3, 1, 1), (3, 3, 3), (3, 1, 1, 1)]:
        yield case("PRelu", 9, normal(3, 3, 3, 3), normal(*shape))
    for name, opset, axis in itertools.product(["Softmax", "LogSoftmax", "Hardmax"], [7, 11, 13], [0, 1, 2]):
        yield case(name, opset, normal(2, 3, 4), axis=axis - 3 * (opset == 11))
    yield case("Affine", 7, normal(4), alpha=2.0, beta=0.5)
    yield case("Scale", 7, normal(4), scale=2.0)
    yield case("ScaledTanh", 7, normal(4), alpha=2.0, beta=0.5)
    yield case("ParametricSoftplus", 7, normal(4), alpha=2.0, beta=0.5)
    yield case("ImageScaler", 7, normal(2, 2, 3, 3), scale=0.5, bias=[1.0, -2.0])


def products():
    for mix in mixes(transA=[0, 1], transB=[0, 1], alpha=[1.0, 0.5], beta=[1.0, 0.0, 2.0]):
        yield case("Gemm", 9, normal(3, 3), normal(3, 3), normal(3, 1) if mix["transA"] else normal(3), **mix)
    for a, b in [((3,), (3,)), ((2, 1, 2, 3), (4, 3, 2)), ((2, 2, 3), (3,))]:
        yield case("MatMul", 9, normal(*a), normal(*b))
    yield case("Einsum", 12, normal(2, 3, 4), normal(4, 2), equation="...ij, jk -> ...ki")
    yield case("Det", 11, normal(2, 3, 3))


def convolutions():
    for mix in mixes(auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"], strides=[[1, 1], [2, 3], [4, 5]], group=[1, 2]):
        yield case("Conv", 7, normal(2, 4, 7, 8), normal(2, 4 // mix["group"], 2, 3), normal(2), **mix)
    yield case("Conv", 11, normal(2, 2, 9), normal(3, 2, 3), pads=[0, 3], dilations=[2], strides=[2])
    yield case("Conv", 11, normal(1, 2, 4, 4, 4), normal(2, 2, 2, 2, 2), pads=[0, 1, 2, 1, 1, 0])
    paddings = [
        *mixes(auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"]),
        *mixes(pads=[[1, 1, 1, 1], [0, 2, 1, 0], [2, 0, 0, 2]], output_padding=[[0, 0], [1, 1]]),
        *mixes(output_shape=[[8, 9], [9, 11], [10, 12]], auto_pad=["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]),
    ]
    for padding, opset in itertools.product(paddings, [7, 11]):
        yield case("ConvTranspose", opset, normal(2, 2, 4, 5), normal(2, 2, 3, 3), normal(2), strides=[2, 2], **padding)
    yield case("ConvTranspose", 11, normal(2, 4, 5), normal(4, 1, 2), group=2, dilations=[3], pads=[1, 2])
    yield case("Col2Im", 18, normal(2, 8, 8), [4, 5], [2, 2], strides=[2, 1], pads=[1, 0, 0, 1], dilations=[1, 2])
    offsets, mask = normal(2, 16, 4, 2), fraction(2, 8, 4, 2)
    shape = {"group": 2, "offset_group": 2, "pads": [1, 0, 0, 0], "strides": [1, 2]}
    yield case("DeformConv", 22, normal(2, 4, 4, 5), normal(2, 2, 2, 2), offsets, normal(2), mask, **shape)


def pools():
    paddings = [
        *mixes(
            pads=[[0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 2, 0], [2, 1, 2, 1]], ceil_mode=[0, 1], dilations=[[1, 1], [2, 1]]
        ),
        *mixes(auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"], ceil_mode=[0, 1]),
        {"ceil_mode": 1},
    ]
    kinds = [
        ("MaxPool", {}),
        ("MaxPool", {"results": 2}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
    ]
    for (name, more), padding, strides in itertools.product([*kinds, ("LpPool", {"p": 3})], paddings, [[1, 2], [3, 2]]):
        yield case(name, 19, normal(2, 2, 8, 7), kernel_shape=[3, 2], strides=strides, **padding, **more)
    for name, rank in itertools.product(["MaxPool", "AveragePool", "LpPool"], [1, 3]):
        yield case(name, 7, normal(2, 2, *[4] * rank), kernel_shape=[2] * rank, pads=[0] * rank + [1] * rank)
    yield case("MaxPool", 8, normal(2, 2, 4, 5), kernel_shape=[2, 2], storage_order=1, results=2)
    yield case("MaxPool", 12, integers(-99, 0, 1, 2, 4, 5, dtype=torch.int8), kernel_shape=[2, 2], pads=[0, 0, 1, 1])
    yield case("MaxUnpool", 11, normal(1, 2, 2), [[[1, 2], [4, 7]]], kernel_shape=[2], strides=[2])
    for name in ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]:
        yield case(name, 7, normal(2, 3, 4, 2))


def normalizations():
    for opset, shape in itertools.product([7, 9, 15], [(4, 3), (2, 3, 4, 2)]):
        yield case("BatchNormalization", opset, normal(*shape), normal(3), normal(3), normal(3), fraction(3))
    yield case("BatchNormalization", 7, normal(2, 3, 4), *[fraction(3, 4) for _ in range(4)], spatial=0)
    yield case("BatchNormalization", 9, normal(2, 3, 4), *[fraction(3) for _ in range(4)], epsilon=0.0)
    yield case("InstanceNormalization", 7, normal(2, 3, 5), normal(3), normal(3), epsilon=0.1)
    yield case("GroupNormalization", 21, normal(2, 4, 3), normal(4), normal(4), num_groups=2)
    yield case("LayerNormalization", 17, normal(2, 3, 4), normal(4), normal(4))
    yield case("LayerNormalization", 17, normal(2, 3, 4), normal(3, 4), axis=1)
    yield case("RMSNormalization", 23, normal(2, 3, 4), normal(4))
    yield case("SimplifiedLayerNormalization", 13, normal(2, 3, 4), normal(4))
    yield case("LRN", 7, normal(2, 6, 2, 2), size=3, alpha=0.5)
    yield case("MeanVarianceNormalization", 9, normal(2, 3, 2, 2), axes=[1, 2])
    for mix in mixes(across_channels=[0, 1], normalize_variance=[0, 1]):
        yield case("MeanVarianceNormalization", 7, normal(2, 3, 2, 2), **mix)
    for p in [1, 2]:
        yield case("LpNormalization", 7, normal(2, 3, 2), p=p, axis=1)


def movement():
    x = normal(2, 4, 1, 6)
    yield case("Reshape", 7, x, [0, -1, 3])
    yield from (case("Flatten", 11, x, axis=axis) for axis in [-2, 0, 1, 4])
    yield from (case("Squeeze", 11, x, **mix) for mix in [{}, {"axes": [-2]}])
    yield case("Unsqueeze", 11, x, axes=[-1, 1])
    yield case("Transpose", 7, x)
    yield case("Concat", 7, x, normal(2, 1, 1, 6), axis=1)
    yield case("Split", 7, x, axis=3, split=[1, 5], results=2)
    yield case("Split", 11, x, axis=-1, results=3)
    yield case("Split", 18, x, axis=1, num_outputs=2, results=2)
    yield from (case("Expand", 8, x, shape) for shape in [[3, 1], [2, 1, 1, 2, 6]])
    yield case("Tile", 7, x, [1, 2, 3, 1])
    for mode, pads in itertools.product(
        ["constant", "reflect", "edge"], [[0, 0, 1, 2, 0, 0, 2, 0], [1, 0, 0, -1, 0, 2, 0, 1]]
    ):
        yield case("Pad", 7, normal(2, 3, 4, 5), mode=mode, pads=pads, value=0.5)
    yield case("Pad", 11, x, [0, 1, 0, -1, 0, 0, 2, 1], 0.5)
    yield case("Pad", 19, x, [2, 3], None, [-1], mode="wrap")
    yield from (case("DepthToSpace", 11, normal(2, 8, 2, 3), blocksize=2, mode=mode) for mode in ["DCR", "CRD"])
    yield case("SpaceToDepth", 7, normal(2, 3, 4, 2), blocksize=2)
    yield case("Trilu", 14, normal(2, 3, 4), -1, upper=0)
    yield case("Crop", 7, normal(2, 2, 6, 7), border=[1, 2, 3, 1])
    yield case("Crop", 7, normal(2, 2, 6, 7), border=[1, 2, 0, 0], scale=[2, 3])
    yield case("Slice", 7, x, starts=[1, -4], ends=[99, -1], axes=[1, 3])
    yield case("DynamicSlice", 9, x, [1], [3], [1])
    for start, end, step in itertools.product(
        [-9, -2, 1, 9], [-(2**63), -2, 1, 2**62, 2**31 - 1, 2**63 - 1], [-2, -1, 2]
    ):
        yield case("Slice", 11, x, [start], [end], [-1], [step])
    yield case("Gather", 11, normal(5, 3), [[0, -1], [2, 2]])
    yield from (case("Gather", 11, x, indices, axis=-1) for indices in [-2, [[1, -1, 1]]])
    yield case("GatherElements", 11, normal(3, 4), [[0, -1], [1, 1]], axis=1)
    yield case("GatherND", 12, normal(2, 3, 4, 2), integers(-3, 3, 2, 5, 2), batch_dims=1)
    yield case("Scatter", 9, normal(2, 4), [[1], [3]], normal(2, 1), axis=1)
    for reduction in ["none", "add", "mul", "max", "min"]:
        last = 0 if reduction == "none" else 1
        yield case("ScatterElements", 18, normal(1, 4), [[1, -1, last]], normal(1, 3), axis=1, reduction=reduction)
        yield case("ScatterND", 18, normal(4, 2), [[1], [-1], [last]], normal(3, 2), reduction=reduction)
    yield case("TensorScatter", 24, normal(2, 1, 4, 2), normal(2, 1, 2, 2), [3, 0], mode="circular")
    yield case("ReverseSequence", 10, normal(4, 2, 3), [3, 1])
    yield case("Compress", 11, x, [True, False, True], axis=-1)
    yield case("OneHot", 11, [[0, -1], [7, 2]], [3], [0.5, 2.0], axis=1)


def reductions():
    for name in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]:
        yield case(f"Reduce{name}", 7, fraction(2, 3, 2))
        yield case(f"Reduce{name}", 11, fraction(2, 3, 2), axes=[-1, 0], keepdims=0)
        yield case(f"Reduce{name}", 18, fraction(2, 3, 2), [1])
    yield case("ReduceMean", 11, integers(-9, 9, 4, 3, dtype=torch.int32), axes=[1])
    yield case("ArgMax", 7, integers(0, 2, 4, 5).float(), axis=1)
    yield case("TopK", 7, normal(3, 5), k=2, results=2)
    yield case("TopK", 11, normal(5, 3), [2], axis=0, largest=0, results=2)
    yield case("Unique", 11, normal(3, 2), sorted=0, results=4)
    yield from (case("CumSum", 11, normal(2, 4), -1, **mix) for mix in mixes(exclusive=[0, 1], reverse=[0, 1]))


def resizing():
    coordinates = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    modes = [
        *mixes(nearest_mode=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        *mixes(mode=["linear", "cubic"], antialias=[0, 1]),
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    ]
    targets = [([1.0, 1.0, 2.0, 3.0],), ([1.0, 1.0, 0.7, 1.3],), (None, [2, 1, 7, 11]), (None, [2, 1, 1, 3])]
    for name, mode, target in itertools.product(coordinates, modes, targets):
        yield case("Resize", 19, normal(2, 1, 10, 5), None, *target, coordinate_transformation_mode=name, **mode)
    nothing, x = torch.empty(0), normal(1, 2, 5, 6)
    for name in ["tf_half_pixel_for_nn", "asymmetric"]:
        yield case("Resize", 11, x, nothing, nothing, [1, 2, 8, 4], coordinate_transformation_mode=name)
    for mode in ["nearest", "linear", "cubic"]:
        crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": mode}
        yield case("Resize", 13, x, [0, 0, 0.1, -0.2, 1, 1, 1.2, 0.7], None, [1, 2, 4, 7], **crop)
    for policy in ["not_larger", "not_smaller"]:
        yield case("Resize", 18, x, None, None, [8, 8], axes=[2, 3], keep_aspect_ratio_policy=policy, mode="linear")
    yield case("Resize", 13, normal(1, 2, 2, 3, 2), None, [1.0, 1.0, 2.0, 2.0, 1.5], mode="linear")
    yield case("Resize", 13, normal(1, 3, 4, 2), None, [1.0, 2.0, 2.0, 1.0], mode="linear")
    for mode in ["nearest", "linear"]:
        yield case("Resize", 13, x, None, [1.0, 1.0, 1.1, 1.1], mode=mode)
        yield case("Resize", 10, x, [1.0, 1.0, 0.5, 1.1], mode=mode)
        yield case("Upsample", 7, x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
        yield case("Upsample", 9, x, [1.0, 1.0, 2.0, 3.0], mode=mode)
        yield from (case("Resize", 10, x, [1.0, 1.0, 0.6, scale], mode=mode) for scale in [0.7, 1.7])


def recurrence():
    def layer(name, gates, *, lengths=None, peepholes=False, **attributes):
        ways, states = 1 + (attributes.get("direction") == "bidirectional"), 1 + (name == "LSTM")
        weights = [normal(ways, gates * 2, 3), normal(ways, gates * 2, 2), normal(ways, gates * 4)]
        rest = [normal(ways, 3, 2) for _ in range(states)] + [normal(ways, 6)] * peepholes
        return case(name, 7, normal(4, 3, 3), *weights, lengths, *rest, results=1 + states, hidden_size=2, **attributes)

    for mix in mixes(direction=["forward", "reverse", "bidirectional"], lengths=[None, int32([4, 2, 0])]):
        for more in [{}, {"clip": 0.7}]:
            yield layer("RNN", 1, **mix, **more)
            yield from (layer("GRU", 3, linear_before_reset=flag, **mix, **more) for flag in [0, 1])
            yield from (layer("LSTM", 4, peepholes=flag, **mix, **more) for flag in [False, True])
    yield layer("LSTM", 4, input_forget=1)
    yield layer("RNN", 1, activations=["Relu", "Relu"], direction="bidirectional")
    yield layer(
        "LSTM", 4, activations=["HardSigmoid", "Tanh", "Softsign"], activation_alpha=[0.3], activation_beta=[0.4]
    )
    mixed = {"activations": ["Sigmoid", "LeakyRelu", "HardSigmoid", "ScaledTanh"], "direction": "bidirectional"}
    yield layer("GRU", 3, activation_alpha=[0.1, 0.3, 0.9], activation_beta=[0.4, 0.6], **mixed)


def sampling():
    for mix in mixes(
        mode=["bilinear", "nearest", "bicubic"], padding_mode=["zeros", "reflection"], align_corners=[0, 1]
    ):
        yield case("GridSample", 16, normal(2, 2, 4, 5), 0.7 * normal(2, 3, 2, 2), **mix)
    for corners in (0, 1):
        yield case("AffineGrid", 20, normal(1, 2, 3), [1, 2, 4, 5], align_corners=corners)
        yield case("AffineGrid", 20, normal(2, 3, 4), [2, 1, 3, 4, 2], align_corners=corners)
    boxes = [[0.5, 1.0, 9.0, 7.5], [-4.0, 3.0, 5.0, 16.0], [2.0, 2.0, 2.5, 2.2]]
    for opset, mix in itertools.product([10, 16], mixes(mode=["avg", "max"], sampling_ratio=[0, 2])):
        shape = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        yield case("RoiAlign", opset, normal(2, 2, 6, 5), boxes, [0, 1, 1], **shape, **mix)
    yield case(
        "MaxRoiPool", 7, normal(2, 2, 6, 5), [[1, *box] for box in boxes], pooled_shape=[2, 3], spatial_scale=0.5
    )
    yield case("NonMaxSuppression", 11, fraction(2, 20, 4), fraction(2, 2, 20), [6], [0.2], [0.3])
    yield from (case("DFT", 17, normal(2, 6, parts), 8, inverse=flag) for parts in [1, 2] for flag in [0, 1])
    yield case("DFT", 20, normal(2, 5, 3, 1), None, 1, onesided=1)
    yield case("STFT", 17, normal(2, 20, 1), 3, fraction(8), 8)


def transformers():
    x, heads = normal(2, 3, 8), {"num_heads": 2}
    yield from (fused(name, x) for name in ["Gelu", "FastGelu", "QuickGelu"])
    yield from (fused(name, x, normal(8)) for name in ["BiasGelu", "FastGelu"])
    yield fused("SkipLayerNormalization", x, normal(2, 3, 8), normal(8), normal(8), normal(8))
    yield fused("SkipSimplifiedLayerNormalization", x, normal(2, 3, 8), normal(8), epsilon=1e-5)
    ids, flags = integers(0, 2, 2, 3, dtype=torch.int32), int32([[1, 1, 1], [1, 1, 0]])
    tables = [normal(5, 8), normal(4, 8), normal(2, 8), normal(8), normal(8)]
    yield fused("EmbedLayerNormalization", ids + 2, ids, *tables, flags, results=3)
    yield fused("EmbedLayerNormalization", ids + 2, ids, *tables, None, ids + 1, results=2)
    for mix in mixes(transA=[0, 1], transB=[0, 1], transBatchA=[0, 1], transBatchB=[0, 1]):
        yield fused("FusedMatMul", normal(2, 2, 2, 2), normal(2, 2, 2, 2), alpha=0.5, **mix)
    yield fused("TransposeMatMul", normal(3, 2), normal(3, 4), transA=1)
    yield fused("FusedGemm", normal(2, 3), normal(3, 4), normal(4), activation="LeakyRelu", activation_alpha=0.2)
    for name, parameters in [
        ("Relu", {}),
        *((name, {"activation_params": [0.1, 0.6]}) for name in ["Clip", "HardSigmoid"]),
    ]:
        inputs = [normal(2, 2, 4, 4), normal(3, 2, 3, 3), normal(3), normal(2, 3, 2, 2)]
        yield fused("FusedConv", *inputs, activation=name, **parameters)
    masks = [None, flags, int32([3, 2]), int32([[[1, 0, 1]] * 3] * 2)]
    for mask, causal in itertools.product(masks, [0, 1]):
        yield fused("Attention", x, normal(8, 24) / 3, normal(24), mask, unidirectional=causal, **heads)
        yield fused(
            "MultiHeadAttention", x, normal(2, 3, 8), normal(2, 3, 4), normal(20), mask, unidirectional=causal, **heads
        )
    yield fused("Attention", x, normal(8, 24) / 3, normal(24), int32([3, 3, 1, 2]), **heads)
    yield fused(
        "Attention", x, normal(8, 12), normal(12), None, None, normal(1, 2, 3, 3), qkv_hidden_sizes=[2, 2, 8], **heads
    )
    yield fused(
        "Attention", x, normal(8, 24) / 3, normal(24), None, normal(2, 2, 2, 2, 4), unidirectional=1, results=2, **heads
    )
    past = [normal(2, 2, 2, 4), normal(2, 2, 2, 4)]
    for causal in [0, 1]:
        inputs = [x, normal(2, 3, 8), normal(2, 3, 8), None, None, normal(2, 1, 3, 5), *past]
        yield fused("MultiHeadAttention", *inputs, unidirectional=causal, scale=0.3, results=3, **heads)
        yield case(
            "Attention",
            23,
            x,
            normal(2, 3, 4),
            normal(2, 3, 4),
            normal(3, 3),
            q_num_heads=2,
            kv_num_heads=1,
            is_causal=causal,
            softcap=2.0 * causal,
        )
    yield fused("MultiHeadAttention", x, normal(2, 5, 8), normal(2, 5, 8), **heads)
    yield fused("MultiHeadAttention", x, normal(2, 2, 5, 4), normal(2, 2, 5, 4), normal(24), **heads)
    for interleaved in [0, 1]:
        tables = [normal(6, 2), normal(6, 2)]
        yield fused("RotaryEmbedding", x, integers(0, 6, 2, 3), *tables, interleaved=interleaved)
        yield fused("RotaryEmbedding", x, [2], *tables, interleaved=interleaved, num_heads=1, rotary_embedding_dim=4)
        yield case("RotaryEmbedding", 23, x, *tables, integers(0, 6, 2, 3), interleaved=interleaved, **heads)
    for mix in mixes(do_rotary=[0, 1], local_window_size=[-1, 2], softcap=[0.0, 2.0]):
        tables = [fraction(8, 8), fraction(8, 8)] * mix["do_rotary"]
        prompt = [normal(2, 4, 32), normal(2, 4, 16), normal(2, 4, 16), None, None, int32([3, 3]), int32(4)]
        step = [normal(2, 1, 64), None, None, normal(2, 1, 4, 16), normal(2, 1, 4, 16), int32([4, 2]), int32(5)]
        yield from (
            fused("GroupQueryAttention", *inputs, *tables, results=3, kv_num_heads=1, **heads, **mix)
            for inputs in [prompt, step]
        )


def classical():
    x = normal(4, 3)
    linear = {"coefficients": normal(6).tolist(), "intercepts": [0.5, -1.0], "domain": ML}
    for transform in ["NONE", "SOFTMAX", "LOGISTIC"]:
        yield case("LinearRegressor", 1, x, targets=2, post_transform=transform, **linear)
        yield case("LinearClassifier", 1, x, classlabels_ints=[7, 3], post_transform=transform, results=2, **linear)
    yield case("Scaler", 1, x, offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0], domain=ML)
    yield from (case("Normalizer", 1, x, norm=norm, domain=ML) for norm in ["MAX", "L1", "L2"])
    yield case("Binarizer", 1, x, threshold=0.2, domain=ML)
    yield case(
        "Imputer",
        1,
        x.masked_fill(x > 0.5, torch.nan),
        imputed_value_floats=[1.0, 2.0, 3.0],
        replaced_value_float=torch.nan,
        domain=ML,
    )
    yield case("ArrayFeatureExtractor", 1, x, [2, 0], domain=ML)


def quantized():
    def unsigned(*shape):
        return integers(0, 256, *shape, dtype=torch.uint8)

    def signed(*shape):
        # Seven bits: on processors without VNNI, onnxruntime saturates the products of larger ones.
        return integers(-64, 64, *shape, dtype=torch.int8)

    def scaled(codes, scale=0.02):
        return codes, torch.tensor(scale), torch.tensor(3 if codes.dtype == torch.int8 else 120, dtype=codes.dtype)

    out, wide = scaled(unsigned(), 0.0313)[1:], scaled(unsigned(), 0.1013)[1:]
    yield case("QuantizeLinear", 10, 4 * normal(2, 9), *out)
    yield case("QuantizeLinear", 13, normal(2, 3, 4), fraction(3) / 50, signed(3), axis=-2)
    yield case("QuantizeLinear", 21, normal(3, 5), fraction(3, 3) / 50, signed(3, 3), block_size=2)
    yield case("DequantizeLinear", 13, signed(3, 4), fraction(3), signed(3), axis=0)
    yield case("DequantizeLinear", 10, integers(-(10**6), 10**6, 5, dtype=torch.int32), 0.001)
    yield from (case("DynamicQuantizeLinear", 11, x, results=3) for x in [normal(3, 4), fraction(5), torch.zeros(3)])
    yield case("MatMulInteger", 10, unsigned(2, 3, 3000), signed(3000, 4), out[1], signed(4))
    yield case("ConvInteger", 10, unsigned(2, 2, 5, 5), unsigned(3, 2, 2, 2), out[1], out[1], auto_pad="SAME_UPPER")
    yield case("QLinearMatMul", 10, *scaled(unsigned(3, 5)), signed(5, 4), fraction(4) / 50, signed(4) * 0, *out)
    kernel = [signed(4, 1, 3, 3), fraction(4) / 50, signed(4) * 0]
    bias = integers(-999, 999, 4, dtype=torch.int32)
    yield case("QLinearConv", 10, *scaled(unsigned(2, 2, 5, 5)), *kernel, *out, bias, group=2, pads=[1, 0, 1, 2])
    image = scaled(unsigned(2, 3, 4, 4))
    yield fused("QuantizeLinear", normal(2, 9), *out)
    yield fused("DequantizeLinear", *image)
    yield from (fused(name, *image, *scaled(unsigned(4), 0.013), *out) for name in ["QLinearAdd", "QLinearMul"])
    yield from (fused(name, *image, *out) for name in ["QLinearSigmoid", "QLinearLeakyRelu"])
    yield fused("QLinearSoftmax", *image, 1 / 256, out[1] * 0, opset=13, axis=1)
    for last in [0, 1]:
        yield fused("QLinearGlobalAveragePool", *image, *out, channels_last=last)
        yield fused("QLinearAveragePool", *image, *out, channels_last=last, kernel_shape=[2, 2], pads=[1, 0, 0, 1])
    yield fused("QLinearConcat", *out, *image, *scaled(unsigned(2, 1, 4, 4), 0.05), axis=1)
    yield fused("QLinearWhere", normal(4) > 0, *image, *scaled(unsigned(4), 0.05), *out)
    for result in [(), wide]:
        yield fused(
            "QGemm", *scaled(unsigned(3, 5)), signed(4, 5), fraction(4) / 50, signed(4) * 0, bias, *result, transB=1
        )
    yield fused(
        "MatMulIntegerToFloat", unsigned(2, 3, 5), signed(5, 4), 0.02, fraction(4) / 50, out[1], signed(4), normal(4)
    )
    yield fused("DynamicQuantizeMatMul", normal(2, 3, 5), signed(5, 4), [0.02], signed(1), normal(4))
    yield fused(
        "QAttention", unsigned(2, 3, 8), signed(8, 24), normal(24), 0.01, 0.01, int32([3, 2]), out[1], num_heads=2
    )
    for shape in [(2,), (2, 8)]:
        grid, weights = [fraction(*shape) / 30, signed(*shape) * 0], [signed(2, 3, 8), signed(2, 2, 8), normal(2, 16)]
        inputs = [normal(4, 2, 3), *weights, None, None, None, None, *grid, *grid]
        yield fused("DynamicQuantizeLSTM", *inputs, hidden_size=2, direction="bidirectional", results=3)
    ids, tables = (
        int32([[0, 1, 1], [1, 0, 0]]),
        [unsigned(4, 8), unsigned(3, 8), unsigned(2, 8), unsigned(8), unsigned(8)],
    )
    yield fused(
        "QEmbedLayerNormalization", ids + 1, ids, *tables, ids * 0 + 1, *fraction(5) / 50, *unsigned(5), results=2
    )
    for zeros in [None, unsigned(3, 2)]:
        yield fused(
            "MatMulNBits", normal(2, 40), unsigned(3, 3, 8), fraction(3, 3) / 9, zeros, K=40, N=3, bits=4, block_size=16
        )


def edges():
    """Empty axes, scalars, and sizes that the specification and onnxruntime read differently."""
    yield from (case("ReduceMean", 18, torch.empty(2, 0, dtype=dtype), [1]) for dtype in [torch.float32, torch.int64])
    yield from (case("NonZero", 13, value) for value in [0.0, 1.0])
    yield case("DynamicQuantizeLinear", 11, torch.empty(0, 2), results=3)
    for side in ["SAME_UPPER", "SAME_LOWER"]:
        yield case("ConvTranspose", 11, normal(1, 2, 3, 4), normal(2, 2, 1, 3), strides=[3, 2], auto_pad=side)
    for mix in mixes(mode=["linear", "cubic"], antialias=[0, 1]):
        yield case("Resize", 19, normal(1, 1, 4, 6), None, [1.0, 1.0, 0.5, 1.1], **mix)
    yield case("GridSample", 16, normal(1, 1, 4, 5), 1.5 * normal(1, 3, 3, 2), padding_mode="border")


FAMILIES = [
    elementwise,
    products,
    convolutions,
    pools,
    normalizations,
    movement,
    reductions,
    resizing,
    recurrence,
    sampling,
    transformers,
    classical,
]
FLOAT_CASES = [item for family in FAMILIES for item in family()]
QUANTIZED_CASES = list(quantized())
EDGE_CASES = list(edges())
