"""Where a model may come from: a path, a name on the Hugging Face Hub, bytes, or an open file."""

import io
import itertools
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from jitkit.core.metadata import ModelMetadata
from jitkit_converters.errors import JitkitError, printable

Location = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_HUB = re.compile(r"hf:/+(?:models/)?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>refs/\w+/\w+|[^/]+))?/(?P<file>.*[^/])")
_CONFIGURATIONS = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "labels.txt",
)


@contextmanager
def local_file(location: Location) -> Iterator[Path]:
    """A file with the model's content, and with its side files and configurations where it has any."""
    if isinstance(location, str | os.PathLike):
        yield fetched(location)
    elif (path := _path_of(location)) is not None:
        yield path
    else:
        with tempfile.TemporaryDirectory() as folder:
            # Two folders down, since configurations are looked for beside a model and above it.
            path = Path(folder, "in memory", "the model")
            path.parent.mkdir()
            with path.open("wb") as file:
                shutil.copyfileobj(_stream_of(location), file)
            try:
                yield path
            except JitkitError as error:
                message = str(error).replace(str(path), "The given model")
                if str(path.parent) in message:
                    message = f"{message.splitlines()[0]}\nBytes have no side files. Load the model by its path."
                error.args = (message,)
                raise


def _path_of(file: Any) -> Path | None:
    """Of a plain file that is open at its start."""
    with suppress(OSError, ValueError, TypeError):
        is_plain = isinstance(getattr(file, "raw", file), io.FileIO) and not file.writable() and not file.tell()
        if is_plain and isinstance(file.name, str) and os.path.samestat(os.stat(file.name), os.fstat(file.fileno())):
            return Path(file.name)
    return None


def _stream_of(source: Any) -> Any:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not hasattr(source, "read"):
        raise JitkitError(f"A model is loaded from a path, bytes or a binary file, not a {type(source).__name__}.")
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        raise JitkitError('The model\'s file is closed, or open as text. Open it with the mode "rb".')
    if isinstance(source, io.BytesIO) and 0 < source.tell() == source.getbuffer().nbytes:
        raise JitkitError("The buffer is at its end, so nothing is left to read. Call seek(0) on it first.")
    return source


def is_hub_name(location: object) -> bool:
    """A `Path` has made one slash of the two."""
    return isinstance(location, str | os.PathLike) and Path(location).as_posix().startswith("hf:/")


def fetched(location: str | os.PathLike[str]) -> Path:
    """A path as it is; a name on the Hub as its file in the Hub's cache."""
    if not is_hub_name(location):
        return Path(location)
    name = re.sub("^hf:/+", "hf://", Path(location).as_posix())
    if not (parts := _HUB.fullmatch(name)) or ".." in name.split("/"):
        raise JitkitError(f"{name} names no file. Write hf://OWNER/REPO/FILE, or hf://OWNER/REPO@REVISION/FILE.")
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    from jitkit_converters.detection import detect

    def download(file: str, needed: bool = True) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(parts["repo"], file, revision=parts["revision"]))
        except Exception as error:  # Those of the Hub, of its HTTP client and of the disk share no base class.
            if needed or not isinstance(error, EntryNotFoundError):
                raise _not_fetched(parts["repo"], file, error) from error
        return None

    path, folder = download(parts["file"]), posixpath.dirname(parts["file"])
    assert path is not None
    sides: tuple[str, ...] = ()
    with suppress(JitkitError):  # Whoever reads the file tells what is wrong with it.
        sides = detect(path).side_files(path)
    for side in (side.replace("\\", "/") for side in sides):
        if side and not posixpath.isabs(side) and ".." not in side.split("/"):
            download(posixpath.normpath(posixpath.join(folder, side)))
    names = dict.fromkeys((*_CONFIGURATIONS, *_recorded_tokenizer(path)))
    for place, name in itertools.product(dict.fromkeys((folder, posixpath.dirname(folder))), names):
        download(posixpath.join(place, name), needed=False)
    return path


def _recorded_tokenizer(model: Path) -> list[str]:
    from jitkit_converters.detection import read
    from jitkit_converters.torch_compat import exclusive

    with suppress(JitkitError), exclusive():
        name = (ModelMetadata.from_json(read(model).metadata or "").input_settings or {}).get("tokenizer")
        return [name] if isinstance(name, str) and re.fullmatch(r"[^/\\]+\.(json|txt)", name) else []
    return []


def _not_fetched(repo: str, file: str, error: Exception) -> JitkitError:
    from huggingface_hub import errors

    causes = {
        errors.GatedRepoError: "the repository is gated. Accept its terms on its page, and run `hf auth login`",
        errors.RepositoryNotFoundError: "there is no such repository. For a private one, run `hf auth login`",
        errors.RevisionNotFoundError: "the repository has no such revision",
        errors.LocalEntryNotFoundError: "it is not in the cache, and the Hub is out of reach or does not serve it. "
        "Check the name, the network and HF_HUB_OFFLINE",
        errors.EntryNotFoundError: "the repository has no such file. ONNX files often lie in its folder onnx/",
    }
    cause = next((text for kind, text in causes.items() if isinstance(error, kind)), printable(error))
    return JitkitError(f"Cannot fetch hf://{repo}/{file}: {cause}.")
