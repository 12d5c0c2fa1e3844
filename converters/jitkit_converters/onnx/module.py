"""The module that an ONNX file becomes."""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jitkit_converters.errors import JitkitError
from jitkit_converters.hub import ValueSpec
from jitkit_converters.onnx import naming
from jitkit_converters.onnx.lowering import Program
from jitkit_converters.onnx.plan import HALVES

# Not `Exception`: torch steers checkpointing and capture with exceptions of its own, which have to pass.
_FAILURES = (RuntimeError, ValueError, LookupError, TypeError, ArithmeticError, AttributeError, AssertionError)


class OnnxModule(naming.Scope):
    """Runs the code that was generated for a file, on tensors that have the file's names."""

    def __init__(self, program: Program, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in state.items():
            naming.put(self, name, nn.Parameter(tensor) if name in program.plan.roles.weights else tensor)
        install(self, program)
        self.eval()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        program: Program = self._onnx_program  # type: ignore[assignment]
        outputs = run(program, self, inputs, named)
        if program.plan.widened:
            outputs = _as_called(outputs, [*inputs, *named.values()], program)
        return outputs[0] if len(outputs) == 1 else outputs


def install(module: nn.Module, program: Program) -> None:
    """Make `module` run `program`, with its constants where the module's tensors are."""
    device = naming.anchor(module).device
    for name in [name for name in module._buffers if name.startswith(naming.CONSTANT)]:
        delattr(module, name)
    for name, tensor in program.buffers.items():
        module.register_buffer(name, tensor.to(device), persistent=False)
    module._onnx_program = program  # type: ignore[assignment]


def run(program: Program, module: nn.Module, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    specs = program.plan.signature.inputs
    if named or len(inputs) != len(specs):
        inputs = _bind(specs, inputs, named)
    values = [
        x if isinstance(x, Tensor) else _as_tensor(x, spec, module) for x, spec in zip(inputs, specs, strict=True)
    ]
    if program.plan.widened:
        values = [x.float() if isinstance(x, Tensor) and x.dtype in HALVES else x for x in values]
    try:
        return program.function(module, *values)
    except torch.OutOfMemoryError:
        raise
    except _FAILURES as error:
        raise _failure(program, error, values) from error


def _bind(specs: Sequence[ValueSpec], inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    rest = specs[len(inputs) :]
    required = {spec.name for spec in rest if spec.required}
    if len(inputs) > len(specs) or not required <= named.keys() <= {spec.name for spec in rest}:
        raise JitkitError(
            f"The model takes the inputs {[spec.name for spec in specs]}, and was given {len(inputs)} by position"
            + (f" and {list(named)} by name." if named else ".")
        )
    return [*inputs, *(named.get(spec.name) for spec in rest)]


def _as_tensor(value: Any, spec: ValueSpec, module: nn.Module) -> Any:
    if spec.kind == "tensor" and isinstance(value, int | float | np.ndarray | np.generic):
        return torch.tensor(value, dtype=spec.dtype, device=naming.anchor(module).device)
    return value


def _as_called(outputs: tuple[Any, ...], inputs: Sequence[Any], program: Program) -> tuple[Any, ...]:
    """Outputs in half precision as declared, unless the caller gave float32 for half-precision inputs."""
    signature = program.plan.signature
    takes_halves = any(spec.dtype in HALVES for spec in signature.inputs)
    if takes_halves and not any(isinstance(x, Tensor) and x.dtype in HALVES for x in inputs):
        return outputs
    pairs = zip(outputs, signature.outputs, strict=True)
    return tuple(y.to(spec.dtype) if spec.dtype in HALVES else y for y, spec in pairs)


def _failure(program: Program, error: Exception, inputs: Sequence[Any]) -> JitkitError:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals is program.namespace]
    label = program.labels[lines[-1] - 1] if lines else ""
    given = ", ".join(_described(x) for x in inputs)
    declared = ", ".join(f"{spec.dtype} {list(spec.shape or ())}" for spec in program.plan.signature.inputs)
    return JitkitError(
        f"The model failed at {label or 'its outputs'}: {error}\n"
        f"It was given ({given}); the file declares ({declared.replace('torch.', '')})."
    )


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return type(value).__name__
