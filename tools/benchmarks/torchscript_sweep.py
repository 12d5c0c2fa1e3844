"""Trace, script and freeze each architecture, and compare what jitkit loads with the original module.

    python -m tools.benchmarks.torchscript_sweep [--python NEWEST_PYTHON] [NAME ...]

This needs a torch that has torch.jit. `--python` names another environment, in which jitkit then runs.
It prints a Markdown table. Each figure is the largest difference as a share of the largest value.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.architectures import ARCHITECTURES
from tests.support.torchscript_sweep import FORMS, TOLERANCE, check, sweep


def print_table(names, python):
    def check_elsewhere(folder):
        subprocess.run([python, "-m", "tools.benchmarks.torchscript_sweep", "--check", folder], check=True)

    print("| Architecture | Traced: eval / train / gradients / saved | Scripted: the same | Frozen: eval / saved |")
    print("|---|---|---|---|")
    passed = True
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                rows = sweep(name, Path(folder), check_elsewhere if python else None).values()
                cells = [" / ".join(f"{value:.0e}" if value else "0" for value in row.values()) for row in rows]
                passed &= all(value <= TOLERANCE for row in rows for value in row.values())
            except Exception as error:
                cells, passed = [f"failed: {str(error).strip()[:200]!r}"], False
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[name for name, each in ARCHITECTURES.items() if each.available])
    parser.add_argument("--python")
    parser.add_argument("--check", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.check:
        for each in FORMS:
            check(options.check, each)
    else:
        sys.exit(not print_table(options.names, options.python))
