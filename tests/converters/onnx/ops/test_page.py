import onnx
import pytest

from tests.support.onnx_operator_page import PAGE, page


def test_page_of_operators_is_current():
    text = PAGE.read_text()
    if f"with onnx {onnx.__version__.rpartition('.')[0]} " not in text:
        pytest.skip("the page lists the operators of another version of onnx")
    assert text == page(), "run python -m tools.docs.onnx_operator_page"
