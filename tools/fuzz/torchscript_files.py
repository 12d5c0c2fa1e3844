"""Damage the TorchScript fixtures at random, and check that each gives a module or a refusal.

    python -m tools.fuzz.torchscript_files [--seconds 60] [--first-seed 0]

Whatever loads is also written back, but never run. A failure prints its seed and its mutation.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from itertools import count
from pathlib import Path

from tests.support.torchscript_fuzzing import MUTATIONS, attempt

SLOW_SECONDS = 10


def fuzz(seconds, first_seed, folder):
    outcomes, end = Counter(), time.monotonic() + seconds
    for seed in count(first_seed):
        if time.monotonic() > end:
            return outcomes
        for mutation in MUTATIONS:
            start = time.process_time()
            try:
                outcomes[attempt(seed, mutation, folder)] += 1
                assert time.process_time() - start < SLOW_SECONDS, "too slow"
            except Exception:
                outcomes["failed"] += 1
                print(f"seed {seed}, mutation {mutation}:\n{traceback.format_exc(-3)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        counts = fuzz(options.seconds, options.first_seed, Path(scratch))
    print(dict(counts))
    sys.exit(counts["failed"] > 0)
