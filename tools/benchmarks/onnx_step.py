"""Time a training step of a loaded ONNX file against that of the torch module that it was exported from.

    python -m tools.benchmarks.onnx_step [--rounds 15] [lenet] [resnet18] [minilm]

The two take turns, and the figure is the median of the rounds' ratios. ResNet-18 needs torchvision, and keeps its
BatchNorm in the file. MiniLM needs transformers and the hub; its file has no dropout, so the original's is turned off.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import jitkit
from tools.benchmarks.onnx_sweep import export, relative_error

LIMIT = 1.05


def lenet(folder):
    layers = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU()]
    layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()]
    module, x = nn.Sequential(*layers, nn.Linear(84, 10)).eval(), torch.rand(256, 1, 28, 28)
    return module, export(module, (x[:1],), folder / "lenet.onnx", "dynamo"), (x,)


def resnet18(folder):
    import torchvision

    module, x = torchvision.models.resnet18().eval(), torch.rand(16, 3, 96, 96)
    return module, export(module, (x[:1],), folder / "resnet18.onnx", "dynamo", optimize=False), (x,)


class HiddenStates(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens, mask, types):
        return self.encoder(input_ids=tokens, attention_mask=mask, token_type_ids=types).last_hidden_state


def minilm(_):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    options = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "add_pooling_layer": False}
    module = HiddenStates(AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", **options)).eval()
    tokens = torch.randint(1000, 20000, (16, 64))
    mask = (torch.arange(64) < torch.randint(32, 64, (16, 1))).long()
    return module, hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), (tokens, mask, tokens * 0)


def stepper(module, inputs):
    optimizer = torch.optim.Adam(module.train().parameters(), 1e-5)

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        module(*inputs).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def measure(case, rounds, folder):
    original, path, inputs = case(folder)
    model = jitkit.load(path)
    with torch.no_grad():
        error = relative_error(model(*inputs), original(*inputs))
    steps = [stepper(original, inputs), stepper(model, inputs)]
    times = []
    for index in range(-2, rounds):
        order = 1 if index % 2 else -1
        times.append([step() for step in steps[::order]][::order])
    ratio = statistics.median(ours / theirs for theirs, ours in times[2:])
    trained = sum(p.numel() for p in model.parameters() if p.grad is not None and p.grad.any())
    saved = model.save(folder / "tuned.onnx", [x[:1] for x in inputs])
    print(
        f"{case.__name__:9} {ratio:.3f} times the original's {statistics.median(t for t, _ in times) * 1e3:.0f} ms; "
        f"outputs within {error:.0e}; {trained:,} of {sum(p.numel() for p in original.parameters()):,} weights train; "
        f"saved file within {saved.max_abs_diff:.0e} in {saved.runtime}"
    )
    return ratio


def main():
    cases = {case.__name__: case for case in (lenet, resnet18, minilm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(cases))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        return int(max(measure(cases[name], options.rounds, Path(folder)) for name in options.names) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
