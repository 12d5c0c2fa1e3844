import zipfile
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import jitkit
from tests.support.conversions import Classifier, Function, assert_same, images, opened


@pytest.mark.parametrize("suffix", [".onnx", ".pt", ".pt2", ".py"])
def test_a_module_runs_in_the_targets_runtime_at_an_unseen_batch_with_its_own_names(tmp_path, suffix):
    module, path = Classifier(), tmp_path / f"model{suffix}"
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    saved = jitkit.save(module, path, images(1))

    assert module.training and saved.max_abs_diff < 1e-5
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    converted, x = opened(path), images(11)
    assert_same(converted(x), module.eval()(x))
    if suffix == ".onnx":
        proto = onnx.load(path)
        onnx.checker.check_model(proto, full_check=True)
        stored = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in proto.graph.initializer}
        assert {"BatchNormalization", "Dropout"} <= {node.op_type for node in proto.graph.node}
        assert proto.graph.input[0].name == "images"
        assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    else:
        stored = dict(converted.named_parameters())
    assert all(torch.equal(stored[name], tensor) for name, tensor in module.named_parameters())
    content = path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    for folder in (tmp_path, Path(__file__).parent, Path(torch.__file__).parent):
        assert str(folder).encode() not in content


@pytest.mark.parametrize("suffix", [".pt", ".py"])
def test_the_result_trains_exactly_like_the_original(tmp_path, suffix):
    module, x = Classifier(), images(6)
    jitkit.save(module, tmp_path / f"model{suffix}", x)
    converted = opened(tmp_path / f"model{suffix}")
    assert not converted.training
    for each in (module, converted):
        torch.manual_seed(1)
        each.train()(x).square().sum().backward()
    torch.testing.assert_close(dict(converted.state_dict()), dict(module.state_dict()))
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (converted, module)]
    torch.testing.assert_close(*gradients)


def test_torchscript_uses_long_standing_operators(tmp_path):
    def newer(self, x):
        mask = torch.ones(3, 3, dtype=torch.bool).tril(-1)
        x = F.scaled_dot_product_attention(x, x, x, mask) + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        x = F.gelu(F.rms_norm(x, (4,)), approximate="tanh")
        return F.pad(x.mT, (1, 1), mode="reflect").unflatten(1, (2, 2))

    module, x = Function(newer), torch.randn(7, 3, 4)
    jitkit.save(module, tmp_path / "model.pt", x[:1])
    assert_same(opened(tmp_path / "model.pt")(x), module(x))
    with zipfile.ZipFile(tmp_path / "model.pt") as archive:
        code, version = archive.read("archive/code/__torch__.py").decode(), archive.read("archive/version")
    assert int(version) == 3
    assert not any(word in code for word in ("scaled_dot", "rms_norm", "approximate", "torch.pad", "unflatten", "mT"))


@pytest.mark.parametrize("suffix", [".pt", ".py"])
def test_everyday_tensor_code_survives(tmp_path, suffix):
    def everyday(self, x):
        left, right = x.chunk(2, 1)
        filled = torch.zeros(x.shape[0], 6)
        filled[:, 1:5] = x
        filled[filled > 0.5] = 2
        filled[:, torch.tensor([0, 5])] += left
        values, indices = x.max(1)
        steps = torch.arange(x.shape[0])[:, None] // 2 * x
        mixed = 1 - (left - right) ** 2 / -(left * right).exp()
        return filled, values + indices, steps, mixed, (x > 0) & (x < 1), x.sum() / x.shape[0], x[x > 0], x.double()

    module, x = Function(everyday), torch.randn(7, 4)
    jitkit.save(module, tmp_path / f"model{suffix}", x[:2])
    assert_same(opened(tmp_path / f"model{suffix}")(x), module(x))


@pytest.mark.parametrize("suffix", [".pt", ".py"])
def test_tied_weights_stay_one_parameter(tmp_path, suffix):
    module = Function(
        lambda self, tokens: self.head(self.table(tokens)), table=nn.Embedding(9, 4), head=nn.Linear(4, 9)
    )
    module.head.weight = module.table.weight
    jitkit.save(module, tmp_path / f"model{suffix}", torch.tensor([[1, 2, 8]]))
    converted = opened(tmp_path / f"model{suffix}")
    assert converted.head.weight is converted.table.weight


