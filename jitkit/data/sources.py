"""Whatever users pass as data, as the two kinds of source that the pipeline takes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset

from jitkit.data.images import ArrayImages
from jitkit.data.joined import JoinedImages
from jitkit.data.loader import Loader
from jitkit.data.reading import from_arrays, load_data, load_images
from jitkit.data.settings import DataSettings
from jitkit.data.split import Data, Split
from jitkit_converters.errors import JitkitError

DataLike = Data | Split | str | os.PathLike[str] | Iterable[Any] | Dataset[Any]
Source = Split | Loader


def sources_of(data: DataLike, batch_size: int, shuffle: bool = False) -> dict[str, Source]:
    """By the name of the split, in the order train, val, test."""
    if isinstance(data, str | os.PathLike):
        data = load_data(data)
    if data is None:
        raise JitkitError("The data is None: the data set has no such split.")
    if isinstance(data, Data):
        return {name: split for name in ("train", "val", "test") if (split := getattr(data, name)) is not None}
    return {"train": data if isinstance(data, Split) else Loader(data, batch_size, shuffle)}


def unlabelled(inputs: Any, **options: Any) -> Split:
    """What `predict` takes: paths, PIL images, arrays, a column or a split. `options` are those of `load_data`."""
    if isinstance(inputs, Image):
        inputs = _pixels(inputs)[None]
    elif isinstance(inputs, Sequence) and inputs and all(isinstance(item, Image) for item in inputs):
        settings = DataSettings.of({"channels": "last", **options})
        inputs = JoinedImages(
            [ArrayImages.of(_pixels(each)[None], f"input {n}", settings) for n, each in enumerate(inputs)]
        )
    elif isinstance(inputs, Tensor | np.ndarray) and _is_one_image(inputs.shape):
        inputs = inputs[None]
    listed = isinstance(inputs, Sequence) and any(isinstance(item, Tensor | np.ndarray) for item in inputs)
    if listed or isinstance(inputs, Tensor | np.ndarray):
        inputs = from_arrays(inputs, np.zeros(len(inputs), np.int64), **options)
    elif isinstance(inputs, str | os.PathLike | Sequence):
        inputs = load_images(inputs, **options)
    if isinstance(inputs, Split):
        return inputs
    return Split("the inputs", inputs, torch.empty(len(inputs), 0), torch.arange(len(inputs)))


def _pixels(image: Image) -> np.ndarray:
    return np.array(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def _is_one_image(shape: Sequence[int]) -> bool:
    """A square, or height x width x 3, which as a batch would be images three pixels wide."""
    return (len(shape) == 2 and shape[0] == shape[1]) or (len(shape) == 3 and shape[2] == 3 and min(shape[:2]) > 4)
