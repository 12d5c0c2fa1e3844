import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitkit.data import decoding
from jitkit.data.reading import load_data, load_images
from jitkit.data.settings import DataSettings
from jitkit.data.tables.csv import CsvTable
from jitkit.data.tables.csv_pixels import read_pixels
from jitkit.data.tables.image_rows import _is_text
from jitkit_converters.errors import JitkitError
from tests.support.data_samples import assert_holds, csv_rows, csv_text, pixels_of, sample, write_files

X, Y = sample()
ROWS = csv_rows(X, Y)
HEADER, BODY = ROWS[0], ROWS[1:]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        write_files(tmp_path, {"d.csv": csv_text(content) if isinstance(content, list) else content})
        return load_data(tmp_path / "d.csv", **options)

    return read


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.data())
def test_any_mix_of_ordinary_spellings_reads_the_same(tmp_path_factory, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    images, labels = sample(pick(3, 12, 70), pick(4, 7), seed=pick(0, 1, 2))
    header, delimiter, names = pick(True, False), pick(",", ";", "\t", ", "), pick(None, ["bär", "cat, big", "猫"])
    stored = pick(images, images.astype(float), (images / 255).round(6))
    written = [names[label] for label in labels] if names else labels
    rows = csv_rows(stored, written, header, pick(False, True), pick("label", "Label", " LABEL", "class", "animal"))
    if index_name := pick(None, " ", "id", "Unnamed: 0"):
        rows = [[index_name if header and not line else str(line + 1), *row] for line, row in enumerate(rows)]
    if pick(False, True):
        rows = [[cell.replace(".", ",") for cell in row] for row in rows]
    quote_all, padding = pick(False, True), pick([], [""])
    rows = [[f'"{cell}"' if quote_all or delimiter[0] in cell else cell for cell in row] + padding for row in rows]
    rows.insert(pick(0, 2, len(rows)), pick([], [""] * len(rows[0])))
    rows = pick([], [["My digits 2024"], []], [["# exported", "today"]]) + rows + pick([], [["End of report"]])
    raw = csv_text(rows, delimiter, pick("\n", "\r\n", "\r")).encode(pick("utf-8", "utf-8-sig", "utf-16", "utf-16-be"))
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(pick(bytes, gzip.compress)(raw))

    split = load_data(path).train

    assert_holds(split, images, labels)
    assert split.classes == (names and tuple(names))


SPELLINGS = {
    "numbered by pandas": [[str(number) for number in range(37)], *BODY],
    "numbered, with a label": [["label", *map(str, range(36))], *BODY],
    "numpy.savetxt": csv_text([["# label", *HEADER[1:]], *([f"{float(cell):.18e}" for cell in row] for row in BODY)]),
    "spaces": csv_text(BODY, "  "),
    "row names from R": [HEADER, *([f'"{line}"', *row] for line, row in enumerate(BODY))],
    "Excel's hint": "sep=;\n" + csv_text(ROWS, ";"),
    "starting in column B": [["", *row] for row in ROWS],
    "two files joined": [*ROWS[:5], HEADER, *ROWS[5:]],
    "columns sorted as text": [[row[column] for column in np.argsort(HEADER)] for row in ROWS],
    "a column of file names": [["file", *HEADER], *([f"{line}.png", *row] for line, row in enumerate(BODY))],
    "pixels in one cell": [["emotion", "pixels"], *([row[0], " ".join(row[1:])] for row in BODY)],
    "one-hot columns": [
        ["label_0", "label_1", "label_2", *HEADER[1:]],
        *([*(str(int(row[0] == hot)) for hot in "012"), *row[1:]] for row in BODY),
    ],
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_other_writers_read_the_same(read, content):
    assert_holds(read(content).train, X, Y)


@pytest.mark.parametrize("label_last", [False, True])
def test_the_label_is_found_beside_bright_corners(read, label_last):
    images = np.random.default_rng(0).integers(0, 256, X.shape)
    assert_holds(read(csv_rows(images, Y, header=False, label_last=label_last)).train, images, Y)


def test_bytes_stay_bytes_until_a_later_row_needs_floats(read):
    images, labels = sample(1200)
    assert read(csv_rows(images, labels)).train.images.pixels.dtype == np.uint8
    rows = csv_rows(images, labels)
    rows[-1][1] = "0.5"
    expected = images.astype(float)
    expected[-1, 0, 0] = 0.5
    assert_holds(read(rows).train, expected, labels)


def test_an_unclear_label_column_is_settled_by_the_flag(read):
    rows = csv_rows(X, Y * 0, header=False, label_last=True)
    with pytest.raises(JitkitError, match="--label-column first or --label-column last"):
        read(rows)
    for column in ("last", 37):
        assert_holds(read(rows, label_column=column).train, X, Y * 0)


def test_several_label_columns_are_settled_by_the_flag(read):
    rows = [["cat", "dog", *HEADER[1:]], *(["1", str(line % 2), *row[1:]] for line, row in enumerate(BODY))]
    with pytest.raises(JitkitError, match=r"'cat', 'dog'.*--label-column"):
        read(rows)
    split = read(rows, label_column="Cat,dog").train
    assert (split.classes, split.labels[:2].tolist()) == (("cat", "dog"), [[1, 0], [1, 1]])


def test_a_short_row_that_counts_up_is_settled_by_the_flag(read):
    rows = "0,1,2,3,4\n1,0,200,9,90\n"
    with pytest.raises(JitkitError, match="--header or --no-header"):
        read(rows)
    assert [len(read(rows, header=header, label_column="first").train) for header in (True, False)] == [1, 2]


def test_a_column_of_splits_is_followed(read):
    data = read([[*HEADER, "Usage"], *([*row, "Training" if n < 8 else "PublicTest"] for n, row in enumerate(BODY))])
    assert_holds(data.train, X[:8], Y[:8])
    assert_holds(data.test, X[8:], Y[8:])


def test_legacy_encodings_are_reported_and_can_be_named(read, caplog):
    text = csv_text(csv_rows(X[:2], ["Bär", "Éland"]))
    assert read(text.encode("cp1252")).train.classes == ("Bär", "Éland")
    assert "--encoding" in caplog.text
    assert read(text.encode("cp850"), encoding="cp850").train.classes == ("Bär", "Éland")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("names", [("a", "b", "€"), ("狗", "猫", "鸟"), ("кот", "пёс", "ёж")])
def test_few_letters_among_digits_keep_their_encoding(read, caplog, encoding, names):
    text = csv_text(csv_rows(X, np.array(names)[Y], header=False))
    assert read(text.encode(encoding)).train.classes == names
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_letter_far_down_decides_the_encoding(read, encoding):
    text = csv_text(csv_rows(sample(900)[0], ["cat"] * 899 + ["Bär"]))
    assert read(text.encode(encoding)).train.classes == ("Bär", "cat")


@pytest.mark.parametrize("before", range(1, 4))
def test_a_character_across_the_end_of_what_is_examined_keeps_the_encoding(monkeypatch, before):
    monkeypatch.setattr(decoding, "_HEAD", 1000)
    text = "😀" + "1" * (996 - before) + "😀😀,2\n"
    assert decoding.decoded(text.encode(), "d.csv") == text


def test_a_letter_beyond_what_is_examined_is_utf8_or_reported(monkeypatch, caplog):
    monkeypatch.setattr(decoding, "_HEAD", 1000)
    text = "1,cat\n" * 200 + "2,Bär\n"
    assert decoding.decoded(text.encode(), "d.csv") == text
    assert not caplog.text
    decoding.decoded(text.encode("cp1252"), "d.csv")
    assert "--encoding" in caplog.text


def test_quoted_cells_and_uneven_padding_read_the_same(read):
    cells = ['5" disk', '"a, ""b"""', ' "two\nlines"']
    rows = [[cells[int(row[0])], *row[1:], *["", '""'][: line % 3]] for line, row in enumerate(BODY)]
    split = read([HEADER, *rows]).train
    assert_holds(split, X, Y)
    assert split.classes == ('5" disk', 'a, "b"', "two\nlines")


def test_a_table_gives_named_columns_of_numbers_and_text(tmp_path):
    write_files(tmp_path, {"d.csv": "Birds\nkind;mass;wing;age\nemu;31,5;2;7\nkiwi;2,25;0;3\n"})
    table = CsvTable(tmp_path / "d.csv", DataSettings(), of_pixels=True)
    assert table.names == ["kind", "mass", "wing", "age"]
    assert [column for column, cells in enumerate(table.sample) if _is_text(cells)] == [0]
    read = [array.tolist() for array in read_pixels(table, [3, 1], [0])]
    assert read == [[3, 4], [[7, 31.5], [3, 2.25]], [["emu"], ["kiwi"]]]


def test_left_out_lines_are_reported(read, caplog):
    read([["My digits"], *ROWS, ["The end"]])
    assert "left out line(s) 1, 15" in caplog.text


def test_a_competition_folder_reads_its_labelled_table(tmp_path, caplog):
    files = {
        "train.csv": csv_text(ROWS),
        "test.csv": csv_text(row[1:] for row in ROWS),
        "sample_submission.csv": "ImageId,Label\n1,0\n",
    }
    data = load_data(write_files(tmp_path, files))
    assert_holds(data.train, X, Y)
    assert data.test is None
    assert "test.csv, which has no labels" in caplog.text


def test_tables_are_splits_by_their_names(tmp_path):
    files = {"mnist_train.csv": csv_text(ROWS), "MNIST_TEST.CSV": csv_text(BODY[:4])}
    assert_holds(load_data(write_files(tmp_path, files)).test, X[:4], Y[:4])


@pytest.mark.parametrize("rows", [ROWS, BODY, [row[1:] for row in ROWS], [row[1:] for row in BODY]])
def test_unlabelled_reading_passes_over_labels(tmp_path, rows):
    images = load_images(write_files(tmp_path, {"d.csv": csv_text(rows)}) / "d.csv")
    np.testing.assert_array_equal(pixels_of(images), X[:, None])


def with_cell(line, column, text, rows=ROWS):
    rows = [list(row) for row in rows]
    rows[line - 1][column - 1] = text
    return rows


NAMED = csv_rows(X, np.array(["cat", "dog", "emu"])[Y])
BROKEN = {
    "short row": ([*ROWS[:4], ROWS[4][:-2], *ROWS[5:]], "line 5 has 35 values where the other rows have 37"),
    "short first row": ([BODY[0][:9], *BODY[1:]], "line 1 has 9 values"),
    "cut short": ([*ROWS, ["2"]], "line 14 has 1 values"),
    "long row": (with_cell(3, 9, "1,2"), "line 3 has 38 values"),
    "a note among the rows": ([*ROWS[:3], ["see below"], *ROWS[3:]], "line 4 has 1 values"),
    "word": (with_cell(4, 9, "oops"), "line 4, column 9: the pixel 'oops' is not a number"),
    "word in a first row": (with_cell(1, 9, "oops", BODY), "line 1, column 9"),
    "empty pixel": (with_cell(4, 9, ""), "line 4, column 9"),
    "nan": (with_cell(6, 9, "NaN"), "line 6 has a pixel that is NaN"),
    "too bright": (with_cell(7, 9, "2550"), "line 7 has pixels from 0 to 2550"),
    "missing label": (with_cell(8, 1, ""), "line 8: the label '' is missing"),
    "word among numbers": (with_cell(9, 1, "seven"), "line 9: the label 'seven' is not a number"),
    "respelled name": (with_cell(3, 1, "Cat", NAMED), "line 3: the label 'Cat' differs from 'cat' only in spelling"),
    "unclosed quote": (with_cell(3, 1, '"cat', NAMED), "line 3 .* unclosed quote"),
    "header alone": ([HEADER], "is empty"),
    "no labels": ([row[1:] for row in ROWS], "has no labels.*jitkit predict"),
    "file names": ("file,label\na.png,1\nb.png,0\n", "no columns of pixels"),
}


@pytest.mark.parametrize(("content", "message"), BROKEN.values(), ids=BROKEN)
def test_broken_tables_name_the_file_and_line(read, content, message):
    with pytest.raises(JitkitError, match=f"d.csv.*{message}"):
        _ = read(content).train.images


def test_tables_of_headers_or_row_numbers_alone_are_refused(read):
    with pytest.raises(JitkitError, match="no rows of pixels"):
        read([list(map(str, range(17)))] * 2, input_kind="image")
    with pytest.raises(JitkitError, match="no columns of pixels"):
        read([["id"], ["1"], ["2"]], label_column="first", input_kind="image")


def test_columns_named_by_colour_are_all_pixels(read):
    colour = np.random.default_rng(0).integers(0, 256, (3, 3, 4, 4))
    header = ["label", *(f"{channel}{index}" for channel in "rgb" for index in range(16))]
    rows = [[str(value) for value in (label, *image.flat)] for label, image in enumerate(colour)]
    np.testing.assert_array_equal(pixels_of(read([header, *rows], channels="first").train.images, (3, 4, 4)), colour)


def test_a_table_beside_arrays_is_named_when_left_out(tmp_path, caplog):
    np.savez(tmp_path / "train.npz", x=X, y=Y)
    assert load_data(write_files(tmp_path, {"test.csv": csv_text(ROWS)})).test is None
    assert "test.csv" in caplog.text


@pytest.mark.parametrize("corner", [0, 1])
@pytest.mark.parametrize("header", [[], [["kind", *(f"c{n}" for n in range(64))]]])
def test_dark_images_keep_the_labels_in_their_first_column(read, header, corner):
    random = np.random.default_rng(0)
    images, labels = np.pad(random.integers(0, 17, (40, 6, 6)), [(0, 0), (1, 1), (1, 1)]), random.integers(0, 10, 40)
    images[5, -1, -1] = corner
    split = read(header + csv_rows(images, labels, header=False)).train
    assert split.labels.tolist() == labels.tolist()
    assert split.images.take(split.rows)[:, 0].tolist() == images.tolist()


@pytest.mark.parametrize("line", [30, 50, 900])
def test_a_row_that_is_too_long_is_refused_where_a_spreadsheet_padded_the_others(read, line):
    rows = [[*row, ""] for row in csv_rows(*sample(1000))]
    rows[line - 1] = [*rows[line - 1][:9], "7", *rows[line - 1][9:-1]]
    with pytest.raises(JitkitError, match=f"line {line} has 38 values where the other rows have 37"):
        read(rows)


def test_a_class_that_is_called_like_a_label_keeps_its_only_sample(read):
    split = read(csv_rows(X[:3] // 16 * 16, ["target", "other", "other"], header=False)).train
    assert split.labels.tolist() == [1, 0, 0]


def test_rows_that_are_no_square_are_images_for_those_who_ask_for_images(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 60))
    labels = np.arange(40) % 3 + 1
    np.savetxt(tmp_path / "d.csv", np.column_stack([labels, pixels]), "%d", ",")
    split = load_data(tmp_path / "d.csv").train
    assert split.labels.tolist() == labels.tolist()
    assert split.images.take(split.rows).flatten(1).tolist() == pixels.tolist()
    with pytest.raises(JitkitError, match="--label-column"):
        split.as_stored()
