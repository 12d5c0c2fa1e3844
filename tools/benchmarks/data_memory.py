"""Peak memory and time of one epoch of `jitkit train`, on MNIST's size and on ten times that.

python -m tools.benchmarks.data_memory
"""

import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SIZE = 60_000


def write_idx(folder, count):
    random = np.random.default_rng(0)
    with (folder / "train-images-idx3-ubyte").open("wb") as file:
        file.write(struct.pack(">4I", 0x803, count, 28, 28))
        for _ in range(count // 1000):
            file.write(random.bytes(1000 * 784))
    labels = random.integers(10, size=count, dtype=np.uint8)
    (folder / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels.tobytes())


def jitkit(*arguments):
    """Peak bytes, and seconds."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "jitkit", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024, time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, results = Path(name), {}
        (folder / "data").mkdir()
        jitkit("new", "mlp", "-o", folder / "m.onnx")
        for count in (SIZE, 10 * SIZE):
            write_idx(folder / "data", count)
            results[count] = jitkit("train", folder / "m.onnx", folder / "data", "-o", folder / "t.onnx", "--epochs=1")
    for count, (peak, seconds) in results.items():
        print(f"{count:,} images, {count * 785 / 1e6:.0f} MB: peak {peak / 1e6:.0f} MB, {seconds:.0f} s")
    extra = results[10 * SIZE][0] - results[SIZE][0]
    print(f"The larger run needs {extra / 1e6:.0f} MB more, {extra / (10 * SIZE * 785):.2f} times its data's bytes.")


if __name__ == "__main__":
    main()
