from importlib.metadata import version

import pytest

from tests.support import onnx_node_tests

LISTED_FOR = "1.24."
MOST_LISTED = 152  # Only ever lowered.


def test_onnx_node_tests_pass_except_those_listed_and_none_is_silently_wrong():
    # One test, since making the cases takes longer than running them, and every worker would make them again.
    results = onnx_node_tests.run(onnx_node_tests.collect())
    assert [result for result in results if result.outcome == "wrong"] == []
    if not version("onnx").startswith(LISTED_FOR):
        pytest.skip(f"the list of expected failures is for the cases of onnx {LISTED_FOR}x")

    listed = onnx_node_tests.expected_failures()
    passed = [result for result in results if result.outcome == "passed"]
    assert [result for result in results if result.outcome != "passed" and result.name not in listed] == []
    # The last bit of a 16-bit float differs between processors, so an imprecise case may pass on some.
    outdated = [result.name for result in passed if listed.get(result.name, "imprecise") != "imprecise"]
    assert outdated == [], "take these off the list: python -m tools.benchmarks.onnx_node_tests --shrink"
    assert len(listed) <= MOST_LISTED
    assert len(passed) >= 1985
    assert sum(result.core for result in passed) >= 1840
