import onnx
import pytest
import torch

from jitkit_converters.errors import JitkitError, UnsupportedError
from jitkit_converters.onnx.description import describe
from jitkit_converters.onnx.reader import read
from tests.support import onnx_fuzzing
from tests.support.onnx_samples import model_from, write_model


def graph(body):
    return f"g (float[1,1,4] x) => (float[?] y) {{ {body} }}"


def test_everything_missing_is_listed_at_once(tmp_path):
    body = """a = Frobnicate(x) b = acme.Widget(a) c = Relu<sparkle = 1>(b) [padding] d = Pad<mode = "mirror">(c, p)
        y = If(d) <then_branch = t () => (float r) { r = Twiddle(d) },
            else_branch = e () => (float r) { r = Abs(d) }>"""
    path = write_model(tmp_path, graph(body), {"p": [0] * 6})
    with pytest.raises(UnsupportedError, match="mode='mirror', first in Pad node 'padding'") as refusal:
        read(path)
    assert [item.split()[0] for item in refusal.value.missing] == [
        "Frobnicate",
        "acme.Widget",
        "Relu",
        "Pad",
        "Twiddle",
    ]
    description = describe(path)
    assert description.operators["Twiddle"] == 1 and description.signature.inputs[0].shape == (1, 1, 4)
    assert [(item.name, item.dtype, item.shape) for item in description.tensors] == [("p", "int64", (6,))]


@pytest.mark.parametrize("element", ["string", "int4"])
def test_inputs_that_torch_has_no_type_for_are_refused(tmp_path, element):
    with pytest.raises(UnsupportedError, match=f"the input 'x' of type {element}"):
        read(write_model(tmp_path, f"g ({element}[2] x) => (int64[1] y) {{ y = Shape(x) }}"))


def test_an_opset_from_the_future_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="opset 999"):
        read(write_model(tmp_path, graph("y = Relu(x)"), opset=999))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, absent)", "nothing in it makes the value 'absent' for Add node"),
        ("z = Relu(x)", "nothing in it makes the value 'y'"),
        ("a = Relu(y) y = Relu(a)", "cycle"),
        ("y = Relu(x) y = Abs(x)", "two values are named 'y'"),
        ("y = Loop(x)", "has the attributes"),
    ],
)
def test_a_broken_graph_is_explained(tmp_path, body, message):
    with pytest.raises(JitkitError, match=rf"model\.onnx is a damaged ONNX file: .*{message}"):
        read(write_model(tmp_path, graph(body)))


@pytest.mark.parametrize("shape", [[5], [2**40, 2**20], [-4]])
def test_a_declared_size_is_checked_before_anything_is_allocated(tmp_path, shape):
    model = model_from(graph("y = Add(x, w)"), {"w": (4,)})
    model.graph.initializer[0].dims[:] = shape
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(JitkitError, match="the tensor 'w'"):
        read(tmp_path / "model.onnx")


def with_sparse_tensor(folder, size):
    model = model_from(graph("y = Add(x, w)"))
    values, indices = onnx.helper.make_tensor("w", 1, [1], [5]), onnx.helper.make_tensor("", 7, [1], [2])
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [size]))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def test_a_sparse_tensor_is_a_constant_of_limited_size(tmp_path):
    module = read(with_sparse_tensor(tmp_path, 4)).module
    assert module(torch.ones(1, 1, 4)).tolist() == [[[1, 1, 6, 1]]] and not list(module.parameters())
    with pytest.raises(JitkitError, match="sparse tensors have more than"):
        read(with_sparse_tensor(tmp_path, 2**40))


def test_a_huge_constant_is_not_computed_at_load(tmp_path):
    path = write_model(tmp_path, graph("z = ConstantOfShape(s) y = Add(x, z)"), {"s": [2**20, 2**20, 4]})
    assert sum(buffer.numel() for buffer in read(path).module.buffers()) < 10


def test_a_file_cut_anywhere_is_refused(tmp_path):
    data = model_from(graph("y = Add(x, w)"), {"w": (4,)})
    del data.opset_import[1:]
    for length in range(data.ByteSize()):
        (tmp_path / "cut.onnx").write_bytes(data.SerializeToString()[:length])
        with pytest.raises(JitkitError, match=r"cut\.onnx is a damaged"):
            read(tmp_path / "cut.onnx")


def function(name, body):
    return f'<domain: "local", opset_import: ["": 17, "local": 1]> {name} (x) => (y) {{ {body} }}\n'


def test_a_function_that_calls_itself_is_refused(tmp_path):
    with pytest.raises(JitkitError, match="nest more than 32 deep"):
        read(write_model(tmp_path, graph("y = local.F(x)") + function("F", "y = local.F(x)")))


def test_functions_that_double_at_each_level_are_refused(tmp_path):
    levels = [function(f"F{i}", f"a = local.F{i + 1}(x) y = local.F{i + 1}(a)") for i in range(30)]
    with pytest.raises(JitkitError, match="expand to more than"):
        read(write_model(tmp_path, graph("y = local.F0(x)") + "".join(levels) + function("F30", "y = Relu(x)")))


def test_random_damage_gives_a_result_or_a_refusal(tmp_path):
    assert {onnx_fuzzing.try_one(seed, tmp_path) for seed in range(150)} == {True, False}
