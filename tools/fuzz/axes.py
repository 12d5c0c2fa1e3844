"""Compare jitkit with torch.jit on random programs that index, reduce and reshape along any axis.

    python -m tools.fuzz.axes [--first 0] [--count 2000]

Needs a torch with torch.jit. An input that the file accepts must get torch.jit's answer. Only a trace at another
batch size, or code that ignores samples, may give that of its pieces instead.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.axis_programs import check


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    arguments, results = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(arguments.first, arguments.first + arguments.count):
            try:
                results.update(check(seed, Path(folder, "program.pt")))
            except AssertionError as difference:
                results["WRONG"] += 1
                print(difference, flush=True)
    print(dict(results))
    raise SystemExit(bool(results["WRONG"]))


if __name__ == "__main__":
    main()
