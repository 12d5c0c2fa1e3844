"""Run the GPU tests, and time jitkit beside a plain loop on the GPU. It needs this repository and pytest, nothing else.

    python -m tools.gpu_check [--device cpu]

The aim is three times the plain loop on the small models, and 1.3 times on ResNet-50. On the CPU it only shows that
this tool runs.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "converters"))  # So that a clone works without being installed.

import jitkit  # noqa: E402
from tests.support.samples import Digits  # noqa: E402

EPOCHS = 4
TEST_SECONDS = 240


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        layers = (*normed(inputs, width, 1), nn.ReLU(), *normed(width, width, 3, stride), nn.ReLU())
        self.body = nn.Sequential(*layers, *normed(width, 4 * width, 1))
        self.skip = nn.Sequential(*normed(inputs, 4 * width, 1, stride) if inputs != 4 * width else ())

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def normed(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet50():
    layers, inputs = [*normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if width > 64 and not block else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


# How to build it, the image shape, the batch size, and the steps of an epoch.
WORK = {
    "MLP": (
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)),
        (1, 28, 28),
        256,
        200,
    ),
    "small CNN": (Digits, (1, 28, 28), 256, 200),
    "ResNet-50": (resnet50, (3, 224, 224), 64, 16),
}


def plain_epochs(model, images, labels, batch):
    """The data lies on the device, as floats."""
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-4)
    for _ in range(EPOCHS):
        started = time.perf_counter()
        for rows in torch.randperm(len(images), device=images.device).split(batch):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(model(images[rows]), labels[rows])).backward()
            optimizer.step()
        loss.item()
        yield time.perf_counter() - started


def race(name, device, folder):
    build, shape, batch, steps = WORK[name]
    batch, steps = (batch, steps) if device != "cpu" else (2, 1)
    model, file = build().eval(), folder / "model.pt"
    images, labels = torch.randint(256, (batch * steps, *shape), dtype=torch.uint8), torch.arange(batch * steps) % 10
    jitkit.save(model, file, torch.rand(2, *shape))
    plain = statistics.median([*plain_epochs(model.to(device), images.to(device) / 255, labels.to(device), batch)][1:])
    settings = {"epochs": EPOCHS, "batch_size": batch, "lr": 1e-4, "normalize": "unit", "val_fraction": 0}
    for precision in ("fp32", "bf16"):
        history = jitkit.fit(
            jitkit.load(file, device), jitkit.from_arrays(images, labels), precision=precision, **settings
        )
        own = statistics.median(epoch.seconds for epoch in history.epochs[1:])
        print(f"| {name} | {precision} | {plain:.3g} | {own:.3g} | {plain / own:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. `jitkit doctor` may tell why.")
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}", flush=True)
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text("utf-8")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-o", "pythonpath=. converters", *files]
    status = subprocess.run(command, cwd=ROOT, timeout=TEST_SECONDS).returncode
    warnings.simplefilter("ignore")
    print("\n| Model | jitkit's precision | Plain float32 epoch, s | jitkit's, s | Speed |\n|---|---|---|---|---|")
    for name in WORK:
        with tempfile.TemporaryDirectory() as folder:
            race(name, device, Path(folder))
    sys.exit(status)


if __name__ == "__main__":
    main()
