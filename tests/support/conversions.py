"""Small modules, and each format's own runtime, for the tests of conversion."""

import runpy
import warnings

import onnxruntime
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import jitkit

HAS_JIT = hasattr(getattr(torch, "jit", None), "load")


class Function(nn.Module):
    """`function(self, *inputs)` as a module with these members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.5) if self.training else x


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, inner, 1), nn.ReLU(), nn.Conv2d(inner, 4, 1, bias=False))
        self.path = DropPath()

    def forward(self, x):
        return x + self.path(self.body(x))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.blocks = nn.ModuleList([Block(5), Block(6)])
        self.dropout = nn.Dropout(0.25)
        self.fc = nn.Linear(64, 3)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, images):
        x = self.norm(self.conv(images))
        for block in self.blocks:
            x = block(x)
        return self.fc(self.dropout(x.view(x.shape[0], -1)))


def images(batch):
    return torch.randn(batch, 1, 4, 4)


def opened(path):
    """The file in the runtime that its users have; TorchScript in jitkit's reader where torch has none."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(*inputs):
            values = [torch.as_tensor(leaf).numpy() for leaf in tree_leaves(inputs)]
            feed = dict(zip((given.name for given in session.get_inputs()), values, strict=True))
            outputs = tuple(map(torch.from_numpy, session.run(None, feed)))
            return outputs[0] if len(outputs) == 1 else outputs

        return run
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    if path.suffix == ".py":
        return runpy.run_path(str(path))["load"]()
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.load(path) if HAS_JIT else jitkit.load(path)


def assert_same(actual, expected):
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=1e-4, atol=1e-5)
