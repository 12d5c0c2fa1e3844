"""Convert random programs that branch on their input's values, and compare each result with the program itself.

    python -m tools.fuzz.branches [--first 0] [--count 50]

A program nests `if`, `else`, early returns, checks, in-place operators and layers. Where torch.jit exists, every other
one is scripted first. `.pt` and `.py` results are also compared in training mode.
"""

import argparse
import random
import runpy
import tempfile
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import jitkit
from tools.benchmarks.conversion_sweep import TARGETS, has_jit, opened

HEADER = """
import torch
from torch import nn

class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        if bool(x[0, 1] > 0):
            return self.fc(x)
        return x

class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gate, self.norm, self.drop = nn.Linear(4, 4), Gate(), nn.BatchNorm1d(4), nn.Dropout(1.0)

    def forward(self, x):
        a, b, c = x + 1, x * 2, x.sin()
"""
VALUES = ["{}.cos()", "{} + {}", "{} - {}", "{} * 0.5", "{}", "self.fc({})", "self.drop({})", "self.norm({} + x)"]
VALUES += ["{}.flip(1)", "{}.view(x.size(0), -1)", "{} / x.size(0)", "{} + torch.tensor([1.0, 2.0, 3.0, 4.0])"]
VALUES += ["{}.tanh() if self.training else {}"]
TESTS = ["bool({}.sum() > 0.3)", "bool({}[0, 0] < 0.2)", "{}.mean().item() > 0.1", "{}[0].argmax().item() == 2"]


def block(generator, budget):
    def filled(template):
        return template.format(*generator.choices("abc", k=2))

    lines = []
    for _ in range(generator.randint(1, 4)):
        roll = generator.random()
        if roll < 0.4 and budget:
            kind = budget.pop()
            if kind == "gate":
                lines.append(filled("{} = self.gate({})"))
            elif kind == "check":
                lines += [filled("if bool({}[0, 2] > 4):"), "    raise ValueError('too large')"]
            else:
                lines += [f"if {filled(generator.choice(TESTS))}:"]
                lines += ["    " + line for line in block(generator, budget)]
                if kind == "return":
                    lines.append(filled("    return {}, {}"))
                elif kind == "else":
                    lines += ["else:", *("    " + line for line in block(generator, budget))]
        elif roll < 0.45:
            lines.append(filled("{}.mul_(1.5)"))
        else:
            lines.append(f"{generator.choice('abc')} = {filled(generator.choice(VALUES))}")
    return lines


def program(seed):
    generator = random.Random(seed)
    budget = generator.choices(["if", "else", "else", "return", "gate", "check"], k=generator.randint(1, 3))
    lines = []
    while budget:
        lines += block(generator, budget)
    return HEADER + "".join(f"        {line}\n" for line in [*lines, "return a + c, b"])


def outcome(forward, x):
    try:
        return [each.detach() for each in tree_leaves(forward(x.clone()))]
    except Exception:
        return None


def check(seed, folder):
    """Raises on a difference; otherwise gives the codes of the findings."""
    (folder / "program.py").write_text(program(seed))
    torch.manual_seed(seed)
    module = runpy.run_path(str(folder / "program.py"), run_name=f"program{seed}")["Program"]().eval()
    source = module
    if has_jit() and seed // len(TARGETS) % 2:
        torch.jit.script(module).save(folder / "scripted.pt")
        source = jitkit.load(folder / "scripted.pt")
    suffix = TARGETS[seed % len(TARGETS)]
    saved = jitkit.save(source, folder / f"result{suffix}", torch.rand(2, 4) - 1, rebuild=True)
    codes = [finding.code for finding in saved.findings]
    converted, inputs = opened(saved.path), [torch.randn(2 + index % 5, 4) * 2 for index in range(60)]
    for training in (False, True)[: 2 if suffix in (".pt", ".py") and "training_code_lost" not in codes else 1]:
        if training:
            module.train(), converted.train()
        for x in inputs:
            torch.testing.assert_close(outcome(converted, x), outcome(module, x), rtol=1e-3, atol=1e-3)
    return codes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=50)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for seed in range(arguments.first, arguments.first + arguments.count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(seed, "same", *check(seed, Path(folder)), flush=True)
            except jitkit.JitkitError as refusal:
                print(seed, "refused:", refusal, flush=True)
            except (AssertionError, TypeError) as difference:
                print(seed, "WRONG:", *str(difference).splitlines()[:4], flush=True)


if __name__ == "__main__":
    main()
