"""Damage the ONNX fixtures at random. Each must then be read and written again, or refused with a JitkitError.

python -m tools.fuzz.onnx_files [--rounds 5000] [--seed 0]
"""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support.onnx_fuzzing import try_one


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    accepted = faults = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options.seed, options.seed + options.rounds):
            try:
                accepted += try_one(seed, Path(folder))
            except Exception:
                faults += 1
                print(f"seed {seed}: {traceback.format_exc(-2)}")
    print(f"{accepted} read, {options.rounds - accepted - faults} refused, {faults} faults")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
