"""`predict`: a model's answers for samples without labels."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from jitkit.core.devices import device_of, explaining_memory
from jitkit.core.isolation import evaluating, state_kept
from jitkit.core.progress import Progress
from jitkit.core.results import Prediction
from jitkit.core.state import metadata_of, name_of
from jitkit.core.transfer import sent
from jitkit.data.loader import Loader
from jitkit.data.settings import DataSettings, recorded_reading
from jitkit.data.sources import unlabelled
from jitkit.data.split import Split
from jitkit.inference.evaluation import forward_of
from jitkit.inference.picture_folder import PictureFolder
from jitkit.inference.runtimes import ModelLike, Runtime, open_runtime
from jitkit.modalities.batches.targets import for_prediction
from jitkit.modalities.options import Channels, Options, ShapeLike
from jitkit.modalities.protocol import Inputs
from jitkit.modalities.text.given import given_texts
from jitkit.model import load
from jitkit.tasks.batches import SplitBatches
from jitkit.tasks.binding import bind, preprocessor_for
from jitkit.tasks.protocol import Drawing, sample_count
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_leaves


def predict(
    model: ModelLike,
    images: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    top_k: int = 3,
    batch_size: int = 256,
    normalize: str = "auto",
    mean: Channels = None,
    std: Channels = None,
    input_shape: ShapeLike = None,
    output_index: int | None = None,
    device: str | torch.device | None = None,
    runtime: str = "auto",
    progress: Progress | None = None,
    **options: Any,
) -> list[Prediction]:
    """An answer for each sample of some files, folders, arrays, a split or a DataLoader.

    Masks, restored images, and images with their boxes are written into the folder `output`. `options` are the
    other flags.
    """
    if batch_size < 1:
        raise JitkitError("The batch size must be at least 1.")
    options |= {"normalize": normalize, "mean": mean, "std": std, "input_shape": input_shape}
    reading = DataSettings.taken_from(options)
    asked, progress = Options(**options, output_index=output_index, top_k=top_k), progress or Progress()
    opened = open_runtime(model, runtime, device, progress)
    if isinstance(images, DataLoader | Dataset):
        if output is not None:
            raise JitkitError("output draws on images that jitkit reads itself. Give their files, not a DataLoader.")
        return _of_batches(opened, Loader(images, batch_size), asked, progress)
    given = _samples(opened.model, images, asked, reading)
    binding, [split] = bind(opened.model, [given], asked, progress, labelled=False)
    assert isinstance(split, Split)
    identifiers = binding.preprocessor.identifiers(split)
    task, predictions = binding.task, dict[int, Prediction]()
    batch_size = task.hints.capped(batch_size)
    sources = [split.locate(position) for position in range(len(split))]
    if output is not None and not isinstance(task, Drawing):
        raise JitkitError(
            f"--output is for masks, images and boxes, and the answers of {name_of(opened.model)} are none of those. "
            "--csv FILE writes them as a table; --task says what the model does."
        )
    folder = None if output is None else PictureFolder(output, sources)
    groups = list(binding.preprocessor.groups(opened.model, split, progress))
    for preprocessor, positions in groups:
        batches = replace(binding, preprocessor=preprocessor).batches(split, opened.model, batch_size)
        assert isinstance(batches, SplitBatches)
        pieces = [part for piece in positions.split(batch_size) for part in preprocessor.parts(split, piece)]
        with evaluating(opened.model), state_kept(opened.model), explaining_memory(batch_size):
            forward = forward_of(opened, task, len(pieces))
            for piece, prepared in zip(pieces, batches.prepared(pieces), strict=True):
                outputs, names = forward(*prepared.inputs), [sources[position] for position in piece.tolist()]
                _refuse_nan(outputs, names, apart=isinstance(prepared.inputs[0], list))
                answers = zip(piece.tolist(), task.decode(outputs, prepared.geometry), strict=True)
                for index, (position, answer) in enumerate(answers):
                    fields: dict[str, Any] = {"input": sources[position]}
                    fields["identifiers"] = {name: cells[position] for name, cells in identifiers.items()}
                    if folder and isinstance(task, Drawing):
                        image = preprocessor.preview(split, position)
                        picture = task.picture(answer, image, outputs, prepared.geometry, index)
                        fields["output"] = folder.write(position, picture)
                    predictions[position] = replace(answer, **fields)
    progress.guessed(binding.preprocessor.guesses())
    return [predictions[position] for position in range(len(split))]


def _of_batches(opened: Runtime, loader: Loader, options: Options, progress: Progress) -> list[Prediction]:
    loader, predictions = for_prediction(loader, opened.model, progress), list[Prediction]()
    binding, _ = bind(opened.model, [loader], options, progress, labelled=False)
    with evaluating(opened.model), state_kept(opened.model, carried=True), explaining_memory(None):
        forward = forward_of(opened, binding.task, loader.batch_count)
        for raw, _ in loader.items():
            outputs = forward(*binding.preprocessor(sent(raw, device_of(opened.model))).inputs)
            names = [f"sample {len(predictions) + row}" for row in range(sample_count(outputs))]
            _refuse_nan(outputs, names)
            answers = zip(binding.task.decode(outputs, None), names, strict=True)
            predictions += [replace(answer, input=name) for answer, name in answers]
    return predictions


def preprocess(model: ModelLike, inputs: Any, *, progress: Progress | None = None, **options: Any) -> Inputs:
    """The arguments that `predict` would give the model, as one batch. `options` are those of `predict`."""
    reading, progress = DataSettings.taken_from(options), progress or Progress()
    module = model if isinstance(model, nn.Module) else load(model)
    given = _samples(module, inputs, Options(**options), reading)
    preprocessor, [split] = preprocessor_for(module, [given], Options(**options), progress)
    assert isinstance(split, Split)
    preprocessor = preprocessor.calibrated(module, split, lambda: None, progress)
    (first, positions), *others = preprocessor.groups(module, split, progress)
    if others:
        raise JitkitError(
            f"{name_of(module)} takes each of these inputs at its own size, so they make no batch. Pass them one at "
            "a time, or give one size with input_shape."
        )
    progress.guessed(preprocessor.guesses())
    return first.inputs(split, positions, device_of(module))


def _samples(model: nn.Module, given: Any, options: Options, reading: dict[str, Any]) -> Split:
    texts = given_texts(model, given, options, reading.get("encoding"))
    return texts or unlabelled(given, **reading, recorded=recorded_reading(metadata_of(model)))


def _refuse_nan(outputs: Any, names: list[str], apart: bool = False) -> None:
    """Images that were given `apart`, in a list, have an output each."""
    if apart and isinstance(outputs, list):
        outputs = torch.stack([output.sum() for output in outputs])
    for leaf in tree_leaves(outputs):
        if isinstance(leaf, Tensor) and leaf.shape[:1] == (len(names),) and leaf.isnan().any():
            raise JitkitError(f"The model's output for {names[int(leaf.isnan().nonzero()[0, 0])]} is NaN.")
