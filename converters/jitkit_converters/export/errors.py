"""Why a module cannot be written as a graph."""

from jitkit_converters.errors import JitkitError


class CaptureError(JitkitError):
    """The module cannot be written as a graph. The message is the cause alone: the caller knows the files."""


class FixedAxisError(CaptureError):
    """The code works for one size only of an axis that was to be free."""

    def __init__(self, axis: str, size: int) -> None:
        super().__init__(
            f"its code loops or branches over the size of the axis '{axis}', so a graph of it holds only for {size}. "
            "Give that axis a number in --input-shape, or keep the model in its own format."
        )
        self.axis = axis


class DependsOnValuesError(CaptureError):
    """The tracer needed a number that only the input's values give."""

    def __init__(self) -> None:
        super().__init__(
            "its code makes a Python number, such as the length of a loop, from the values of its input, and a graph "
            "would keep only one case. Keep the model in its own format; in a module of your own, write x.item() "
            "for float(x)."
        )


def causes(error: BaseException) -> list[BaseException]:
    """`error`, and each that it was raised from."""
    return [error, *(causes(error.__cause__) if error.__cause__ else ())]


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:400]
