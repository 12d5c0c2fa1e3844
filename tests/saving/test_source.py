import ast

import pytest
import safetensors.torch
import torch
from torch import nn

import jitkit
from tests.support.conversions import Classifier, Function, assert_same, images, opened


def test_the_tree_the_stock_layers_and_shared_classes_come_back(tmp_path):
    module = Classifier()
    jitkit.save(module, tmp_path / "model.py", images(1))
    text = (tmp_path / "model.py").read_text()
    assert repr(opened(tmp_path / "model.py")) == repr(module)
    assert [node.name for node in ast.parse(text).body if isinstance(node, ast.ClassDef)] == [
        "DropPath",
        "Block",
        "Classifier",
    ]
    assert "for layer in self.blocks:" in text
    assert "jitkit" not in text and "torch.ops" not in text


def test_a_sequential_of_stock_layers_is_written_as_one(tmp_path):
    layers = [nn.ConvTranspose2d(1, 4, 2, 2), nn.GroupNorm(2, 4), nn.PReLU(4), nn.Upsample(scale_factor=2.0)]
    layers += [nn.Dropout2d(0.1), nn.MaxPool2d(3, 2, 1), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.LeakyReLU(0.1)]
    module = nn.Sequential(*layers, nn.LayerNorm(4, eps=1e-3), nn.GELU(), nn.Softmax(1))
    jitkit.save(module, tmp_path / "model.py", images(1))
    converted = opened(tmp_path / "model.py")
    assert isinstance(converted, nn.Sequential)
    assert list(map(type, converted)) == list(map(type, module))


def test_recurrent_and_attention_layers_are_recognised(tmp_path):
    def run(self, x):
        x = self.encoder(self.lstm(x)[0])
        return self.attention(x[:, :2], x, x)[0]

    members = {
        "lstm": nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.2),
        "encoder": nn.TransformerEncoderLayer(8, 2, 6, batch_first=True, norm_first=True),
        "attention": nn.MultiheadAttention(8, 4, dropout=0.3, batch_first=True),
    }
    module, x = Function(run, **members).eval(), torch.randn(7, 5, 3)
    jitkit.save(module, tmp_path / "model.py", x[:1])
    converted = opened(tmp_path / "model.py")
    assert repr(converted) == repr(module)
    assert (converted.attention.num_heads, converted.attention.dropout, converted.encoder.norm_first) == (4, 0.3, True)
    assert_same(converted(x), module(x))


def test_a_layer_that_only_resembles_a_stock_one_keeps_its_own_code(tmp_path):
    class Linear(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    module, x = nn.Sequential(Linear(3, 2), nn.Linear(2, 2)), torch.randn(7, 3)
    jitkit.save(module, tmp_path / "model.py", x)
    converted = opened(tmp_path / "model.py")
    assert [isinstance(layer, nn.Linear) for layer in converted] == [False, True]
    assert_same(converted(x), module(x))


def test_constants_are_kept_but_stay_out_of_the_state_dict(tmp_path):
    module = Function(lambda self, x: self.fc(x * self.table) + torch.tensor([0.1, 2]), table=torch.randn(40))
    module.fc, x = nn.Linear(40, 2), torch.randn(7, 40)
    jitkit.save(module, tmp_path / "model.py", x)
    converted = opened(tmp_path / "model.py")
    assert list(converted.state_dict()) == ["fc.weight", "fc.bias"]
    assert_same(converted(x), module(x))


def test_someone_elses_safetensors_file_is_not_replaced(tmp_path):
    safetensors.torch.save_file({"precious": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(jitkit.JitkitError, match="would replace"):
        jitkit.save(nn.Linear(2, 2), tmp_path / "model.py", torch.ones(1, 2))
    assert list(safetensors.torch.load_file(tmp_path / "model.safetensors")) == ["precious"]


def test_weights_saved_alone_are_replaced_only_by_the_same_weights(tmp_path):
    tuned = nn.Linear(2, 2)
    jitkit.save(tuned, tmp_path / "model.safetensors")
    with pytest.raises(jitkit.JitkitError, match="would replace"):
        jitkit.save(nn.Linear(2, 2), tmp_path / "model.py", torch.ones(1, 2))
    jitkit.save(tuned, tmp_path / "model.py", torch.ones(1, 2))
    assert torch.equal(opened(tmp_path / "model.py").weight, tuned.weight)


def test_a_layer_without_settings_may_have_a_long_name(tmp_path):
    name, x = "a" * 130, torch.randn(3, 2)
    jitkit.save(Function(lambda self, x: getattr(self, name)(x) + 1, **{name: nn.Tanh()}), tmp_path / "model.py", x)
    assert_same(opened(tmp_path / "model.py")(x), x.tanh() + 1)
