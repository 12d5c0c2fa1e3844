import sys

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import prune

import jitkit
from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.reader import read
from jitkit_converters.onnx.runtime import Session
from jitkit_converters.onnx.values import intermediates, value_names
from tests.support.onnx_samples import assert_equals_onnxruntime, model_from, take_step, write_model, written

IF = """g (float[n,4] x, bool c) => (float[n,4] y) {
    h = MatMul(x, w)
    y = If(c) <then_branch = a () => (float[n,4] r) <float[4] k = {1, 2, 3, 4}> { r = Mul(h, k) },
               else_branch = b () => (float[n,4] r) <float[4] k = {5, 6, 7, 9}> { r = Add(h, k) }> }"""
LOOP = """g (float[n,4] x, int64 rounds) => (float[n,4] y, float[?,2,4] steps) {
    y, steps = Loop(rounds, , x) <body = b (int64 i, bool c, float[2,4] s) => (bool d, float[2,4] t, float[2,4] u) {
        d = Identity(c) h = MatMul(s, w) t = Tanh(h) f = Cast<to=1>(i) u = Mul(t, f) }> }"""
SCAN = """g (float[2,3,4] x, float[2,4] start) => (float[2,4] y, float[2,3,4] steps) {
    y, steps = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-2], scan_output_directions = [1],
        body = b (float[2,4] s, float[2,4] e) => (float[2,4] t, float[2,4] u) {
            h = MatMul(s, w) t = Add(h, e) u = Neg(t) }> }"""
FUNCTIONS = """g (float[n,4] x) => (float[n,4] y) { h = local.Block<slope = 0.5>(x, w) y = local.Block(h, w) }
    <domain: "local", opset_import: ["": 17, "local": 1]>
    Block <slope: float = 0.25> (a, w) => (out) { h = local.Dense(a, w) out = LeakyRelu<alpha: float = @slope>(h) }
    <domain: "local", opset_import: ["": 17]>
    Dense (a, w) => (out) { b = Constant<value = float[4] {1, 2, 3, 5}>() h = MatMul(a, w) out = Add(h, b) }"""


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        (LOOP, (torch.ones(2, 4), torch.tensor(3))),
        (SCAN, (torch.arange(24.0).reshape(2, 3, 4) / 9, torch.ones(2, 4))),
        (FUNCTIONS, (torch.arange(8.0).reshape(2, 4) - 4,)),
    ],
    ids=["loop", "scan", "functions"],
)
def test_weights_inside_bodies_train_and_are_saved(tmp_path, text, inputs):
    path = write_model(tmp_path, text, {"w": (4, 4)})
    loaded = read(path)
    assert_equals_onnxruntime(loaded.module, path, *inputs)
    take_step(loaded.module, *inputs)
    assert_equals_onnxruntime(loaded.module, written(loaded, tmp_path), *inputs)


def test_branches_keep_weights_of_the_same_name_apart(tmp_path):
    loaded, x = read(write_model(tmp_path, IF, {"w": (4, 4)})), torch.randn(2, 4)
    assert sorted(loaded.module.state_dict()) == ["k", "k@2", "w"]
    take_step(_Both(loaded.module), x)
    for condition in (True, False):
        assert_equals_onnxruntime(loaded.module, written(loaded, tmp_path), x, torch.tensor(condition))


class _Both(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x, True) + self.inner(x=x, c=False)


def test_a_loop_of_no_rounds_gives_empty_steps(tmp_path):
    path = write_model(tmp_path, LOOP, {"w": (4, 4)})
    assert_equals_onnxruntime(read(path).module, path, torch.ones(2, 4), torch.tensor(0))


def test_inputs_go_by_name_at_any_batch_size(tmp_path):
    text = """g (float[1,2] "input.1", float[1,2] "class", optional(float[1]) extra) => (float[1,2] y) {
        d = Sub("input.1", "class") y = Reshape(d, shape) }"""
    model = jitkit.load(write_model(tmp_path, text, {"shape": [1, 2]}))
    a, b = torch.randn(2, 3, 2)
    torch.testing.assert_close(model(class_1=b, input_1=a), a - b)


def test_nodes_may_be_in_any_order(tmp_path):
    path = write_model(tmp_path, "g (float[n] x) => (float[n] y) { y = Neg(b) b = Exp(a) a = Abs(x) }")
    assert_equals_onnxruntime(read(path).module, path, torch.randn(3))


