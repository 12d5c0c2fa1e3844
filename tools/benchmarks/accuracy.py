"""Run the fine-tuning jobs whose accuracy the docs quote, through the command line, and print their table.

    python -m tools.benchmarks.accuracy ../shared [WORD ...]

With words, only the jobs whose row holds one of them run. The digits of another size need scikit-learn.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jitkit

TWO_EPOCHS = "--epochs 2 --normalize unit --lr"
FOUR_CLASSES = "--epochs 5 --lr 1e-3 --batch-size 64 --new-head"
JOBS = [
    ("digits_traced.pt", "8 x 8 digits", "--epochs 5"),
    ("digits_scripted.pt", "8 x 8 digits", "--epochs 5"),
    ("mnist_zoo12.onnx", "8 x 8 digits", "--epochs 5"),
    ("mnist_burn_bn.onnx", "8 x 8 digits", "--epochs 5"),
    ("mnist_omlt_mlp.onnx", "8 x 8 digits", "--epochs 5"),
    ("mnist_zoo12.onnx", "Fashion-MNIST", "--epochs 5"),
    ("digits_traced.pt", "four classes", FOUR_CLASSES),
    ("digits_traced.pt", "four classes", f"{FOUR_CLASSES} --head-only"),
    ("mnist_omlt_mlp.onnx", "four classes", f"{FOUR_CLASSES} --lora 8"),
    ("mnist_zoo12.onnx", "Fashion-MNIST", f"{TWO_EPOCHS} 1e-3"),
    ("digits_traced.pt", "Fashion-MNIST", f"{TWO_EPOCHS} 1e-3"),
    ("digits_traced.pt", "Fashion-MNIST", f"{TWO_EPOCHS} 1e-3 --precision bf16"),
    ("reference_untrained.pt", "MNIST", f"{TWO_EPOCHS} 1e-4"),
    ("reference_untrained.pt", "MNIST", "--epochs 4 --normalize unit --augment shift"),
]


def small_digits(path):
    from sklearn.datasets import load_digits

    digits = load_digits()
    np.savez(path, images=(digits.images / 16).astype(np.float32), labels=digits.target)


def four_classes(path, fashion):
    """8,000 training images of the first four classes, and all their test images."""
    data, arrays = jitkit.load_data(fashion), {}
    for name, split in (("train", data.train), ("test", data.test)):
        part = split.subset((split.labels < 4).nonzero()[:8000, 0])
        arrays |= {f"x_{name}": part.images.take(part.rows, (1, 28, 28))[:, 0], f"y_{name}": part.labels}
    np.savez(path, **arrays)


def data_path(name, shared, scratch):
    if name.endswith("MNIST"):
        return shared / "data" / name.lower()
    path = scratch / "data.npz"
    small_digits(path) if "digits" in name else four_classes(path, shared / "data" / "fashion-mnist")
    return path


def main(shared, words):
    print("| Model | Data | Flags | Before | After |\n|---|---|---|---|---|")
    for model, data, flags in JOBS:
        row = f"| `{model}` | {data} | `{flags}` |"
        if words and not any(word in row for word in words):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            paths = (shared / "models" / model, data_path(data, shared, Path(scratch)), "-o", Path(scratch, model))
            command = [sys.executable, "-m", "jitkit", "train", *paths, *flags.split(), "--json"]
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(f"{row} {result['initial_accuracy']:.2%} | {result['accuracy']:.2%} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
