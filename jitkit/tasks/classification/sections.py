"""What the terminal and the report show of a classifier's result."""

from collections.abc import Iterator

from jitkit.core.results import Evaluation
from jitkit.core.sections import Confusion, Gallery, Section, Table
from jitkit.tasks.protocol import Illustrate

_MATRIX_CLASSES = 40


def class_sections(result: Evaluation, before: Evaluation | None, illustrate: Illustrate | None) -> Iterator[Section]:
    names, matrix = [item.name for item in result.classes], result.confusion
    used = {i: item for i, item in enumerate(result.classes) if item.samples or item.precision is not None}
    rows = [
        [item.name, f"{item.samples:,}", _percent(item.precision), _percent(item.recall)]
        + ([_percent(before.classes[i].recall)] if before else [])
        for i, item in used.items()
    ]
    yield Table("Classes", ["Class", "Samples", "Precision", "Recall", *(["Recall before"] if before else [])], rows)
    if matrix is not None and len(used) <= _MATRIX_CLASSES:
        yield Confusion("Confusion matrix", [names[i] for i in used], [[matrix[i][j] for j in used] for i in used])
    elif matrix is not None:
        pairs = sorted(((matrix[i][j], i, j) for i in used for j in used if i != j and matrix[i][j]), reverse=True)
        rows = [[names[i], names[j], str(count)] for count, i, j in pairs[:_MATRIX_CLASSES]]
        yield Table("Commonest confusions", ["True", "Predicted", "Samples"], rows)
    if illustrate and result.mistakes:
        captions = {
            m.position: f"{names[m.label]}, taken for {names[m.predicted]} ({m.score:.0%})" for m in result.mistakes
        }
        yield Gallery("Worst mistakes", [illustrate(*pair) for pair in captions.items()])


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
