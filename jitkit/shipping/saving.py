"""`save` with all its options. The model is first saved as it is, and that file is then rewritten."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jitkit import saving
from jitkit.core.progress import Progress
from jitkit.data.sources import DataLike
from jitkit.modalities.options import Options
from jitkit.probing.inputs import GivenShapes
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Precision
from jitkit_converters.torch_compat import exclusive


@exclusive()
def save(
    module: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    input_shapes: GivenShapes = None,
    opset: int | None = None,
    free_batch: bool = False,
    rebuild: bool = False,
    dtype: str | torch.dtype | None = None,
    data: DataLike | None = None,
    keep_float: str | Sequence[str] = (),
    embed_preprocessing: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> saving.Saved:
    """Write a loaded model, or any module, in the format that the suffix names. The result takes any batch size.

    The file is loaded again and compared with `module` before it gets its name. `example_inputs` is a tensor, or
    a tuple or dict of arguments; `input_shapes` gives sizes where there are none, and names for further free axes.

    A loaded model that stays in its own format changes only its weights, unless `free_batch` asks to repair its
    batch size too, or `opset` or `rebuild` asks for a file that is written afresh.

    `dtype` is "int8", "float16" or "float32", for all layers but those that match `keep_float`. With
    `embed_preprocessing` the file takes uint8 RGB images of any size. `data` calibrates int8 and measures both files;
    `options` say how it meets the model, as in `evaluate`.
    """
    how = saving.SaveOptions(input_shapes, opset, free_batch, rebuild)
    if unknown := options.keys() - {field.name for field in fields(Options)}:
        raise TypeError(f"save() got an unexpected keyword argument {min(unknown)!r}")
    file, patterns = Path(path), (keep_float,) if isinstance(keep_float, str) else tuple(keep_float)
    precision = None if dtype is None else Precision(str(dtype).removeprefix("torch."), keep_float=patterns)
    if patterns and (precision is None or precision.dtype == "float32"):
        raise JitkitError("--keep-float goes with --dtype int8 or float16.")
    if precision is None and not embed_preprocessing:
        if data is not None or Options(**options) != Options():
            raise JitkitError(
                "--data, and the flags on how it meets the model, go with --dtype or --embed-preprocessing. "
                "To measure two files on data, use `jitkit compare --data`."
            )
        return saving.save(module, file, example_inputs, how)
    from jitkit.shipping.changed import save_changed  # A plain save needs neither the pipeline nor the exporter.

    return save_changed(module, file, example_inputs, how, precision, embed_preprocessing, data, options, progress)
