"""Tells what a path holds and hands it to its reader."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from jitkit.data.arrays import arrays_in, read_pairs
from jitkit.data.images import ArrayImages
from jitkit.data.labels import Part, labelled
from jitkit.data.settings import DataSettings
from jitkit.data.split import Data, Images, Split
from jitkit_converters.errors import JitkitError


def load_data(path: str | os.PathLike[str], **options: Any) -> Data:
    settings, path = DataSettings.of(options), Path(path)
    if not path.exists():
        raise JitkitError(f"{path} does not exist. Check the path.")
    files = sorted(path.glob("*byte*")) if path.is_dir() else [path]
    splits = labelled(read_pairs([array for file in files for array in arrays_in(file)], path, settings), settings)
    return Data(splits.get("train"), splits.get("val"), splits.get("test"))


def load_images(paths: Sequence[str | os.PathLike[str]], **options: Any) -> Images:
    [array] = arrays_in(Path(paths[0]))
    return ArrayImages.of(array.read(), array.source, DataSettings.of(options))


def from_arrays(
    images: np.ndarray | Tensor, labels: Any, classes: Sequence[str] | None = None, **options: Any
) -> Split:
    settings = DataSettings.of(options)
    pixels = ArrayImages.of(np.asarray(images), "the array", settings)
    part = Part("the array", pixels, np.asarray(labels), None if classes is None else tuple(classes))
    return labelled({"train": part}, settings)["train"]
