"""A short job from start to saved file, beside a plain script, each in a fresh process.

    python -m tools.benchmarks.whole_job ../shared

It trains reference_untrained.pt on 10,240 images of MNIST for two epochs and measures 1,000 more. Needs a torch that
has torch.jit.load. An untimed round first fills a cache of compiled Python, as an ordinary install has one.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jitkit

ROUNDS = 5
PLAIN = """
import sys, numpy, torch
model, data = torch.jit.load(sys.argv[1]).train(), {k: torch.tensor(v) for k, v in numpy.load(sys.argv[2]).items()}
images, optimizer = data["x_train"] / 255, torch.optim.Adam(model.parameters(), 1e-4)
for _ in range(2):
    for rows in torch.randperm(len(images)).split(256):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[rows]), data["y_train"][rows]).backward()
        optimizer.step()
model.eval().save(sys.argv[3])
with torch.no_grad():
    print((model(data["x_test"] / 255).argmax(1) == data["y_test"]).float().mean())
"""


def main(shared):
    mnist, arrays = jitkit.load_data(shared / "data" / "mnist"), {}
    for name, split in (("train", mnist.train.subset(slice(10_240))), ("test", mnist.test.subset(slice(1000)))):
        arrays |= {f"x_{name}": split.images.take(split.rows), f"y_{name}": split.labels}
    with tempfile.TemporaryDirectory() as folder:
        model, data, target = shared / "models" / "reference_untrained.pt", f"{folder}/d.npz", f"{folder}/t.pt"
        np.savez(data, **arrays)
        flags = ["--epochs", "2", "--lr", "1e-4", "--normalize", "unit", "--val-fraction", "0", "--device", "cpu"]
        commands = ["-c", PLAIN, model, data, target], ["-m", "jitkit", "train", model, data, "-o", target, *flags]
        times = [], []
        cached = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/cache"}
        for _ in range(ROUNDS + 1):
            for command, taken in zip(commands, times, strict=True):
                started = time.perf_counter()
                subprocess.run([sys.executable, *command], check=True, capture_output=True, env=cached)
                taken.append(time.perf_counter() - started)
    plain, own = (statistics.median(taken[1:]) for taken in times)
    print(f"plain script {plain:.1f} s, jitkit train {own:.1f} s: {plain / own:.2f} times as fast")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
