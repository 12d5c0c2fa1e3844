"""Small models and data for the toolkit's tests, with plain PyTorch twins to compare with."""

import json
from pathlib import Path

import numpy as np
import onnx
import torch
from click.testing import CliRunner
from onnx import numpy_helper, parser
from torch import nn

import jitkit
from jitkit.cli import program

DEMO = Path(jitkit.__file__).parent / "demo"
DIGITS = DEMO / "digits.pt"
STORED_SETTINGS = {"epochs": 2, "batch_size": 16, "lr": 0.01, "schedule": "cosine", "normalize": "mnist"}
"""The run that wrote the checkpoint in fixtures/stored."""


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(*self.block(1, 16), *self.block(16, 32))
        self.dropout = nn.Dropout(0.2)
        self.fc = nn.Linear(32 * 7 * 7, 10)

    @staticmethod
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    def forward(self, x):
        return self.fc(self.dropout(self.features(x).flatten(1)))


def digits_twin():
    """The module that the demo's model was traced from, with the same weights."""
    twin = Digits().eval()
    twin.load_state_dict(jitkit.load(DIGITS).state_dict())
    return twin


def onnx_file(path, text, opset=17, **weights):
    """`text` is a graph in ONNX's own syntax. A weight is an array, or the shape of a random one."""
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]>\n{text}')
    random = np.random.default_rng(0)
    for name, value in weights.items():
        array = random.normal(0, 0.3, value).astype(np.float32) if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


def mlp_file(path, outputs=4, ending="Identity", batch="N"):
    """Takes 8 x 8 images, flat."""
    text = f"""mlp (float[{batch}, 64] x) => (float[{batch}, {outputs}] y) {{
        a = Gemm<transB = 1>(x, w1, b1)
        h = Relu(a)
        m = MatMul(h, w2)
        z = Add(m, b2)
        y = {ending}(z)
    }}"""
    return onnx_file(path, text, w1=(16, 64), b1=(16,), w2=(16, outputs), b2=(outputs,))


def mlp_twin(weights, x):
    """The logits of `mlp_file`."""
    return torch.relu(x.flatten(1) @ weights["w1"].T + weights["b1"]) @ weights["w2"] + weights["b2"]


def bars(count, classes=4, side=8, seed=0):
    """Noisy images in which a bright row tells the class, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    images = torch.randint(100, (count, 1, side, side), generator=generator, dtype=torch.uint8)
    images[torch.arange(count), 0, labels * side // classes] += 155
    return images, labels


def bars_file(path, count=120, classes=4, side=8, names=None):
    arrays = {}
    for split, size, seed in (("train", count, 0), ("test", 40, 1)):
        images, labels = bars(size, classes, side, seed)
        arrays |= {f"x_{split}": images[:, 0].numpy(), f"y_{split}": np.array(names or range(classes))[labels.numpy()]}
    np.savez(path, **arrays)
    return path


def bars_split(count=96, classes=4, side=8):
    return jitkit.from_arrays(*bars(count, classes, side))


def weights_of(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def changed(model, before):
    return {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}


def run(*arguments):
    return CliRunner().invoke(program, [str(argument) for argument in arguments], catch_exceptions=False)


def run_json(*arguments, status=0):
    result = run(*arguments, "--json")
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)
