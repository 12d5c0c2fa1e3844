"""How fast a converted model runs in onnxruntime, against torch's own export of the original module.

    python -m tools.benchmarks.conversion [--architecture resnet18] [--size 224] [--rounds 30]

The source is a trace at batch 1, so this needs torch.jit, and torchvision for ResNet-18. Both files have a free
batch size and take turns within each round; the result is the median of the rounds' ratios.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime
import torch

import jitkit
from tests.support.architectures import ARCHITECTURES


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise the idle session's threads spin while the other is timed.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def seconds(opened, x):
    start = time.perf_counter()
    opened.run(None, {opened.get_inputs()[0].name: x})
    return time.perf_counter() - start


def write_both(model, shape, folder):
    torch.jit.trace(model, torch.randn(1, *shape)).save(folder / "traced.pt")
    jitkit.load(folder / "traced.pt").save(folder / "converted.onnx", torch.randn(1, *shape))
    free = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(model, (torch.randn(2, *shape),), folder / "own.onnx", dynamic_shapes=free, verbose=False)
    return session(folder / "converted.onnx"), session(folder / "own.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--architecture", default="resnet18", choices=ARCHITECTURES)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    shape = (3, arguments.size, arguments.size)
    with tempfile.TemporaryDirectory() as folder:
        sessions = write_both(ARCHITECTURES[arguments.architecture].build(), shape, Path(folder))
    for batch in (1, 8):
        x = torch.randn(batch, *shape).numpy()
        rounds = []
        for turn in range(arguments.rounds + 2):
            order = -1 if turn % 2 else 1
            rounds.append([seconds(each, x) for each in sessions[::order]][::order])
        converted, own = (1000 * statistics.median(times) for times in zip(*rounds[2:], strict=True))
        ratio = statistics.median(ours / theirs for ours, theirs in rounds[2:])
        print(f"batch {batch}: converted {converted:.1f} ms, torch's own {own:.1f} ms, ratio {ratio:.3f}")


if __name__ == "__main__":
    main()
