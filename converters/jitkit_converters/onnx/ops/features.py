"""Fourier transforms, and the features that audio and text models start from."""

from typing import Literal

import torch
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import only
from jitkit_converters.onnx.ops.dtypes import known_type, torch_dtype
from jitkit_converters.onnx.ops.registry import op


@op("DFT", since=20, static=(1, 2))
def dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    along, length = (-2 if axis is None else only(axis)) % x.ndim, only(length)
    parts = x if x.itemsize >= 4 else x.float()
    signal = parts[..., 0] if x.shape[-1] == 1 else torch.complex(parts[..., 0], parts[..., 1])
    if inverse and onesided:
        return torch.fft.irfft(signal, length, along).unsqueeze(-1).to(x.dtype)
    y = (torch.fft.ifft if inverse else torch.fft.fft)(signal, length, along)
    y = y.narrow(along, 0, y.shape[along] // 2 + 1) if onesided else y
    return torch.view_as_real(y.resolve_conj()).to(x.dtype)


@op("DFT", since=17, static=(1,))
def dft_along_attribute(
    x: Tensor, length: int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@op("STFT", since=17, static=(1, 3))
def stft(
    signal: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int = 1
) -> Tensor:
    signal = signal.unsqueeze(-1) if signal.ndim == 2 else signal  # torch's exporter leaves that axis out.
    size = only(length) or (signal.shape[1] if window is None else window.shape[0])
    frames = signal.unfold(1, size, only(step))
    return dft((frames if window is None else frames * window).mT, onesided=onesided)


@op("MelWeightMatrix", since=17, static=(0, 1, 2, 3, 4), check=known_type("output_datatype"))
def mel_weight_matrix(
    bins: int,
    dft_length: int,
    sample_rate: int,
    lowest: float,
    highest: float,
    *,
    output_datatype: int = 1,
    device: torch.device | None = None,
) -> Tensor:
    count, length = only(bins), only(dft_length)
    low, high = 2595 * torch.log10(1 + torch.tensor([only(lowest), only(highest)], dtype=torch.float64) / 700)
    mels = low + torch.arange(count + 2, dtype=torch.float64) * (high - low) / (count + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // only(sample_rate)
    left, centre, right, rows = edges[:-2], edges[1:-1], edges[2:], torch.arange(length // 2 + 1)[:, None]
    slopes = torch.where(rows < centre, (rows - left) / (centre - left), (right - rows) / (right - centre))
    return slopes.clamp(min=0).masked_fill(rows == centre, 1).to(device, torch_dtype(output_datatype))


def _occurrences(rows: Tensor, grams: Tensor, skips: range) -> Tensor:
    counts = rows.new_zeros(rows.shape[0], len(grams))
    for skip in skips:
        span = (grams.shape[1] - 1) * (skip + 1) + 1
        if span <= rows.shape[1]:
            seen = rows.unfold(1, span, 1)[..., None, :: skip + 1]
            counts = counts + (seen == grams).all(-1).sum(1)
    return counts


@op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int],
    weights: list[float] | None = None,
) -> Tensor:
    """Integer tokens only"""
    rows = torch.atleast_2d(x).long()
    found = []
    for length, pool in enumerate(rows.new_tensor(pool_int64s).tensor_split(ngram_counts[1:]), 1):
        skips = (1 if length == 1 else max_skip_count + 1) if min_gram_length <= length <= max_gram_length else 0
        found.append(_occurrences(rows, pool.reshape(-1, length), range(skips)))
    counts = torch.cat(found, 1).float()
    counts = counts.clamp(max=1) if mode == "IDF" else counts
    counts = counts * counts.new_tensor(weights) if weights and mode != "TF" else counts
    y, columns = counts.new_zeros(rows.shape[0], max(ngram_indexes) + 1), rows.new_tensor(ngram_indexes)
    y = y.scatter_reduce(1, columns.expand_as(counts), counts, "amax" if mode == "IDF" else "sum", include_self=False)
    return y if x.ndim == 2 else y[0]
