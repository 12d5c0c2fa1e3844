"""Run ONNX's own node tests through jitkit's reader: python -m tools.benchmarks.onnx_node_tests [--shrink]
[part of a name]

A case passes with the right shape and type, and values within rtol 1e-3 and atol 1e-5. It is silently wrong if it
returns anything outside rtol 1e-2 and atol 1e-3. Core cases are the deterministic ones of the default domain whose
inputs and outputs are tensors of bool, uint8, signed integers, float16, float or double.
"""

import argparse
from collections import Counter

from tests.support.onnx_node_tests import EXPECTED_FAILURES, collect, run


def report(results):
    for result in results:
        if result.outcome != "passed":
            print(f"{result.outcome:9} {'core' if result.core else '    '} {result.name}", *result.detail[:200].split())
    for title, chosen in (("all", results), ("core", [result for result in results if result.core])):
        print(f"{title}: {len(chosen)} cases,", dict(Counter(result.outcome for result in chosen)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="", help="run only the cases with this in their name")
    parser.add_argument("--shrink", action="store_true", help="take cases that pass off the list of expected failures")
    options = parser.parse_args()
    results = run([case for case in collect() if options.part in case.name])
    report(results)
    if options.shrink:
        passed = {result.name for result in results if result.outcome == "passed"}
        lines = EXPECTED_FAILURES.read_text().splitlines(keepends=True)
        EXPECTED_FAILURES.write_text("".join(line for line in lines if line.split()[0] not in passed))


if __name__ == "__main__":
    main()
