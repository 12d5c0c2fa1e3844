"""Running a model on inputs that must stay as they are, and naming those in messages."""

from typing import Any

from torch import Tensor, nn

from jitkit.core.devices import device_of, seed_devices
from jitkit.core.isolation import evaluating
from jitkit_converters.errors import listed
from jitkit_converters.torch_compat import tree_leaves, tree_map_only


def as_inputs(example: Any) -> tuple[Any, ...]:
    return tuple(example) if isinstance(example, tuple | list) else (example,)


def cloned(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, values)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def run(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """On copies, since a model may write into its inputs."""
    return module(*cloned(inputs))


def outputs_of(module: nn.Module, inputs: tuple[Any, ...], seed: int = 0) -> Any:
    """In eval mode and from the present state, which stays as it is."""
    with evaluating(module):
        seed_devices(seed, device_of(module))
        return cloned(run(module, inputs))


def failure_on(module: nn.Module, inputs: tuple[Any, ...], training: bool = False) -> Exception | None:
    try:
        with evaluating(module):
            run(module.train() if training else module, inputs)
    except Exception as error:  # Stored code can raise anything.
        return error
    return None


def spelled_inputs(inputs: Any) -> str:
    """Shapes and short values, never whole tensors or lists."""
    return listed([f"{list(x.shape) if getattr(x, 'ndim', 0) else x}"[:40] for x in tree_leaves(inputs)], 12)