def test_dropout_in_place_is_a_dropout_node_that_is_off(tmp_path):
    module, x = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5, inplace=True), nn.Linear(8, 2)).eval(), torch.rand(7, 4)
    jitkit.save(module, tmp_path / "model.onnx", x[:1])
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["Gemm", "Dropout", "Gemm"]
    assert_same(opened(tmp_path / "model.onnx")(x), module(x))


def test_an_old_opset_gets_what_it_can_express(tmp_path):
    layers = [nn.Upsample(scale_factor=2), nn.LayerNorm(8), nn.Hardswish(), nn.Softmax(1), nn.Dropout()]
    module = nn.Sequential(nn.Conv2d(1, 3, 1), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    jitkit.save(module, tmp_path / "old.onnx", images(1), opset=11)
    proto, x = onnx.load(tmp_path / "old.onnx"), images(7)
    assert [(entry.domain, entry.version) for entry in proto.opset_import] == [("", 11)]
    assert proto.ir_version == 6
    assert_same(opened(tmp_path / "old.onnx")(x), module(x))


def test_an_opset_that_lacks_an_operator_is_refused_by_name(tmp_path):
    with pytest.raises(jitkit.JitkitError, match="opset 13 cannot express its Trilu"):
        jitkit.save(Function(lambda self, x: x.triu()), tmp_path / "old.onnx", images(1), opset=13)
    assert not any(tmp_path.iterdir())


def test_safetensors_holds_the_state_dict(tmp_path):
    module = Classifier()
    jitkit.save(module, tmp_path / "weights.safetensors")
    stored = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    torch.testing.assert_close(stored, dict(module.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.tflite", {}, "writes no format"),
        ("model.ptl", {}, "no mobile bytecode"),
        ("model.pt", {"opset": 17}, "Leave out --opset"),
        ("model.onnx", {"opset": 7}, "opsets 11 to"),
        ("missing/model.pt", {}, "does not exist"),
    ],
)
def test_a_target_that_cannot_be_written_is_refused(tmp_path, name, options, message):
    with pytest.raises(jitkit.JitkitError, match=message):
        jitkit.save(nn.Linear(2, 2), tmp_path / name, torch.ones(1, 2), **options)


def biased_attention(self, x):
    heads = self.project(x).view(x.shape[0], 5, 2, 4).transpose(1, 2)
    bias = torch.where(x[:, None, None, :, 0] > -1, self.bias, torch.finfo(torch.float32).min)
    mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, bias)
    return mixed.transpose(1, 2).contiguous().view(x.shape[0], 5, -1)


@pytest.mark.parametrize("suffix", [".onnx", ".py"])
def test_attention_with_a_learned_bias_and_the_lowest_float_for_its_mask(tmp_path, suffix):
    module = Function(biased_attention, project=nn.Linear(8, 8), bias=nn.Parameter(torch.randn(1, 2, 5, 5)))
    path, x = jitkit.save(module, tmp_path / f"model{suffix}", torch.rand(1, 5, 8)).path, torch.rand(7, 5, 8)
    assert_same(opened(path)(x), module(x))


@pytest.mark.parametrize("suffix", [".onnx", ".pt"])
@pytest.mark.parametrize("as_floats", [False, True])
def test_a_query_that_may_attend_to_nothing_gives_zeros(tmp_path, suffix, as_floats):
    def attend(self, x, kept):
        mask = kept[:, None, None] & torch.ones(4, 4, dtype=torch.bool).tril()
        mask = torch.where(mask, 0.0, -torch.inf) if as_floats else mask
        return nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    module, x, left_padded = Function(attend), torch.randn(4, 2, 4, 3), torch.ones(4, 4, dtype=torch.bool).triu()
    path = jitkit.save(module, tmp_path / f"model{suffix}", (x[:1], left_padded[:1])).path
    assert_same(opened(path)(x, left_padded), module(x, left_padded))
