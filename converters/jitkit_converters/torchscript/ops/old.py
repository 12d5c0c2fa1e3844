"""Operators as they were: those whose meaning changed with the archive's version, and those that torch dropped."""

from typing import Any

import torch
from torch import Tensor

from jitkit_converters.torchscript.ops import numbers
from jitkit_converters.torchscript.ops.dtypes import DTYPES
from jitkit_converters.torchscript.ops.numbers import Number, as_tensor
from jitkit_converters.torchscript.ops.registry import Implementation, builtin, builtins

aten = torch.ops.aten


def _is_integral(value: Any) -> bool:
    if isinstance(value, Tensor | Number):
        return not (value.dtype.is_floating_point or value.dtype.is_complex)
    return isinstance(value, int | torch.SymInt)


@builtin("div", until=3)
def divide_integers_whole(a: Any, b: Any, **options: Any) -> Any:
    if not options and isinstance(a, Tensor | Number) and _is_integral(a) and _is_integral(b):
        return numbers.divide(a, b, rounding_mode="trunc")
    return numbers.divide(a, b, **options)


@builtin("div_", until=3)
def divide_integers_whole_in_place(a: Any, b: Any, **options: Any) -> Any:
    if not options and _is_integral(a) and _is_integral(b):
        options = {"rounding_mode": "trunc"}
    return numbers.in_place(numbers.divide, "div_")(a, b, **options)


@builtin("full", until=4)
def full_of_floats(shape: list[int], value: Any, **options: Any) -> Tensor:
    return aten.full.default(shape, float(value) if options.get("dtype") is None else value, **options)


@builtin("linspace", until=7)
def linspace_of_a_hundred(start: Any, end: Any, steps: int | None = None, **options: Any) -> Tensor:
    return aten.linspace(start, end, 100 if steps is None else steps, **options)


@builtin("logspace", until=8)
def logspace_of_a_hundred(start: Any, end: Any, steps: int | None = None, *base: float, **options: Any) -> Tensor:
    return aten.logspace(start, end, 100 if steps is None else steps, *base, **options)


@builtin("stft")
def stft(x: Tensor, n_fft: int, *args: Any) -> Tensor:
    """Until torch 2.0, real input gave pairs of reals unless the call said otherwise. No version marks the change."""
    centered = len(args) > 4 and isinstance(args[4], str)
    defaults: tuple[Any, ...] = (None, None, None, *((True, "reflect") if centered else ()), False, None, None)
    *settings, return_complex = (*args, *defaults[len(args) :])[: len(defaults)]
    spectrum = (aten.stft.center if centered else aten.stft.default)(x, n_fft, *settings, True, *args[len(defaults) :])
    if return_complex is None:
        return_complex = x.is_complex() or (settings[2] is not None and settings[2].is_complex())
    return spectrum if return_complex else torch.view_as_real(spectrum)


@builtin("istft")
def istft(spectrum: Tensor, *args: Any) -> Tensor:
    return aten.istft.default(_as_complex(spectrum), *args)


def _as_complex(x: Tensor) -> Tensor:
    return x if x.is_complex() else torch.view_as_complex(x.contiguous())


def _fourier(transform: Implementation, x: Tensor, axes: int, normalized: bool, **options: Any) -> Tensor:
    return transform(x, dim=list(range(-axes, 0)), norm="ortho" if normalized else "backward", **options)


@builtin("fft")
def fft_of_pairs(x: Tensor, axes: int, normalized: bool = False) -> Tensor:
    return torch.view_as_real(_fourier(torch.fft.fftn, _as_complex(x), axes, normalized))


@builtin("ifft")
def ifft_of_pairs(x: Tensor, axes: int, normalized: bool = False) -> Tensor:
    return torch.view_as_real(_fourier(torch.fft.ifftn, _as_complex(x), axes, normalized))


@builtin("rfft")
def rfft_to_pairs(x: Tensor, axes: int, normalized: bool = False, onesided: bool = True) -> Tensor:
    return torch.view_as_real(_fourier(torch.fft.rfftn if onesided else torch.fft.fftn, x, axes, normalized))


@builtin("irfft")
def irfft_of_pairs(x: Tensor, axes: int, normalized: bool = False, onesided: bool = True, sizes: Any = ()) -> Tensor:
    shape = list(sizes) or (None if onesided else x.shape[-axes - 1 : -1])
    return _fourier(torch.fft.irfftn, _as_complex(x), axes, normalized, s=shape)


# Before torch 1.3 these two had no `align_corners`, and behaved as if it were true.
@builtin("grid_sampler")
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool = True) -> Tensor:
    return torch.grid_sampler(x, grid, mode, padding, align_corners)


@builtin("affine_grid_generator")
def affine_grid(theta: Tensor, size: list[int], align_corners: bool = True) -> Tensor:
    return torch.affine_grid_generator(theta, size, align_corners)


def _with_boolean_mask(operator: Implementation) -> Implementation:
    """Before torch 1.2 masks were bytes."""
    return lambda x, mask, *rest: operator(x, mask.bool() if mask.dtype == torch.uint8 else mask, *rest)


def _cast(dtype: torch.dtype) -> Implementation:
    return lambda x, non_blocking=False: as_tensor(x).to(dtype)


_CASTS = {"Byte": 0, "Char": 1, "Short": 2, "Int": 3, "Long": 4, "Half": 5, "Float": 6, "Double": 7}
builtins({f"_cast_{name}": _cast(DTYPES[code]) for name, code in _CASTS.items()})
builtins({name: _with_boolean_mask(getattr(aten, name)) for name in ("masked_fill", "masked_fill_", "masked_select")})
