"""Outputs that name their classes, as scikit-learn's exports give them: a label, and a dict of scores for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitkit_converters.torch_compat import tree_leaves


def output_leaves(outputs: Any, classes: Sequence[str] = ()) -> list[Any]:
    """With each list of such dicts as one table. A runtime may sort their keys, so `classes` gives the order."""
    return [_table(leaf, classes) if _are_rows(leaf) else leaf for leaf in tree_leaves(outputs, _are_rows)]


def _are_rows(value: Any) -> bool:
    if not (isinstance(value, list) and value and all(isinstance(row, dict) and row for row in value)):
        return False
    return all(isinstance(cell, float) or (isinstance(cell, Tensor) and not cell.dim()) for cell in value[0].values())


def _table(rows: list[dict[Any, Any]], classes: Sequence[str]) -> Tensor:
    keys = {str(key): key for key in rows[0]}
    order = [keys[name] for name in (classes if keys.keys() == set(classes) else keys)]
    cells = [row[key] for row in rows for key in order]
    return (torch.stack(cells) if isinstance(cells[0], Tensor) else torch.tensor(cells)).reshape(len(rows), -1)


def following_labels(logits: Tensor, labels: Any, classes: Sequence[str]) -> Tensor:
    """With the file's own label on top, where its scores put another there, as those of an SVM may."""
    names = [str(label) for label in (labels if isinstance(labels, Tensor) else np.asarray(labels)).ravel().tolist()]
    if logits.shape != (len(names), len(classes)) or not set(names) <= set(classes):
        return logits
    places = {name: place for place, name in enumerate(classes)}
    own, (best, top) = torch.tensor([places[name] for name in names])[:, None].to(logits.device), logits.max(1, True)
    swapped = logits.scatter(1, top, logits.gather(1, own))
    return swapped.scatter(1, own, best.where(own == top, best.nextafter(best + 1 + best.abs())))
