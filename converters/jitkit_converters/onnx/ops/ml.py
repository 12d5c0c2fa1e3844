"""The linear models and the preprocessing of the domain ai.onnx.ml."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.registry import op

ml = partial(op, since=1, domain="ai.onnx.ml")

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC"]
_LEARNED = ("coefficients", "intercepts")


def _scores(x: Tensor, coefficients: Tensor, intercepts: Tensor | None, count: int) -> Tensor:
    rows = torch.atleast_2d(x).to(coefficients.dtype)
    return F.linear(rows, coefficients.reshape(count, -1), None if intercepts is None else intercepts.reshape(count))


def _transformed(scores: Tensor, transform: Transform) -> Tensor:
    return scores if transform == "NONE" else scores.softmax(1) if transform == "SOFTMAX" else scores.sigmoid()


def _transforms_several(attributes: dict[str, Any]) -> str | None:
    """`post_transform` only with several targets"""
    # With one target onnxruntime ignores the transform and the specification does not, so no answer is safe.
    transform = attributes.get("post_transform", "NONE")
    return (
        f"post_transform={transform} with one target"
        if transform != "NONE" and attributes.get("targets", 1) == 1
        else None
    )


def _scores_each_class(attributes: dict[str, Any]) -> str | None:
    """One row of coefficients for each class"""
    classes = len(attributes.get("classlabels_strings") or attributes.get("classlabels_ints") or ())
    rows = len(attributes["intercepts"]) if "intercepts" in attributes else classes
    return None if rows == classes > 1 else f"{rows} rows of coefficients for {classes} classes"


@ml("LinearRegressor", learned=_LEARNED, check=_transforms_several)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Tensor,
    intercepts: Tensor | None = None,
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Tensor:
    return _transformed(_scores(x, coefficients, intercepts, targets), post_transform)


@ml("LinearClassifier", learned=_LEARNED, check=_scores_each_class)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Tensor,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Tensor | None = None,
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> tuple[Any, Tensor]:
    scores = _scores(x, coefficients, intercepts, len(classlabels_strings or classlabels_ints))
    best = scores.argmax(1)
    if classlabels_strings:
        return np.array(classlabels_strings, dtype=object)[best.numpy(force=True)], _transformed(scores, post_transform)
    return best.new_tensor(classlabels_ints)[best], _transformed(scores, post_transform)


@ml("Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Tensor:
    x = x if x.is_floating_point() else x.float()
    return ((x - x.new_tensor(offset)) * x.new_tensor(scale)).float()


@ml("Normalizer")
def normalizer(x: Tensor, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    x = x.float()
    size = x.amax(-1, True) if norm == "MAX" else torch.linalg.vector_norm(x, 1 if norm == "L1" else 2, -1, True)
    return x / size.masked_fill(size == 0, 1)


@ml("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).to(x.dtype)


@ml("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    missing = x.isnan() if np.isnan(replaced) else x == replaced
    return torch.where(missing, x.new_tensor(imputed_value_floats or imputed_value_int64s), x)


@ml("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor, *, labels: Sequence[str] = ()) -> Any:
    if labels:  # They stand in for a stored `x` of strings.
        return np.array([labels], dtype=object)[:, indices.flatten().numpy(force=True)]
    return torch.atleast_2d(x).index_select(-1, indices.flatten())


@ml("ZipMap")
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, Tensor]]:
    """Gives a dict of tensors for each sample"""
    labels: Sequence[Any] = classlabels_strings or classlabels_int64s
    order = sorted(range(len(labels)), key=labels.__getitem__)  # As onnxruntime's dicts are.
    return [{labels[place]: row[place] for place in order} for row in map(Tensor.unbind, torch.atleast_2d(x))]
