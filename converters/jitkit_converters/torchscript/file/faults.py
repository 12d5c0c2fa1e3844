"""What goes wrong inside an archive, and how it is put to the user."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jitkit_converters.errors import JitkitError, printable

# Stored values have whatever type and shape the file gives them, so these stand for "not what torch writes".
MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    NameError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


class Fault(Exception):
    """A cause that does not know the file's name yet."""

    verdict = "is damaged"
    advice = "Copy or download it again; if it stays so, export it again."


class OverLimit(Fault):
    verdict = "is beyond jitkit's limits"
    advice = "No ordinary model comes near them, so check where the file came from."


class NotAllowed(Fault):
    verdict = "holds something that no TorchScript archive needs"
    advice = "None of it was run. Check where the file came from."


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong while `path` is read into a refusal that names it."""
    try:
        yield
    except Fault as fault:
        raise JitkitError(f"{path} {fault.verdict}: {printable(fault, 400)}.\n{fault.advice}") from fault
    except RecursionError as error:
        raise JitkitError(f"{path} {OverLimit.verdict}: it is nested too deeply.\n{OverLimit.advice}") from error
    except MemoryError as error:
        raise JitkitError(f"{path} does not fit in the free memory.\nFree some, or use a larger machine.") from error
    except OSError as error:
        raise JitkitError(f"{path} cannot be read: {error.strerror}.\nCheck the path and its permissions.") from error
    except MALFORMED as error:
        cause = f"its contents are not as torch writes them ({type(error).__name__}: {printable(error)})"
        raise JitkitError(f"{path} {Fault.verdict}: {cause}.\n{Fault.advice}") from error
