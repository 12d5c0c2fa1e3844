"""`intermediates`: the values inside a running model, by name."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.core.intercept import call_name
from jitkit.core.state import find_state, format_of, name_of, state_of
from jitkit.probing.batch import Batch
from jitkit.probing.running import tensors_in
from jitkit.runtime import batching
from jitkit.runtime.probes import method_for, stored_forward_of
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Format
from jitkit_converters.torch_compat import DisableTorchFunction, tree_map_only, view_base

Values = tuple[Any, dict[str, Any]]


def intermediates(model: nn.Module, names: str | Sequence[str] | None, *inputs: Any) -> Values:
    """Run `model` once, and give its output and the named values inside it; None names them all.

    Names are those that `jitkit inspect` shows. Gradients flow from the output to the values, as Grad-CAM needs.
    """
    wanted = [names] if isinstance(names, str) else None if names is None else list(names)
    state = find_state(model)
    own = format_of(model)
    compute = _graph_values(model, own, wanted) if own and own.names_values else partial(_hooked, model, wanted)
    stored = state.loaded.fixed_batch if state else None
    batch = Batch.of(inputs, state.loaded.signature.inputs, stored) if state and stored else None
    if state is None or stored is None or batch is None or batch.size == stored or state.state_names:
        return compute(*inputs)
    values: Values = batching.run(method_for(model, stored_forward_of(model), batch), compute, batch, stored)
    return values


def _graph_values(model: nn.Module, own: Format, wanted: list[str] | None) -> Callable[..., Values]:
    loaded = state_of(model).loaded
    names = list(own.value_names(loaded)) if wanted is None else wanted
    outputs = [spec.name for spec in loaded.signature.outputs]
    run = own.intermediates(loaded, [*names, *outputs])

    def compute(*inputs: Any) -> Values:
        values = run(*inputs)
        results = tuple(values[name] for name in outputs)
        return results[0] if len(results) == 1 else results, {name: values[name] for name in names}

    return compute


def _hooked(model: nn.Module, wanted: list[str] | None, *inputs: Any) -> Values:
    recorder = Recorder(wanted)
    output = recorder.run(model, inputs)
    names = list(recorder.layers or recorder.steps) if wanted is None else wanted
    if missing := [name for name in names if name not in recorder.values]:
        close = difflib.get_close_matches(missing[0], [*recorder.layers, *recorder.steps])
        hint = f"The closest are {close}." if close else "`jitkit inspect --all` lists the names."
        raise JitkitError(f"No layer called {missing[0]!r} runs in {name_of(model)}. {hint}")
    return output, {name: recorder.values[name] for name in names}


class Recorder(TorchFunctionMode):
    """Names the outputs of submodules (a second call is `name#2`) and of single torch calls (`conv2d_1`)."""

    def __init__(self, wanted: Sequence[str] | None) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}
        self.layers: list[str] = []
        self.steps: dict[str, list[nn.Parameter]] = {}
        """Each with the parameters that it reads."""
        self._wanted = wanted
        self._calls: Counter[tuple[str, str]] = Counter()

    def run(self, model: nn.Module, inputs: tuple[Any, ...]) -> Any:
        with ExitStack() as stack:
            for name, module in model.named_modules():
                if name:
                    stack.enter_context(module.register_forward_hook(partial(self._after_layer, name)))
            with self:
                return model(*inputs)

    def _after_layer(self, name: str, module: nn.Module, arguments: Any, output: Any) -> Any:
        self._calls["layer", name] += 1
        count = self._calls["layer", name]
        self.layers.append(name if count == 1 else f"{name}#{count}")
        with DisableTorchFunction():
            return self._kept(self.layers[-1], output)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        kind = call_name(function).strip("_")
        if kind == "get" or not any(tensor.dim() for tensor in tensors_in(result)):
            return result
        self._calls["step", kind] += 1
        name = f"{kind}_{self._calls['step', kind]}"
        self.steps[name] = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, nn.Parameter)]
        # Asked for everything, a model with layers gives those alone.
        return result if self._wanted is None and self.layers else self._kept(name, result)

    def _kept(self, name: str, value: Any) -> Any:
        """What the model goes on with: a copy, since its next step may work in place."""
        if self._wanted is not None and name not in self._wanted:
            return value
        self.values[name] = value
        # Code may write through a view, as in x[:, 0] = 1, and a copy would swallow that.
        return tree_map_only(Tensor, lambda tensor: tensor if _is_slice(tensor) else tensor.clone(), value)


def _is_slice(tensor: Tensor) -> bool:
    base = view_base(tensor)
    return isinstance(tensor, nn.Parameter) or (base is not None and base.numel() != tensor.numel())
