"""Telling a model's format by its content, and saying what a file is when it is no model."""

import fnmatch
import zipfile
from pathlib import Path

from jitkit_converters.errors import JitkitError, weights_only
from jitkit_converters.formats import FORMATS, by_suffix
from jitkit_converters.protocol import Format, Loaded
from jitkit_converters.weights import is_safetensors

_HEAD_BYTES = 512
_PICKLE_BYTES = 1 << 20
_READS = "jitkit reads TorchScript, ONNX and .pt2 files."
_TORCH_SAVE_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"

_FOREIGN = (
    (0, b"\x89HDF\r\n\x1a\n", "a Keras (HDF5) file", "Export it to ONNX, with tf2onnx or Keras's model.export."),
    (4, b"TFL3", "a TensorFlow Lite (TFLite) model", "Convert it to ONNX with tf2onnx --tflite."),
    (0, b"GGUF", "a GGUF model, as llama.cpp uses", "Look for an ONNX export of the same model."),
    (4, b"ORTM", "a model in onnxruntime's own ORT format", "Use the .onnx file that it was made from."),
    (4, b"PTMF", "a PyTorch Mobile flatbuffer", "Use the TorchScript file that it was made from."),
    (4, b"ET1", "an ExecuTorch program", "Use the .pt2 file that it was made from."),
    (0, b"\x1f\x8b", "compressed with gzip", "Unpack it and name the model inside."),
    (257, b"ustar", "a tar archive", "Unpack it and name the model inside."),
    (0, b"\x93NUMPY", "a NumPy array", "The model comes first on the command line, then the data."),
    (0, b"\x89PNG", "an image", "The model comes first on the command line, then the data."),
    (0, b"\xff\xd8\xff", "an image", "The model comes first on the command line, then the data."),
)


def read(path: Path) -> Loaded:
    try:
        return detect(path).read(path)
    except OSError as error:
        raise JitkitError(f"Cannot read {path}: {error.strerror or error}.") from error


def detect(path: Path) -> Format:
    """Refuses with what the file really is, where it is no model."""
    head = _read_start(path, _HEAD_BYTES)
    if is_safetensors(head):  # First, since it starts with a length, which may look like anything.
        raise weights_only(path, "it is a safetensors file")
    if found := next((each for each in FORMATS.values() if head.startswith(each.magic)), None):
        return found
    if head.startswith(b"PK"):
        return _detect_archive(path)
    for offset, magic, what, advice in _FOREIGN:
        if head.startswith(magic, offset):
            raise JitkitError(f"{path} is {what}. {_READS}\n{advice}")
    if head.startswith(b"\x80"):
        raise _pickled(path, _read_start(path, _PICKLE_BYTES), by_torch=_TORCH_SAVE_MAGIC in head)
    if _is_text(head):
        raise _text(path, head)
    if found := next((each for each in FORMATS.values() if head[0] in each.first_bytes), None):
        return found
    if not any(head):
        raise JitkitError(f"{path} starts with nothing but zeros, as an unfinished download does. Fetch it again.")
    raise JitkitError(f"{path} is not a model file of any format that jitkit knows. {_READS}")


def _read_start(path: Path, count: int) -> bytes:
    try:
        if path.is_dir():
            raise _folder(path)
        if path.exists() and not path.is_file():
            raise JitkitError(f"{path} is a pipe or a device, not a file. Save the model to a file and name that.")
        with path.open("rb") as file:
            start = file.read(count)
    except FileNotFoundError:
        cause = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise JitkitError(f"{path} {cause}. Check the path of the model.") from None
    except OSError as error:
        raise JitkitError(f"Cannot read {path}: {error.strerror or error}.") from error
    if not start:
        raise JitkitError(f"{path} is empty (0 bytes). Its download or copy failed: fetch it again.")
    return start


def _folder(path: Path) -> JitkitError:
    if (path / "saved_model.pb").exists():
        return JitkitError(f"{path} is a folder with a TensorFlow SavedModel. Convert it to ONNX with tf2onnx.")
    models = sorted(file.name for file in path.iterdir() if (found := by_suffix(file)) and found.readable)
    example = f", such as {path / models[0]}" if models else ""
    return JitkitError(f"{path} is a folder, not a model file. Name the model file itself{example}.")


def _detect_archive(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {name.partition("/")[2] or name: name for name in archive.namelist()}
            for each in FORMATS.values():
                if any(fnmatch.filter(entries, pattern) for pattern in each.archive_entries):
                    return each
            if "data.pkl" in entries:
                with archive.open(entries["data.pkl"]) as pickle:
                    raise _pickled(path, pickle.read(_PICKLE_BYTES), by_torch=True)
    except JitkitError:
        raise
    except Exception as error:  # zipfile and its decompressors raise a dozen unrelated types on damaged input.
        raise JitkitError(
            f"{path} starts as a model archive but is truncated or damaged ({error}). Download or copy it again."
        ) from error
    if "model.weights.h5" in entries:
        raise JitkitError(f"{path} is a Keras model. {_READS}\nExport it to ONNX with Keras's model.export.")
    if entries and all(name.endswith(".npy") for name in entries):
        raise JitkitError(f"{path} holds NumPy arrays, not a model. The model comes first, then the data.")
    raise JitkitError(f"{path} is a zip archive but no model. If a model is inside, unpack it and name that file.")


def _pickled(path: Path, pickle: bytes, *, by_torch: bool) -> JitkitError:
    """Told by the names in the pickle, which is never run."""
    if not by_torch:
        return JitkitError(f"{path} is a Python pickle, which jitkit does not open because that runs code. {_READS}")
    if b"_forward_hooks" not in pickle:
        return weights_only(path, "it was written by torch.save(state_dict)")
    return JitkitError(
        f"{path} is a pickled nn.Module (it was written by torch.save(model)). It does not hold the model's code, "
        "and opening it can run any code.\nIf you trust it and have its source, load it with torch.load and write "
        'a model file: jitkit.save(module, "model.onnx", example_inputs)'
    )


def _is_text(head: bytes) -> bool:
    return all(byte >= 0x20 or byte in b"\t\r\n" for byte in head)


def _text(path: Path, head: bytes) -> JitkitError:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return JitkitError(f"{path} is a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository.")
    if text.startswith(b"<"):
        return JitkitError(
            f"{path} is a web page (HTML), not a model: the page about the file was saved in its place. "
            'Download it again with the "raw" or "download" link.'
        )
    return JitkitError(f"{path} is a text file, not a model. {_READS}")
