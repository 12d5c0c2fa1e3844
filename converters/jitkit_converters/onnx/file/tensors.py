"""Stored numbers to torch tensors and back, bit for bit."""

import math
import warnings

import numpy as np
import onnx
import torch
from onnx import AttributeProto, TensorProto
from torch import Tensor

from jitkit_converters.onnx.file.protos import DamageError, Slot
from jitkit_converters.onnx.ops.dtypes import DTYPES, from_numpy, to_numpy

_ADOPTED_BYTES = 2**25
PACKED_BITS: dict[int, int] = {
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.INT2: 2,
    TensorProto.UINT2: 2,
}
"""The types that a file packs several to a byte. In memory, each value has a byte."""


def byte_count(proto: TensorProto) -> int:
    if any(size < 0 for size in proto.dims):
        raise DamageError(f"the tensor {proto.name!r} has the shape {list(proto.dims)}")
    bits = PACKED_BITS.get(proto.data_type, 8 * DTYPES[proto.data_type].itemsize)
    return -(-math.prod(proto.dims) * bits // 8)


def decode(slot: Slot) -> Tensor:
    """The numbers that a slot holds inside the model file."""
    if isinstance(slot, AttributeProto):
        return torch.tensor(list(slot.floats) or slot.f, dtype=torch.float32)
    expected = byte_count(slot)
    try:
        raw = slot.raw_data if slot.HasField("raw_data") else _packed(onnx.numpy_helper.to_array(slot))
    except (ValueError, TypeError) as error:
        raise DamageError(f"the tensor {slot.name!r} does not hold what its shape {list(slot.dims)} needs") from error
    if len(raw) != expected:
        raise DamageError(f"the tensor {slot.name!r} holds {len(raw):,} bytes where its shape needs {expected:,}")
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory, but `raw` has no other owner.
        data = torch.from_numpy(np.frombuffer(raw, np.uint8))
    # A copy is aligned for torch's kernels; of a large tensor it would raise the peak of memory too far.
    return from_bytes(slot, data if expected >= _ADOPTED_BYTES else data.clone())


def from_bytes(proto: TensorProto, data: Tensor) -> Tensor:
    if proto.data_type in PACKED_BITS:
        packed = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data.numpy().tobytes())
        return from_numpy(onnx.numpy_helper.to_array(packed))
    dtype = DTYPES[proto.data_type]
    return data.view(dtype).reshape(list(proto.dims)) if data.numel() else torch.empty(list(proto.dims), dtype=dtype)


def to_bytes(tensor: Tensor, data_type: int) -> memoryview:
    if data_type in PACKED_BITS:
        return memoryview(_packed(to_numpy(tensor)))
    if not tensor.numel():
        return memoryview(b"")
    flat = tensor.to(DTYPES[data_type]).contiguous().reshape(-1)
    # A single element counts as contiguous whatever its stride is, and then cannot be viewed as bytes.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def strip(slot: Slot) -> None:
    """Take the numbers out of a slot, and leave a mark of how they were stored."""
    if isinstance(slot, AttributeProto):
        del slot.floats[1:]
    elif slot.HasField("raw_data"):
        slot.raw_data = b""
    else:
        slot.ClearField(onnx.helper.tensor_dtype_to_field(slot.data_type))


def encode(slot: Slot, tensor: Tensor) -> None:
    """Put numbers into a slot, in the field that it used before."""
    if isinstance(slot, AttributeProto):
        if slot.floats:
            slot.floats[:] = tensor.flatten().tolist()
        else:
            slot.f = tensor.item()
        return
    strip(slot)
    slot.dims[:] = tensor.shape
    if slot.HasField("raw_data") or slot.data_type in PACKED_BITS or tensor.is_complex():
        slot.raw_data = bytes(to_bytes(tensor, slot.data_type))
        return
    values = tensor.to(DTYPES[slot.data_type]).flatten()
    field = onnx.helper.tensor_dtype_to_field(slot.data_type)
    if field == "int32_data" and (values.is_floating_point() or values.dtype == torch.bool):
        values = values.view(torch.uint16 if values.itemsize == 2 else torch.uint8)
    getattr(slot, field).extend(values.tolist())


def densify(values: Tensor, indices: Tensor, shape: list[int]) -> Tensor:
    dense = values.new_zeros(shape)
    if indices.ndim == 1:
        dense.view(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def _packed(array: np.ndarray) -> bytes:
    return onnx.numpy_helper.from_array(array).raw_data
