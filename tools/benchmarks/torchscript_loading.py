"""Time and memory of loading TorchScript.

python -m tools.benchmarks.torchscript_loading time      # ResNet-50 against torch.jit.load; needs torch.jit and
torchvision
python -m tools.benchmarks.torchscript_loading memory    # the peak for a file of 1 GB; needs Linux
python -m tools.benchmarks.torchscript_loading growth    # ten times the layers, and ten times the weights
"""

import argparse
import gc
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

import jitkit
from jitkit_converters.torchscript.file.archive import write_archive
from jitkit_converters.torchscript.file.pickling import NewStorages, dumps, raw_bytes
from jitkit_converters.torchscript.file.stored import Global, StoredObject
from tests.support.architectures import from_torchvision
from tests.support.torchscript_sweep import FORMS, compiled

ROUNDS = 9


def median_seconds(*jobs, rounds=ROUNDS):
    """The jobs take turns, so that a change in the machine's load reaches all alike."""
    seconds = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, times in zip(jobs, seconds, strict=True):
            gc.collect()
            start = time.perf_counter()
            job()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in seconds]


def write_chain(path, layers, width):
    """A frozen chain of linear layers, written without torch.jit."""
    storages, weight = NewStorages("constants"), torch.randn(width, width) / width
    constants = tuple(storages.add(weight) for _ in range(layers))
    lines = ["class Chain(Module):", "  __parameters__ = []", "  __buffers__ = []"]
    lines += ["  def forward(self: __torch__.Chain, _0: Tensor) -> Tensor:"]
    lines += [f"    _{i + 1} = torch.relu(torch.linear(_{i}, CONSTANTS.c{i}))" for i in range(layers)]
    entries = {
        "version": b"3",
        "code/__torch__.py": "\n".join([*lines, f"    return _{layers}\n"]).encode(),
        "data.pkl": dumps(StoredObject(Global("__torch__", "Chain"), {})),
        "constants.pkl": dumps(constants),
        **{name: raw_bytes(tensor) for name, tensor in storages.tensors.items()},
    }
    write_archive(path, "chain", entries.items())
    return path


def compare_time(folder):
    model, path = from_torchvision("resnet50").eval(), folder / "resnet50.pt"
    for form in FORMS:
        compiled(model, form, (torch.randn(1, 3, 64, 64),)).save(path)
        ours, theirs = median_seconds(lambda: jitkit.load(path), lambda: torch.jit.load(path))
        print(f"{form}: jitkit {ours:.3f} s, torch.jit.load {theirs:.3f} s, ratio {ours / theirs:.2f}")


def status_bytes(key):
    return int(re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def measure_peak(path):
    jitkit.load(write_chain(path.with_name("small.pt"), 1, 4))
    idle = status_bytes("VmRSS")
    jitkit.load(path)
    peak, size = status_bytes("VmHWM") - idle, path.stat().st_size
    print(f"file {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB above the idle process, ratio {peak / size:.2f}")


def compare_memory(folder):
    path = write_chain(folder / "large.pt", 60, 2048)
    subprocess.run([sys.executable, "-m", "tools.benchmarks.torchscript_loading", "memory", "--of", path], check=True)


def compare_growth(folder):
    for what, small, large in (("layers", (1000, 4), (10_000, 4)), ("weights", (10, 810), (10, 2560))):
        paths = write_chain(folder / "small.pt", *small), write_chain(folder / "large.pt", *large)
        before, after = median_seconds(*(lambda path=path: jitkit.load(path) for path in paths), rounds=3)
        print(f"ten times the {what}: {before:.3f} s to {after:.3f} s, ratio {after / before:.1f}")


if __name__ == "__main__":
    benchmarks = {"time": compare_time, "memory": compare_memory, "growth": compare_growth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("--of", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        measure_peak(options.of) if options.of else benchmarks[options.what](Path(scratch))
