"""Time and memory of reading a table of a million rows and 50 columns, against pandas.read_csv.

python -m tools.benchmarks.table_reading
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

COLUMNS, BLOCK = 50, 10_000


def write_table(path: Path, rows: int, style: str) -> None:
    rng = np.random.default_rng(0)
    values = rng.normal(size=(BLOCK, COLUMNS - 1)) * 10.0 ** rng.integers(0, 4, COLUMNS - 1)
    cells = np.char.mod("%.6g", np.column_stack([values, rng.integers(0, 3, BLOCK)]))
    if style == "gaps":
        cells[:, :-1][rng.random(values.shape) < 0.02] = ""
    header, block = (
        ",".join([*(f"x{n}" for n in range(1, COLUMNS)), "target\n"]),
        "\n".join(map(",".join, cells)) + "\n",
    )
    if style == "commas":
        header, block = (text.replace(",", ";").replace(".", ",") for text in (header, block))
    with path.open("w") as file:
        file.writelines([header, *[block] * (rows // BLOCK)])


def measure(reader: str, path: Path, style: str) -> tuple[float, int]:
    """In a fresh process: the CPU time of all threads, and how far the peak of resident memory rises."""
    import pandas

    import jitkit.data.table_files  # Importing is no part of reading.

    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    if reader == "pandas":
        pandas.read_csv(path, **({"sep": ";", "decimal": ","} if style == "commas" else {}))
    else:
        jitkit.load_data(path)
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) * 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("styles", nargs="*", default=["plain", "gaps", "commas"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    asked, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    for style in asked.styles:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            write_table(path := Path(folder, "table.csv"), asked.rows, style)
            (theirs, _), (ours, memory) = (pool.submit(measure, r, path, style).result() for r in ("pandas", "jitkit"))
        print(
            f"{style}: {ours:.1f} s of CPU, {ours / theirs:.2f} times pandas' {theirs:.1f} s; "
            f"peak memory {memory / (asked.rows * COLUMNS * 4):.2f} times the float32 bytes"
        )
