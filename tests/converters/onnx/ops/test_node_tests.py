from dataclasses import replace
from importlib.metadata import version

import onnxruntime

from tests.support import onnx_node_tests

LISTED_FOR = "1.24."
MOST_LISTED = 152  # Only ever lowered.
CORRECTED = {
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_linear_align_corners",
    "test_resize_downsample_scales_cubic_align_corners",
}
"""Earlier releases of onnx expect other values of these than 1.24 and onnxruntime do."""


def with_onnxruntimes_outputs(case):
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
    names = [value.name for value in case.model.graph.input]
    pairs = [(inputs, session.run(None, dict(zip(names, inputs, strict=True)))) for inputs, _ in case.data_sets]
    return replace(case, data_sets=pairs)


def test_onnx_node_tests_pass_except_those_listed_and_none_is_silently_wrong():
    # One test, since making the cases takes longer than running them, and every worker would make them again.
    cases, is_listed = onnx_node_tests.collect(), version("onnx").startswith(LISTED_FOR)
    if not is_listed:
        cases = [with_onnxruntimes_outputs(case) if case.name in CORRECTED else case for case in cases]
    results = onnx_node_tests.run(cases)
    assert [result for result in results if result.outcome == "wrong"] == []
    if not is_listed:  # Other releases have other cases.
        return

    listed = onnx_node_tests.expected_failures()
    passed = [result for result in results if result.outcome == "passed"]
    assert [result for result in results if result.outcome != "passed" and result.name not in listed] == []
    # The last bit of a 16-bit float differs between processors, so an imprecise case may pass on some.
    outdated = [result.name for result in passed if listed.get(result.name, "imprecise") != "imprecise"]
    assert outdated == [], "take these off the list: python -m tools.benchmarks.onnx_node_tests --shrink"
    assert len(listed) <= MOST_LISTED
    assert len(passed) >= 2076  # As in the README.
    assert sum(result.core for result in passed) >= 1860
