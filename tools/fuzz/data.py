"""Damage data files and lists of layers at random: each must give a result or a JitkitError.

python -m tools.fuzz.data --runs 100000 --seed 1
"""

import argparse
import logging
import warnings

from tests.support.data_fuzzing import fuzz_data, fuzz_layers

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="PIL")
    outcomes = fuzz_data(arguments.runs, arguments.seed) + fuzz_layers(arguments.runs, arguments.seed)
    for outcome, count in outcomes.most_common():
        print(count, outcome)
    raise SystemExit(bool(outcomes.keys() - {"read", "refused"}))
