"""Operators on tensors that only TorchScript has, or that have a public twin which other tools know better."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.torch_compat import PACK_PADDED
from jitkit_converters.torchscript.ops.dtypes import CODES, DTYPES, LAYOUTS, MEMORY_FORMATS, dtype_of
from jitkit_converters.torchscript.ops.numbers import Number, as_tensor, to_number
from jitkit_converters.torchscript.ops.registry import Implementation, builtin, builtins

aten = torch.ops.aten

_PROPERTIES = "data device grad is_cpu is_cuda is_meta is_mkldnn is_mps is_nested is_sparse is_sparse_csr is_xpu is_xla"


def _property(name: str) -> Implementation:
    descriptor = getattr(Tensor, name)
    return lambda x: getattr(x, name) if isinstance(x, Tensor) else descriptor.__get__(as_tensor(x))


def _without_gradient(function: Implementation) -> Implementation:
    return torch.no_grad()(lambda *args: function(*args))


builtins({f"prim::{name}": _property(name) for name in (*_PROPERTIES.split(), "requires_grad", "itemsize", "nbytes")})
builtins({f"prim::{name}": lambda x: False for name in ("is_vulkan", "is_ipu", "is_mtia", "is_maia", "is_ort")})
builtins(
    {
        f"_no_grad_{name}": _without_gradient(getattr(aten, name))
        for name in ("embedding_renorm_", "fill_", "normal_", "uniform_", "zero_")
    }
)
builtins(
    {
        "prim::dtype": lambda x: CODES[x.dtype],
        "prim::layout": lambda x: LAYOUTS[as_tensor(x).layout],
        "prim::type": lambda device: torch.device(device).type,
        "prim::index": lambda device: torch.device(device).index,
        "prim::tolist": lambda x, *_: Tensor.tolist(as_tensor(x)),
        "dim": lambda x: (x.tensor() if type(x) is Number else x).dim(),
        "numel": lambda x: as_tensor(x).numel(),
        "element_size": lambda x: as_tensor(x).element_size(),
        "stride": lambda x, dim=None: list(x.stride()) if dim is None else x.stride(dim),
        "cpu": lambda x: as_tensor(x).cpu(),
        "device": torch.device,
        "Size": list,
        "_infer_size": lambda a, b: list(torch.broadcast_shapes(a, b)),
        "broadcast_shapes": lambda *shapes: list(torch.broadcast_shapes(*shapes)),
        "_list_to_tensor": lambda items: torch.tensor(items, dtype=torch.int32),
        "_tensor_to_list": Tensor.tolist,
        "_pack_sequence": lambda *fields: fields,
        "is_grad_enabled": torch.is_grad_enabled,
        "is_autocast_enabled": torch.is_autocast_enabled,
        "is_autocast_cpu_enabled": lambda: torch.is_autocast_enabled("cpu"),
        "get_autocast_dtype": lambda device: CODES[torch.get_autocast_dtype(device)],
        "is_scripting": lambda: True,
        "_get_tracing_state": lambda: False,
        "has_torch_function": lambda *_: False,
        "manual_seed": lambda seed: torch.manual_seed(seed) and None,
        "set_grad_enabled": lambda mode: torch.set_grad_enabled(mode) and None,
        "backward": torch.autograd.backward,
        # Only the layout of the memory differs, and training needs the dense one.
        "to_mkldnn": lambda x, dtype=None: x,
    }
)


@builtin("size", "prim::shape")
def size(x: Tensor, dim: int | None = None) -> Any:
    return [*(x.tensor() if type(x) is Number else x).shape] if dim is None else x.shape[dim]


@builtin("view")
def view(x: Tensor, shape: Any) -> Tensor:
    x = as_tensor(x)
    if isinstance(shape, int):
        return aten.view.dtype(x, shape)
    # Whether strides allow a view depends on the batch size and the memory format, which a trace fixed.
    return x.view(shape) if x.is_contiguous() else x.reshape(shape)


@builtin("contiguous")
def contiguous(x: Tensor, memory_format: int = 0) -> Tensor:
    return as_tensor(x).contiguous(memory_format=MEMORY_FORMATS[memory_format])


@builtin("to")
def to(x: Tensor, *args: Any, **options: Any) -> Tensor:
    """All seven overloads. Each takes its targets first, then `non_blocking`, `copy` and a memory format."""
    if len(args) == 1 and not options and type(x) is Tensor and type(args[0]) in (int, torch.device):
        target = DTYPES[args[0]] if type(args[0]) is int else args[0]
        return x if target is x.dtype or target == x.device else x.to(target)
    flags = next((i for i, value in enumerate(args) if isinstance(value, bool)), len(args))
    dtype, device = options.get("dtype"), options.get("device")
    for target in args[:flags]:
        if isinstance(target, int | torch.dtype):
            dtype = target
        elif isinstance(target, torch.device | str):
            device = target
        elif target is not None:
            dtype, device = target.dtype, as_tensor(target).device
    rest = dict(zip(("non_blocking", "copy", "memory_format"), args[flags:], strict=False)) | options
    layout = {} if rest.get("memory_format") is None else {"memory_format": MEMORY_FORMATS[rest["memory_format"]]}
    return as_tensor(x).to(device=device, dtype=dtype_of(dtype), copy=rest.get("copy", False), **layout)


@builtin("tensor")
def new_tensor(data: Any, dtype: int | None = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    return torch.tensor(data, dtype=dtype_of(dtype), device=device, requires_grad=requires_grad)


@builtin("as_tensor")
def tensor_of(data: Any, dtype: int | None = None, device: Any = None) -> Tensor:
    return torch.as_tensor(as_tensor(data), dtype=dtype_of(dtype), device=device)


@builtin("copy_")
def copy_into(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return as_tensor(x).copy_(source) if isinstance(source, Tensor) else as_tensor(x).fill_(to_number(source))


@builtin("softmax")
def softmax(x: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    return torch.softmax(x, dim, dtype_of(dtype))


@builtin("log_softmax")
def log_softmax(x: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    return torch.log_softmax(x, dim, dtype_of(dtype))


@builtin("_convolution")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = settings[:6]
    if transposed:
        spread = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.dim() - 3]
        return spread(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return (F.conv1d, F.conv2d, F.conv3d)[weight.dim() - 3](x, weight, bias, stride, padding, dilation, groups)


@builtin("_convolution_mode")
def convolution_with_named_padding(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return (F.conv1d, F.conv2d, F.conv3d)[weight.dim() - 3](x, weight, *settings)


@builtin("__interpolate")
def interpolate(x: Tensor, size: Any = None, scale: Any = None, mode: str = "nearest", *rest: Any) -> Tensor:
    align_corners, *others = rest or (None,)
    return F.interpolate(x, size, scale, mode, None if mode.startswith(("nearest", "area")) else align_corners, *others)


builtin("__upsample")(interpolate)
builtin("__upsample_nearest")(lambda x, size=None, scale=None: interpolate(x, size, scale))
builtin("__upsample_bilinear")(lambda x, size=None, scale=None: interpolate(x, size, scale, "bilinear", True))


@builtin("_pack_padded_sequence")
def pack_padded_sequence(x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    # The lengths must be on the CPU, and the cast that put them there now follows the model's device.
    return PACK_PADDED(x, lengths.cpu(), batch_first)


@builtin("Generator")
def new_generator(device: Any = None, seed: int | None = None) -> torch.Generator:
    generator = torch.Generator(device or "cpu")
    return generator if seed is None else generator.manual_seed(seed)


@builtin("grad")
def gradients(
    outputs: Any, inputs: Any, seeds: Any = None, retain: Any = None, create: bool = False, unused: bool = False
) -> list[Tensor]:
    return list(torch.autograd.grad(outputs, inputs, seeds, retain, create, allow_unused=unused))
