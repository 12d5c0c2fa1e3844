"""Which tensors a run leaves alone."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from jitkit.core.state import find_state, name_of
from jitkit.runtime.adoption import named_tensors
from jitkit_converters.errors import JitkitError, listed


def aliases_of(model: nn.Module) -> dict[str, str]:
    """The second names of tensors that an exporter named."""
    state = find_state(model)
    return dict(state.loaded.aliases) if state else {}


def matches(pattern: str, *names: str) -> bool:
    """Whether one of a tensor's names, or the name of a submodule that holds it, fits a glob."""
    return any(name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in names)


def matching(model: nn.Module, patterns: Sequence[str], flag: str = "--freeze") -> list[Tensor]:
    """The parameters and buffers that match a pattern."""
    named, aliases, found = list(named_tensors(model)), aliases_of(model), []
    for pattern in patterns:
        hits = [tensor for name, tensor in named if matches(pattern, name, aliases.get(name, name))]
        if not hits:
            names = [aliases.get(name, name) for name, _ in model.named_parameters()]
            raise JitkitError(f"{flag} {pattern} matches nothing in {name_of(model)}, which has {listed(names, 12)}.")
        found += hits
    return found


def unfrozen(model: nn.Module, unfreeze: Sequence[str], freeze: Sequence[str]) -> set[int]:
    """The ids of the tensors that `unfreeze` sets free. Against `freeze`, the pattern that matches fewer wins."""
    held, found = [set(map(id, matching(model, [pattern]))) for pattern in freeze], set[int]()
    for pattern in unfreeze:
        hits = [t for t in matching(model, [pattern], "--unfreeze") if _can_train(t) or not isinstance(t, nn.Parameter)]
        if not any(map(_can_train, hits)):
            raise JitkitError(
                f"--unfreeze {pattern} matches only buffers or integers in {name_of(model)}, which cannot train. "
                "`jitkit inspect` lists the parameters."
            )
        ids = set(map(id, hits))
        found |= ids.difference(*(each for each in held if len(each) < len(ids)))
    return found


def _can_train(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and (tensor.is_floating_point() or tensor.is_complex())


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
