"""Write docs/onnx-operators.md from the table of operators: python -m tools.docs.onnx_operator_page"""

from tests.support.onnx_operator_page import PAGE, page

if __name__ == "__main__":
    PAGE.write_text(page())
