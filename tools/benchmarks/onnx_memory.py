"""Measure the peak memory of loading a large ONNX file, as a multiple of its size, above that of the idle process.

    python -m tools.benchmarks.onnx_memory [--gigabytes 1] [--layers 16] [--save]

Linux only. Over 2 GiB, only external data is measured. With --save, the file is also changed, saved onto its own path
and checked in onnxruntime.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from jitkit_converters.onnx.file.protos import MAX_FILE_BYTES

LIMITS = {"external": 1.3, "inline": 2.3}


def make(path, size, layers, storage):
    width = math.isqrt(size // layers // 4)
    ends = [onnx.helper.make_tensor_value_info(f"h{i}", onnx.TensorProto.FLOAT, ["n", width]) for i in (0, layers)]
    nodes = [onnx.helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]) for i in range(layers)]
    graph = onnx.helper.make_graph(nodes, "large", ends[:1], ends[1:])
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    weight = np.random.default_rng(0).standard_normal((width, width), np.float32) / np.float32(width**0.5)
    for index in range(layers):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{index}"))
    onnx.save(model, path, save_as_external_data=storage == "external", location="model.data")


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_of_loading(path, save):
    from jitkit import load

    idle = memory("VmRSS")
    model = load(path)
    peak = memory("VmHWM") - idle
    if save:
        next(model.parameters()).data.neg_()
        print(model.save(path), {item.name: item.stat().st_size for item in path.parent.iterdir()})
    return peak


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    size, within = int(options.gigabytes * 1e9), True
    for storage in LIMITS if size < MAX_FILE_BYTES else ["external"]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            in_fresh_process(make, path, size, options.layers, storage)
            ratio = in_fresh_process(peak_of_loading, path, options.save) / size
        print(f"{storage}: {ratio:.2f} times the size (limit {LIMITS[storage]})")
        within &= ratio <= LIMITS[storage]
    return int(not within)


if __name__ == "__main__":
    sys.exit(main())
