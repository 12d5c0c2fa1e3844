"""The defaults against the best of five fixed rates, on pairs of model and data. Prints the table of the docs.

    python -m tools.benchmarks.defaults ../shared [--resnet FILE]... [--only WORD]

A fixed rate runs with the batch size and the schedule that the defaults picked. The 8 x 8 digits need scikit-learn.
"""

import argparse
import functools
import statistics
import time
import warnings
from pathlib import Path

import torch

import jitkit

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
PHOTO_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3)
TEST_SAMPLES = 3000
UNIT, MNIST, HEAD = {"normalize": "unit"}, {"normalize": "mnist"}, {"new_head": True}
PAIRS = [
    ("digits_traced.pt", "8 x 8 digits", UNIT),
    ("mnist_zoo12.onnx", "8 x 8 digits", UNIT),
    ("mnist_onnx2c_bn.onnx", "8 x 8 digits", UNIT),
    ("mnist_omlt_mlp.onnx", "8 x 8 digits", UNIT),
    ("digits_traced.pt", "300 clothes", UNIT),
    ("mnist_zoo12.onnx", "2000 clothes", UNIT),
    ("mnist_omlt_mlp.onnx", "12000 clothes", UNIT),
    ("digits_frozen.pt", "100 clothes", UNIT | HEAD),
    ("mnist_omlt_mlp.onnx", "2000 clothes", UNIT | HEAD),
    ("mnist_keras2onnx_nhwc.onnx", "500 clothes", UNIT | HEAD),
    ("reference_untrained.pt", "1500 digits", UNIT),
    ("mnist_onnxmlir.onnx", "4000 digits", MNIST),
    ("mnist_zoo12.onnx", "1000 digits", UNIT),
    ("mnist_burn_bn.onnx", "1000 skewed digits", MNIST),
    ("digits_traced.pt", "1000 skewed digits", UNIT),
    ("mnist_zoo12.onnx", "2000 skewed clothes", UNIT),
]


@functools.cache
def splits(shared, name):
    """Skewed data keeps the first two classes and a fiftieth of the others. Its test split is not skewed."""
    if name == "8 x 8 digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return jitkit.from_arrays(torch.tensor(digits.images / 16).float(), digits.target).hold_out(0.4, 1)
    folder = "flowers" if "flowers" in name else "mnist" if "digits" in name else "fashion-mnist"
    data = jitkit.load_data(shared / "data" / folder)
    kept = (data.train.labels < 2) | (torch.arange(len(data.train)) % 50 == 0) | ("skewed" not in name)
    return data.train.subset(kept.nonzero()[: int(name.split()[0]), 0]), data.test.subset(slice(TEST_SAMPLES))


def accuracy(path, train, test, **settings):
    model = jitkit.load(path)
    history = jitkit.fit(model, train, **settings)
    return 100 * jitkit.evaluate(model, test).accuracy, history


def choosing_share(path, train, settings):
    """The time to the first step that the defaults take beyond a given rate's, as a share of their five epochs."""

    class Clock(jitkit.Progress):
        def parameters(self, rows):
            self.ready = time.process_time()

    spans = []
    for more in ({"lr": 1e-4, "epochs": 1}, {}):
        model, clock, started = jitkit.load(path), Clock(), time.process_time()
        jitkit.fit(model, train, progress=clock, **settings | more)
        spans.append(clock.ready - started)
    return max(spans[1] - spans[0], 0) / (time.process_time() - started)


def main(shared, resnets, only, costs):
    pairs = [(shared / "models" / name, *rest) for name, *rest in PAIRS] + [(r, "200 flowers", HEAD) for r in resnets]
    print("| Model | Data | Start | Defaults | Their rate | Best fixed | At rate |\n|---|---|---|---|---|---|---|")
    behind, lost = [], []
    for path, name, settings in (pair for pair in pairs if only in f"{pair[0]} {pair[1]}"):
        train, test = splits(shared, name)
        if costs:
            print(f"{path.name}, {name}: choosing takes {choosing_share(path, train, settings):.0%} of the run")
            continue
        own, history = accuracy(path, train, test, **settings)
        same = {"batch_size": history.recipe.batch_size, "schedule": "one-cycle"}
        rates = PHOTO_RATES if "flowers" in name else RATES
        best, rate = max((accuracy(path, train, test, **settings, **same, lr=lr)[0], lr) for lr in rates)
        start = None if "new_head" in settings else 100 * jitkit.evaluate(jitkit.load(path), test, **settings).accuracy
        behind.append(best - own)
        lost.append((start or 0) - own)
        cells = (f"{start:.1f}" if start else "new head", f"{own:.1f}", history.recipe.lr, f"{best:.1f}", rate)
        print(f"| `{path.name}` | {name} | {' | '.join(map(str, cells))} |", flush=True)
    if behind:
        print(
            f"\nBehind the best by {statistics.mean(behind):.2f} on average; at most {max(lost):.2f} below the start."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("shared", type=Path)
    parser.add_argument("--resnet", type=Path, action="append", default=[], help="A pretrained model for photos.")
    parser.add_argument("--only", default="")
    parser.add_argument("--costs", action="store_true", help="Time the choosing instead.")
    warnings.simplefilter("ignore")
    main(*vars(parser.parse_args()).values())
