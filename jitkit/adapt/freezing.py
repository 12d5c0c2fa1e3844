"""Which tensors a run leaves alone."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import chain

from torch import Tensor, nn

from jitkit.core.state import name_of
from jitkit_converters.errors import JitkitError, listed


def matching(model: nn.Module, patterns: Sequence[str]) -> list[Tensor]:
    """The parameters and buffers whose name, or whose submodule's name, matches a pattern."""
    named = list(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
    found = []
    for pattern in patterns:
        hits = [t for name, t in named if name == pattern or any(fnmatchcase(name, pattern + e) for e in ("", ".*"))]
        if not hits:
            names = [name for name, _ in model.named_parameters()]
            raise JitkitError(f"--freeze {pattern} matches nothing in {name_of(model)}, which has {listed(names, 12)}.")
        found += hits
    return found


def frozen_buffers(model: nn.Module, frozen: Iterable[Tensor], layers: list[list[Tensor]]) -> list[Tensor]:
    """The buffers among `frozen`, with the statistics and counters of each BatchNorm layer that is frozen."""
    ids = {id(tensor) for tensor in frozen}
    for layer in layers:
        parameters = [tensor for tensor in layer if isinstance(tensor, nn.Parameter)]
        statistics = [tensor for tensor in layer if not isinstance(tensor, nn.Parameter)]
        if any(id(t) in ids for t in statistics) or (parameters and all(id(p) in ids for p in parameters)):
            ids.update(map(id, statistics))
    for part in model.modules():
        own = dict(part.named_buffers(recurse=False))
        if "num_batches_tracked" in own and id(own.get("running_mean")) in ids:
            ids.add(id(own["num_batches_tracked"]))
    return [buffer for buffer in model.buffers() if id(buffer) in ids]
