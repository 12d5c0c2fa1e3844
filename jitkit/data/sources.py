"""Whatever users pass as data, as the two kinds of source that the pipeline takes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset

from jitkit.core.metadata import ModelMetadata
from jitkit.data.arrays.named import columns_of, read_inputs
from jitkit.data.arrays.reading import arrays_in, hold_pixels, read_array
from jitkit.data.columns import joined_columns
from jitkit.data.either_way import Splits, either_way
from jitkit.data.file_kinds import kind_of
from jitkit.data.images import ArrayImages
from jitkit.data.joined import JoinedImages
from jitkit.data.loader import Loader
from jitkit.data.pixels import are_pixels
from jitkit.data.reading import existing, is_table, load_data, load_images, named_arrays, table_files
from jitkit.data.settings import DataSettings, recorded_reading
from jitkit.data.split import IMAGE, Column, Data, Images, Split, without_labels
from jitkit_converters.errors import JitkitError

DataLike = Data | Split | str | os.PathLike[str] | Iterable[Any] | Dataset[Any]
Source = Split | Loader


def read_data(data: Any, options: Mapping[str, Any], saved: ModelMetadata) -> Any:
    """A path or a data frame, read by these keywords of `load_data` and the model's record. Other data stays."""
    if isinstance(data, str | os.PathLike) or is_table(data):
        return load_data(data, **options, recorded=recorded_reading(saved))
    if data is not None and (unused := [name for name in options if name != "read_as"]):
        raise JitkitError(f"{unused[0]} is for data that is given as a path. Pass it to load_data instead.")
    return data


def sources_of(data: DataLike, batch_size: int, shuffle: bool = False) -> dict[str, Source]:
    """By the name of the split, in the order train, val, test."""
    if isinstance(data, str | os.PathLike) or is_table(data):
        data = load_data(data)
    if data is None:
        raise JitkitError("The data is None: the data set has no such split.")
    if isinstance(data, Data):
        return {name: split for name in ("train", "val", "test") if (split := getattr(data, name)) is not None}
    return {"train": data if isinstance(data, Split) else Loader(data, batch_size, shuffle)}


def unlabelled(inputs: Any, **options: Any) -> Split:
    """What `predict` takes: paths, PIL images, arrays, a table, a column or a split. `options` are `load_data`'s."""
    if hasattr(inputs, "iloc") and inputs.ndim == 1:  # One row of a DataFrame.
        inputs = {name: [value] for name, value in inputs.items()}
    if isinstance(inputs, Image):
        inputs = ArrayImages.of(_pixels(inputs)[None], "the array", DataSettings.of(options))
    elif isinstance(inputs, Sequence) and inputs and all(isinstance(item, Image) for item in inputs):
        settings = DataSettings.of({"channels": "last", **options})
        inputs = JoinedImages(
            [ArrayImages.of(_pixels(each)[None], f"input {n}", settings) for n, each in enumerate(inputs)]
        )
    elif is_table(inputs) or (isinstance(inputs, Mapping) and all(np.ndim(each) == 1 for each in inputs.values())):
        inputs = table_files().read_object(inputs, DataSettings.of(options), labelled=False)["train"]
    elif isinstance(inputs, str | os.PathLike):
        inputs = _of_files([inputs], options)
    elif isinstance(inputs, Sequence) and all(isinstance(item, str | os.PathLike) for item in inputs):
        inputs = _of_files(inputs, options)
    elif isinstance(inputs, Tensor | np.ndarray | Sequence | Mapping):
        inputs = _of_arrays(inputs, DataSettings.of(options))
    if isinstance(inputs, Split):
        return inputs
    return Split("the inputs", inputs, torch.empty(len(inputs), 0), torch.arange(len(inputs)))


def _of_arrays(given: Any, settings: DataSettings) -> Split:
    arrays = named_arrays(given)
    first, *others = arrays.values()
    images = first[None] if _is_one_image(first.shape) else first
    return either_way(
        settings,
        lambda: not others and are_pixels(images),
        lambda settings: _alone("the array", {IMAGE: ArrayImages.of(images, "the array", settings)}),
        lambda settings: _alone("the array", columns_of(arrays, "the array")),
    )["train"]


def _of_files(paths: Sequence[str | os.PathLike[str]], options: dict[str, Any]) -> Split | Images:
    settings, files, read = DataSettings.of(options), list(map(existing, paths)), cache(read_array)
    if any(file.is_dir() or kind_of(file) == "picture" for file in files):
        return load_images(paths, **options)
    if len(kinds := {kind_of(file) == "table" for file in files}) != 1:
        return load_images(paths, **options)
    are_tables = kinds.pop()

    def pixels() -> bool | None:
        if are_tables:
            return table_files().holds_pixels(files[0], settings) or False
        found = arrays_in(files[0], kind_of(files[0]))
        return hold_pixels(found, read, settings.dataset) or (not found[1:] and are_pixels(read(found[0])[None]))

    def as_stored(settings: DataSettings) -> Splits:
        if are_tables:
            frames = [table_files().read_frame(file, settings) for file in files]
            return {"train": table_files().unlabelled_rows(frames, settings)}
        each = [read_inputs(arrays_in(file, kind_of(file)), file, settings, read) for file in files]
        if not each[1:]:
            return _alone(str(files[0]), each[0])
        alike = each if len(each[0]) > 1 else [dict(zip(each[0], own.values(), strict=False)) for own in each]
        return _alone("the inputs", joined_columns(alike))

    def as_images(settings: DataSettings) -> Splits:
        return _alone("the inputs", {IMAGE: load_images(files, **vars(settings))})

    return either_way(settings, pixels, as_images, as_stored)["train"]


def _alone(source: str, columns: Mapping[str, Column]) -> Splits:
    return {"train": without_labels(source, columns)}


def _pixels(image: Image) -> np.ndarray:
    return np.array(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def _is_one_image(shape: Sequence[int]) -> bool:
    """A square, or height x width x 3, which as a batch would be images three pixels wide."""
    return (len(shape) == 2 and shape[0] == shape[1]) or (len(shape) == 3 and shape[2] == 3 and min(shape[:2]) > 4)
