"""Random TorchScript programs that index, reduce and reshape along any axis, and their comparison with torch.jit."""

import random
import warnings
from contextlib import suppress

import torch
from torch import nn

import jitkit

KINDS = ("scripted", "traced", "frozen script", "frozen trace")
STEPS = """x.select({a}, 0) | x.select({a}, -1) | x.narrow({a}, 0, 1) | x[0] | x[:1] | x[:2] | x[1:] | x[0].unsqueeze(0)
x.sum({a}) | x.mean({a}, keepdim=True) | x.amax({a}) | x - x.mean() | x - x.mean({a}, keepdim=True) | x.cumsum({a})
x.softmax({a}) | x.flip({a}) | x.roll(1, {a}) | x - x[0] | x.reshape(1, -1) | x.reshape(1, 1, -1) | x.reshape(-1)
x.reshape(-1, 1) | x.reshape(2, -1) | x.reshape(-1, 2) | x.reshape(x.size(0), -1) | x.reshape({shape}) | x.flatten()
x.reshape(1, -1).cumsum(1).reshape(x.shape) | x.squeeze() | x.squeeze({a}) | x.unsqueeze({a}) | x.transpose(0, {a})
torch.stack([x]) | torch.cat([x, x], {a}) | x.unbind({a})[0] | x.chunk(2, {a})[0] | x + torch.ones({shape})
x.repeat({ones}) | x[x > 0] | torch.stack([row.tanh() for row in x]) | x.sort({a})[0]"""
STEPS = [step.strip() for line in STEPS.splitlines() for step in line.split("|")]


def program(generator, example):
    """The source of a `forward` that runs on `example`."""
    lines, x = ["x = x * self.weight"], example
    for _ in range(generator.randint(1, 4)):
        axis = generator.randrange(-x.dim(), x.dim()) if x.dim() else 0
        step = generator.choice(STEPS).format(a=axis, shape=list(x.shape) or [1], ones=[1] * max(x.dim(), 1))
        with suppress(RuntimeError, IndexError, TypeError):
            if (result := eval(step, {"x": x, "torch": torch})).numel():
                x, lines = result, [*lines, f"x = {step}"]
    return "def forward(self, x):\n" + "".join(f"    {line}\n" for line in [*lines, "return x"])


def compiled(source, kind, example):
    class Net(nn.Module if "trace" in kind else torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor([1.5]))
            if "script" in kind:
                self.define(source.replace("for row in x", "for row in x.unbind(0)"))

    if "trace" in kind:
        exec(source, scope := {"torch": torch})
        Net.forward = scope["forward"]
    module = torch.jit.trace(Net().eval(), example, check_trace=False) if "trace" in kind else Net().eval()
    return torch.jit.freeze(module) if "frozen" in kind else module


def outcome(forward, x):
    with suppress(Exception), torch.no_grad():
        return forward(x.clone())
    return None


def same(a, b):
    return a is not None and b is not None and a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-5, equal_nan=True)


def is_piecewise(ours, reference, x, size):
    """Whether `ours` is what the file gives for each piece of `size` rows, joined along some axis."""
    filled = x[torch.arange(-(-len(x) // size) * size).clamp(max=len(x) - 1)]
    parts = [outcome(reference, piece) for piece in filled.split(size)]
    if any(part is None or part.shape != parts[0].shape for part in parts):
        return False
    axes = [axis for axis, length in enumerate(parts[0].shape) if length == size]
    ways = [torch.stack(parts), *(torch.cat(parts, axis).narrow(axis, 0, len(x)) for axis in axes)]
    ways += [parts[0]] if all(same(part, parts[0]) for part in parts) else []
    return any(same(ours, way) for way in ways)


def ignores_samples(reference, x, size):
    return len(x) > size and same(outcome(reference, x), outcome(reference, x[:size]))


def check(seed, path):
    """Raises where jitkit's answer is not allowed. Gives, for each input, "same", "widened" or "changed"."""
    generator, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    torch.manual_seed(seed)
    sample = [generator.randint(1, 4) for _ in range(generator.randint(0, 2))]
    example = torch.randn(generator.choice([1, 1, 2, 3]), *sample)
    source = program(generator, example)
    with warnings.catch_warnings(action="ignore"):
        compiled(source, kind, example).save(path)
        reference, model, results = torch.jit.load(path), jitkit.load(path), []
    shapes = [(size, *sample) for size in (1, 2, 3, 4, 7)] + [(6,), (4, 1), (2, 3, 2), (1, *example.shape)]
    for shape in generator.sample(shapes, len(shapes)):
        x = torch.randn(shape)
        with torch.jit.optimized_execution(False):
            theirs, ours = outcome(reference, x), outcome(model.train(generator.random() < 0.3), x)
            if same(ours, theirs) or (ours is None and theirs is None):
                results.append("same")
                continue
            is_other_batch = kind == "traced" and x.dim() == example.dim() and len(x) != len(example)
            sizes = [n for n in (1, 2, 3, 4) if theirs is None or is_other_batch or ignores_samples(reference, x, n)]
            allowed = ours is not None and any(is_piecewise(ours, reference, x, size) for size in sizes)
        assert allowed, f"seed {seed}, {kind} at {list(example.shape)}, input {list(shape)}:\n{source}"
        results.append("widened" if theirs is None else "changed")
    return results