def test_20000_nodes_need_no_recursion(tmp_path):
    model = model_from("g (float[n] v0) => (float[n] v20000) { }", {"one": np.float32(1)})
    model.graph.node.extend(onnx.helper.make_node("Add", [f"v{i}", "one"], [f"v{i + 1}"]) for i in range(20_000))
    onnx.save(model, tmp_path / "long.onnx")
    assert sys.getrecursionlimit() < 20_000
    assert read(tmp_path / "long.onnx").module(torch.zeros(2)).tolist() == [20_000] * 2


def test_errors_name_the_node_also_inside_a_body(tmp_path):
    module = read(write_model(tmp_path, LOOP.replace("h = MatMul", "[inner] h = MatMul"), {"w": (4, 4)})).module
    with pytest.raises(JitkitError, match=r"(?s)MatMul node 'inner'.*float32 \[2, 5\]"):
        module(torch.ones(2, 5), 1)
    with pytest.raises(JitkitError, match=r"takes the inputs \['x', 'rounds'\]"):
        module(torch.ones(2, 4))


SIZES = {"zero": 0, "one": 1, "first": [0], "last": [-1], "far": [99], "minus": -2, "ones": [1, 1, 1]}
ARITHMETIC = """g (float[a,b,c] x) => (int64[?] y, float[?,?] z) {
    s = Shape(x) n = Gather(s, zero) m = Gather(s, one) d = Sub(n, m) q = Div(d, minus) r = Mod(d, minus)
    qs = Unsqueeze(q, first) rs = Unsqueeze(r, first) e = Equal(s, ones) w = Where(e, rs, s) p = ReduceProd(s)
    far_back = Neg(far) back = Slice(s, last, far_back, first, last) big = Max(s, qs) count = Size(x)
    counts = Reshape(count, last) down = Range(n, minus, minus)
    y = Concat<axis=0>(qs, rs, w, p, back, big, counts, down)
    tail = Slice(s, last, far) shape = Concat<axis=0>(last, tail) z = Reshape(x, shape) }"""


def test_arithmetic_on_shapes_equals_onnxruntime(tmp_path):
    path = write_model(tmp_path, ARITHMETIC, SIZES)
    module = read(path).module

    @settings(max_examples=30, derandomize=True, deadline=None)
    @given(st.tuples(*[st.integers(1, 6)] * 3))
    def check(shape):
        assert_equals_onnxruntime(module, path, torch.randn(shape))

    check()


def test_torch_export_keeps_a_computed_batch_axis_free(tmp_path):
    text = """g (float[n,2,2] x) => (float[n,3] y) { s = Shape(x) n = Gather(s, zero) u = Unsqueeze(n, first)
        t = Concat<axis=0>(u, last) h = Reshape(x, t) y = MatMul(h, w) }"""
    path = write_model(tmp_path, text, {**SIZES, "w": (4, 3)})
    shapes = ({0: torch.export.Dim("n")},)
    program = torch.export.export(read(path).module, (torch.randn(2, 2, 2),), dynamic_shapes=shapes)
    assert_equals_onnxruntime(program.module(), path, torch.randn(7, 2, 2))


NUMBERS = {
    name: np.float32(value) for name, value in {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5, "nil": 0}.items()
}
NORM = """m = ReduceMean<axes=[AXIS]>(x) c = Sub(x, m) p = Pow(c, two) v = ReduceMean<axes=[AXIS]>(p) e = Add(v, half)
    s = Sqrt(e) n = Div(c, s) g = Mul(n, w) y = Add(g, b)"""
GELU = "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
ATTENTION = (
    "k = Transpose<perm=[0,1,3,2]>(x) p = MatMul(x, k) d = Div(p, two) a = Add(d, b) s = Softmax(a) y = MatMul(s, x)"
)


