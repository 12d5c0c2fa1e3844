import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

from jitkit_converters.onnx.ops import arithmetic, casts, dtypes, shapes

SMALL = [TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2, TensorProto.UINT2, TensorProto.FLOAT4E2M1]


@pytest.mark.parametrize("number", SMALL, ids=TensorProto.DataType.Name)
def test_casts_below_eight_bits_equal_numpys(number):
    values = np.arange(-8, 8, 0.25, dtype=np.float32) if number == TensorProto.FLOAT4E2M1 else np.arange(-10, 18)
    expected = values.astype(onnx.helper.tensor_dtype_to_np_dtype(number))
    narrowed = casts.cast(torch.from_numpy(values), to=number)
    assert dtypes.to_numpy(narrowed).astype(np.float32).tolist() == expected.astype(np.float32).tolist()
    assert (
        casts.cast(dtypes.from_numpy(expected), to=TensorProto.FLOAT).tolist() == expected.astype(np.float32).tolist()
    )


@pytest.mark.parametrize("value", [2**60 + 1, 2**63 - 1])
def test_padding_with_a_large_integer_is_exact(value):
    assert shapes.pad(torch.tensor([1]), [1, 0], value).tolist() == [value, 1]


def test_largest_uint64_values_add_exactly_and_are_not_compared_wrongly():
    large, one = torch.tensor([2**63 + 5], dtype=torch.uint64), torch.tensor([1], dtype=torch.uint64)
    assert arithmetic.add(large, one).tolist() == [2**63 + 6]
    with pytest.raises(ValueError, match="uint64"):
        arithmetic.greater(large, one)
