"""Time and memory of reading MNIST-sized data, and ten times as much, in each format.

python -m tools.benchmarks.reading
"""

import argparse
import gzip
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow

from jitkit.data.reading import load_data
from tests.support.data_samples import csv_rows, csv_text, idx_bytes, picture_bytes, sample, write_files

BLOCK_IMAGES, BLOCK_LABELS = sample(1000, 28, 10)


def write_idx(folder, blocks):
    images, labels = np.tile(BLOCK_IMAGES, (blocks, 1, 1)), np.tile(BLOCK_LABELS, blocks).astype(np.uint8)
    write_files(folder, {"images.idx.gz": gzip.compress(idx_bytes(images), 1), "labels.idx": idx_bytes(labels)})


def write_npz(folder, blocks):
    np.savez(folder / "data.npz", x=np.tile(BLOCK_IMAGES, (blocks, 1, 1)), y=np.tile(BLOCK_LABELS, blocks))


def write_csv(folder, blocks):
    block = csv_text(csv_rows(BLOCK_IMAGES, BLOCK_LABELS, header=False))
    with open(folder / "data.csv", "w") as file:
        file.writelines([block] * blocks)


def write_png(folder, blocks):
    encoded = [picture_bytes(image) for image in BLOCK_IMAGES]
    write_files(folder, {f"{index % 10}/{index}.png": encoded[index % 1000] for index in range(1000 * blocks)})


def measure(write, blocks):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), blocks)
        start = time.process_time()
        load_data(folder)
        seconds = time.process_time() - start
        tracemalloc.start()
        load_data(folder)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    if write is write_csv:
        peak += pyarrow.default_memory_pool().max_memory()
    return seconds, peak / (blocks * BLOCK_IMAGES.nbytes)


if __name__ == "__main__":
    writers = {"idx": (write_idx, 60), "npz": (write_npz, 60), "csv": (write_csv, 6), "png": (write_png, 6)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(writers))
    for name in parser.parse_args().formats:
        write, blocks = writers[name]
        (small, _), (large, memory) = measure(write, blocks), measure(write, 10 * blocks)
        print(
            f"{name}: {10_000 * blocks:,} images in {large:.1f} s of CPU, {large / small:.1f} times as long as a tenth;"
            f" peak memory {memory:.2f} times the pixels' bytes"
        )
