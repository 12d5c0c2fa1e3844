"""`save`: what a target asks for, and which writer gives it."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from jitkit.core.atomic import check_writable, scratch_folder, side_files
from jitkit.core.isolation import apart_from_threads
from jitkit.core.state import find_state, format_of
from jitkit.data.tokenizer import recorded_places
from jitkit.probing.inputs import working_inputs
from jitkit.saving.same_format import write_back
from jitkit.saving.tokenizer import with_tokenizer
from jitkit.saving.weights import changed_tensors, save_weights
from jitkit.saving.writing import Saved, SaveOptions
from jitkit_converters import formats, weights
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Format
from jitkit_converters.torch_compat import exclusive


@exclusive(tracing=True)
def save(
    module: nn.Module, path: str | os.PathLike[str], example_inputs: Any = None, how: SaveOptions | None = None
) -> Saved:
    """All of `jitkit.save`, which tells the arguments, but for the options that rewrite the saved file."""
    how = how or SaveOptions()
    file, target, module = Path(path), check_target(module, path, how.opset), apart_from_threads(module)
    if not target.holds_code:
        return save_weights(module, file, target)
    same_format = target is format_of(module) and how.opset is None and not how.rebuild
    if same_format and not how.free_batch:
        write = partial(write_back, module, file, target, example_inputs, how.input_shapes)
    else:
        from jitkit.saving.conversion import convert  # torch's exporter takes long to import.

        write = partial(convert, module, file, target, example_inputs, how, same_format)
    return with_tokenizer(module, file, write)


def check_target(module: nn.Module, path: str | os.PathLike[str], opset: int | None = None) -> Format:
    """The format that `path` asks for. Refuses at once, so before any training, a name that cannot be written."""
    if not isinstance(module, nn.Module):
        raise JitkitError(f"Only a torch.nn.Module can be saved, not a {type(module).__name__}. It comes first.")
    if any(type(each).__name__.endswith(("ScriptModule", "TracedModule")) for each in module.modules()):
        raise JitkitError("A ScriptModule cannot be captured. Save it with its own save(), and jitkit.load that file.")
    file, state = Path(path), find_state(module)
    target = formats.target_format(file, format_of(module))
    tokenizers = recorded_places(state.path, state.metadata.input_settings or {}) if state else ()
    check_writable(file, sparing=(*side_files(state.path), *tokenizers) if state else ())
    target.check_target(file, state.loaded if state else None, state.path if state else None)
    if opset is not None and not target.opsets:
        raise JitkitError(f"An opset belongs to ONNX, and {file.name} is no .onnx file. Leave out --opset.")
    if opset is not None and opset not in target.opsets:
        first, last = target.opsets[0], target.opsets[-1]
        raise JitkitError(f"jitkit writes the opsets {first} to {last}, not {opset}. Give one of those.")
    if (beside := target.weights_file(file)) and beside.exists() and not _is_replaceable(beside, file, module):
        raise JitkitError(f"The weights of {file.name} would replace {beside}. Move that, or choose another name.")
    return target


def check_conversion(module: nn.Module, path: str | os.PathLike[str], example_inputs: Any = None) -> None:
    """Rehearse a change of format, so that one that cannot be made is refused before any training."""
    file, target = Path(path), check_target(module, path)
    converts = target.holds_code and target is not format_of(module)
    if converts and (example_inputs is not None or working_inputs(module) is not None):
        with scratch_folder(file.parent) as folder:
            save(module, Path(folder) / file.name, example_inputs)


def _is_replaceable(beside: Path, source: Path, module: nn.Module) -> bool:
    """Weights with no source file of their own may be the only copy of a training run."""
    if not weights.written_by_jitkit(beside):
        return False
    return source.exists() or not changed_tensors(weights.read_safetensors(beside), weights.tensors_of(module))
