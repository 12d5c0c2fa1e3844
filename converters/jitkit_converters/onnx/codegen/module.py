"""The module that an ONNX file becomes."""

import inspect
import keyword
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.codegen import naming
from jitkit_converters.onnx.codegen.lowering import Program
from jitkit_converters.onnx.passes.plan import HALVES
from jitkit_converters.protocol import ValueSpec
from jitkit_converters.torch_compat import own_buffers

# Not `Exception`: torch steers checkpointing and capture with exceptions of its own, which have to pass.
_FAILURES = (RuntimeError, ValueError, LookupError, TypeError, ArithmeticError, AttributeError, AssertionError)


def module_for(program: Program, state: Mapping[str, Tensor]) -> nn.Module:
    """A module that runs `program` on these tensors, and whose `forward` has the file's inputs as its parameters."""

    class OnnxModule(naming.Scope):
        def forward(self, *inputs: Any, **named: Any) -> Any:
            running: Program = self._onnx_program  # type: ignore[assignment]
            outputs = run(running, self, inputs, named)
            if running.plan.widened:
                outputs = _as_called(outputs, [*inputs, *named.values()], running)
            return outputs[0] if len(outputs) == 1 else outputs

    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [this, *_parameters(program.plan.signature.inputs)]
    OnnxModule.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module = OnnxModule()
    for name, tensor in state.items():
        naming.put(module, name, as_held(program, name, tensor))
    install(module, program)
    return module.eval()


def as_held(program: Program, name: str, tensor: Tensor) -> Tensor:
    roles = program.plan.roles
    return nn.Parameter(tensor, name not in roles.fixed) if name in roles.weights else tensor


def install(module: nn.Module, program: Program) -> None:
    """Make `module` run `program`, with its constants where the module's tensors are."""
    device = naming.anchor(module).device
    for name in [name for name in own_buffers(module) if name.startswith(naming.CONSTANT)]:
        delattr(module, name)
    for name, tensor in program.buffers.items():
        module.register_buffer(name, tensor.to(device), persistent=False)
    module._onnx_program = program  # type: ignore[assignment]


def run(program: Program, module: nn.Module, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    specs = program.plan.signature.inputs
    naming.prepare_scopes(module, program.scopes)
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


def _parameters(specs: Sequence[ValueSpec]) -> list[inspect.Parameter]:
    """The inputs under their own names, with underscores for what Python allows in no name."""
    last_required = max((index for index, spec in enumerate(specs) if spec.required), default=-1)
    parameters: dict[str, inspect.Parameter] = {}
    for index, spec in enumerate(specs):
        name = re.sub(r"\W|^(?=\d)", "_", spec.name, flags=re.ASCII)
        while name in parameters or name == "self" or keyword.iskeyword(name):
            name += f"_{index}"
        default = None if index > last_required else inspect.Parameter.empty
        parameters[name] = inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
    return list(parameters.values())


def _bind(specs: Sequence[ValueSpec], inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    signature = inspect.Signature(_parameters(specs))
    spellings = dict(zip((spec.name for spec in specs), signature.parameters, strict=True))
    try:
        bound = signature.bind(*inputs, **{spellings.get(name, name): value for name, value in named.items()})
    except TypeError as error:
        raise JitkitError(f"The model takes the inputs {list(signature.parameters)}: {error}.") from error
    bound.apply_defaults()
    return bound.args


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
