"""Finding a classifier's logits: which output holds the scores, and what the file does to them last."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from jitkit.core.intercept import Calls, StoredStatistics
from jitkit.core.isolation import evaluating
from jitkit.core.state import find_state, name_of
from jitkit.probing.labelled import following_labels, output_leaves
from jitkit_converters.errors import JitkitError

Kind = Literal["logits", "softmax", "sigmoid", "log_sigmoid"]
"""How the output follows from the logits. Log-probabilities count as logits, since they have the same softmax."""

ENDINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "sigmoid": lambda x, axis: x.sigmoid(),
    "log": lambda x, axis: x.log(),
    "exp": lambda x, axis: x.exp(),
}
KINDS: dict[tuple[str, ...], Kind] = {
    ("softmax", "log"): "logits",
    ("softmax", "log_softmax"): "logits",
    ("softmax", "softmax"): "softmax",
    ("log_softmax", "exp"): "softmax",
    ("sigmoid", "log"): "log_sigmoid",
    ("softmax",): "softmax",
    ("log_softmax",): "logits",
    ("sigmoid",): "sigmoid",
}


@dataclass(frozen=True)
class OutputSpec:
    """How to get logits from a model."""

    output: int
    """The position of the scores among all outputs."""
    num_classes: int
    outputs: int = 1
    rank: int = 2
    kind: Kind = "logits"
    final_activation: tuple[str, ...] = ()
    """The last calls of a forward pass. The logits are what goes into them."""
    period: int = 0
    """For a model that runs sample by sample: how many calls of that sort it makes for each."""
    classes: tuple[str, ...] = ()
    """The file's own labels, where its graph holds them."""
    follows_labels: bool = False
    """Whether its first output, the label, need not be that of the best score."""

    def scores(self, outputs: Any) -> Tensor:
        """The scores as the file gives them, as [N, K] wherever all other axes have size 1."""
        return _as_rows(output_leaves(outputs, self.classes)[self.output])

    def logits(self, model: Callable[..., Any], *inputs: Any) -> Tensor:
        """Run `model` up to its logits. Taking the logarithm afterwards would lose what the softmax rounded to 0."""
        if not self.final_activation:
            return self.recovered(model(*inputs))
        if self.period:
            # Values cannot be carried out of a mapped call, so there the ending is skipped and passes them on.
            with Calls(ENDINGS, lambda position: position % self.period >= self.period - len(self.final_activation)):
                return self.scores(model(*inputs))
        with Calls(ENDINGS) as calls:
            scores = self.scores(model(*inputs))
        count = len(self.final_activation)
        if tuple(calls.seen[-count:]) != self.final_activation or calls.last_inputs[-count].numel() != scores.numel():
            raise JitkitError(
                f"The model ends in {self.final_activation[0]} for some inputs and not for others, so its logits "
                "cannot be told. In Python, give fit a loss function of your own."
            )
        return calls.last_inputs[-count].reshape(scores.shape).to(scores.dtype)

    def recovered(self, outputs: Any) -> Tensor:
        """Logits from finished outputs, as far as rounding has left them."""
        scores = self.scores(outputs)
        tiny = torch.finfo(scores.dtype).tiny
        if self.kind in ("logits", "softmax"):
            logits = scores if self.kind == "logits" else scores.clamp_min(tiny).log()
            return following_labels(logits, outputs[0], self.classes) if self.follows_labels else logits
        chance = scores.exp() if self.kind == "log_sigmoid" else scores
        return chance.clamp_min(tiny).log() - (1 - chance).clamp_min(tiny).log()


def find_output(
    model: nn.Module, inputs: tuple[Any, ...], output: int | None = None, classes: int = 0, *, training: bool = False
) -> OutputSpec:
    """Of several outputs, the first with one score for each of `classes` is taken, or else the first with rows.

    A scripted model may end otherwise in `training` than in eval mode.
    """
    state = find_state(model)
    own = state.loaded.signature.classes if state else ()
    with trying(model, training), Calls(ENDINGS) as calls:
        leaves = output_leaves(model(*inputs), own)
    index = _choose_output(model, leaves, output, classes)
    scores = _as_rows(leaves[index])
    follows = bool(own) and index > 0 and next(model.parameters(), None) is None
    plain = OutputSpec(index, scores.shape[-1], len(leaves), scores.dim(), classes=own, follows_labels=follows)
    method = state.batch_method if state else None
    seen = shortest_period(calls.seen) if method == "looped" else calls.seen
    for cut, kind in KINDS.items():
        if tuple(seen[-len(cut) :]) == cut:
            ending = replace(
                plain, kind=kind, final_activation=cut, period=len(seen) if method in ("looped", "mapped") else 0
            )
            with trying(model, training):
                if _reproduces(ending, model, inputs, scores):
                    return ending
    sums_to_one = scores.shape[-1] > 1 and (scores >= 0).all() and ((scores.sum(-1) - 1).abs() < 2e-3).all()
    return replace(plain, kind="softmax") if sums_to_one else plain


@contextmanager
def trying(model: nn.Module, training: bool) -> Iterator[None]:
    """Each block starts from the same random state, so dropout drops the same."""
    with evaluating(model), StoredStatistics():
        model.train(training)
        yield


def _choose_output(model: nn.Module, leaves: list[Any], asked: int | None, classes: int) -> int:
    floats = {i: _as_rows(v) for i, v in enumerate(leaves) if isinstance(v, Tensor) and v.is_floating_point()}
    if asked is not None and asked not in floats:
        raise JitkitError(f"Output {asked} of {name_of(model)} holds no scores. Those that may: {sorted(floats)}.")
    if not floats:
        raise JitkitError(f"{name_of(model)} returns no floating-point scores, only decisions, so it has no loss.")
    rows = [i for i, scores in floats.items() if scores.dim() == 2]
    fitting = [i for i in rows if floats[i].shape[1] == classes]
    return asked if asked is not None else (fitting or rows or list(floats))[0]


def _reproduces(ending: OutputSpec, model: nn.Module, inputs: tuple[Any, ...], scores: Tensor) -> bool:
    try:
        logits = ending.logits(model, *inputs)
    except Exception:  # Without that call, the rest of the model can fail in any way.
        return False
    for axis in (-1, 1):  # Classes come last for tokens, and first for pixels.
        result = logits
        for name in ending.final_activation:
            result = ENDINGS[name](result, axis)
        # Loose enough for logits that were rounded to float16; a wrong cut is off by far more.
        if result.shape == scores.shape and torch.allclose(result, scores, rtol=3e-2, atol=1e-6):
            return True
    return False


def shortest_period(names: list[str]) -> list[str]:
    lengths = (n for n in range(1, len(names) + 1) if names == names[:n] * (len(names) // n))
    return names[: next(lengths, 0)]


def _as_rows(scores: Tensor) -> Tensor:
    if scores.dtype in (torch.float16, torch.bfloat16):
        scores = scores.float()
    if scores.dim() < 2:
        return scores.reshape(-1, 1)
    return scores.flatten(1) if scores.dim() > 2 and sum(size != 1 for size in scores.shape[1:]) <= 1 else scores