@pytest.mark.parametrize(
    ("body", "bias", "kernel", "fused"),
    [
        (NORM.replace("AXIS", "-1"), (4,), "standardize", True),
        (NORM.replace("AXIS", "-1"), (3, 1, 1), "standardize", True),
        (NORM.replace("AXIS", "1"), (4,), "standardize", False),
        (GELU, (), "gelu", True),
        (GELU.replace("x, root", "x, two"), (), "gelu", False),
        (GELU.replace("x, a", "d, a"), (), "gelu", False),
        ("s = Sigmoid(x) y = Mul(s, x)", (), "swish", True),
        (ATTENTION, (4, 4), "attend", True),
        (ATTENTION, (4,), "attend", True),
        (ATTENTION.replace("Softmax", "Softmax<axis=2>"), (4, 4), "attend", False),
        ("h = MatMul(x, b) y = Add(h, w)", (4, 4), "linear", True),
        ("h = MatMul(x, b) y = Add(h, w)", (3, 4, 4), "linear", True),
    ],
)
def test_fused_kernels_replace_only_what_they_equal(tmp_path, body, bias, kernel, fused):
    text = f"g (float[n,3,4,4] x) => (float[n,3,4,4] y) {{ {body} }}"
    path = write_model(tmp_path, text, {**NUMBERS, "w": (4,), "b": bias})
    loaded = read(path)
    assert (f"= {kernel}(" in loaded.source_file.code(loaded.module)) == fused
    assert_equals_onnxruntime(loaded.module, path, torch.randn(2, 3, 4, 4))


@pytest.mark.parametrize("ending", ["y = MatMul(z, x)", "y = Add(z, x)"])
def test_a_row_that_is_masked_out_gives_no_nan_gradient(tmp_path, ending):
    body = ATTENTION.replace("y = MatMul(s, x)", f"bad = IsNaN(s) z = Where(bad, nil, s) {ending}")
    mask = np.triu(np.full((4, 4), -np.inf, "f"))
    path = write_model(tmp_path, f"g (float[n,3,4,4] x) => (float[n,3,4,4] y) {{ {body} }}", {**NUMBERS, "b": mask})
    module, x = read(path).module, torch.randn(2, 3, 4, 4, requires_grad=True)
    assert_equals_onnxruntime(module, path, x)
    module(x).square().sum().backward()
    assert x.grad.isfinite().all()


def test_every_inner_value_equals_onnxruntimes(fixtures):
    path = fixtures / "onnx/patch_attention_legacy.onnx"
    loaded, x = read(path), torch.randn(1, 3, 8, 8)
    names = list(value_names(loaded))
    values = intermediates(loaded, names)(x)
    assert len(names) > 30
    torch.testing.assert_close(tuple(values.values()), Session(path, optimize=False, outputs=names)(x))


def test_gradients_reach_inner_values(tmp_path):
    text = "g (float[n,4] x) => (float[n,2] y) { features = Relu(x) y = MatMul(features, w) }"
    loaded = read(write_model(tmp_path, text, {"w": (4, 2)}, side_file="side"))
    values = intermediates(loaded, ["features", "y"])(torch.randn(1, 4, requires_grad=True))
    (gradient,) = torch.autograd.grad(values["y"][0, 1], values["features"])
    torch.testing.assert_close(gradient[0], loaded.module.w[:, 1])
    assert Session(tmp_path / "model.onnx", outputs=["features", "y"])(torch.ones(1, 4))[0].tolist() == [[1] * 4]
    with pytest.raises(JitkitError, match=r"no value named 'feature'.*features"):
        intermediates(loaded, ["feature"])


def test_hooks_and_replaced_submodules_run_or_are_refused(tmp_path):
    path = write_model(tmp_path, 'g (float[n,4] x) => (float[n,2] y) { y = MatMul(x, "fc.w") }', {"fc.w": (4, 2)})
    module, x = read(path).module, torch.randn(3, 4)
    prune.l1_unstructured(module.fc, "w", 0.5)
    module.fc.w_orig.data *= 2
    torch.testing.assert_close(module(x), x @ (module.fc.w_orig * module.fc.w_mask))
    with module.fc.register_forward_hook(print), pytest.raises(JitkitError, match="fc has a hook"):
        module(x)
    module.fc = torch.nn.Linear(4, 2)
    with pytest.raises(JitkitError, match="fc has been replaced"):
        module(x)


def test_the_phase_of_silence_is_zero(tmp_path):
    path = write_model(tmp_path, "g (float[n] a, float[n] b) => (float[n] y) { r = Div(a, b) y = Atan(r) }")
    phases = read(path).module(torch.tensor([0.0, 1, 1]), torch.tensor([0.0, 0, -1]))
    torch.testing.assert_close(phases, torch.tensor([0, torch.pi / 2, -torch.pi / 4]))
