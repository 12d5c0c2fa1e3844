import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitkit import JitkitError, load_data
from tests.support.data_samples import assert_holds, picture_bytes, sample, write_files
from tests.support.table_samples import NAMES, columns_of, features, jsonl_bytes, parquet_bytes


@pytest.fixture
def read(tmp_path):
    return lambda text, name="d.csv", **options: load_data(write_files(tmp_path, {name: text}) / name, **options).train


def values_of(split, names=NAMES):
    assert not any(split.columns[name].flaw for name in names)
    return np.column_stack([split.columns[name].values for name in names])


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.data())
def test_any_mix_of_ordinary_spellings_reads_the_same(tmp_path_factory, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    values, labels = features(pick(12, 260), pick(0, 1))  # The first 200 rows take another path than the others.
    values[pick(3, -2), pick(0, 2)] = np.nan
    delimiter, mark, grouping, gap = pick(*",;\t|"), pick(*".,"), pick("", ","), pick("", "NA", "?", "null")
    swap = str.maketrans(".,", ",.") if mark == "," else {}
    notes = [pick("plain", 'a "b", c; d', "two\nlines, with, many, commas")] + ["x"] * (len(values) - 1)
    notes = notes[:: pick(1, -1)]
    rows = [
        [
            f"{row:03}",
            *(gap if np.isnan(v) else f"{v:{grouping}.2f}".translate(swap) for v in own),
            notes[row],
            str(label),
        ]
        for row, (own, label) in enumerate(zip(values, labels, strict=True))
    ]
    rows = [["id", *NAMES, "note", "Target"], *pick([], [["", "g", "cm", "years", "", ""]]), *rows]
    rows += pick([], [["Total", "9", "9", "9", "", "9"]], [["Source: a survey"]])
    rows.insert(pick(2, len(rows) - 3), pick([], [""] * 6))
    rows = pick([], [["Birds of 2024"], []]) + rows
    always, padding = pick(False, True), pick([], [""])
    quoted = [
        ['"{}"'.format(c.replace('"', '""')) if always or {delimiter, '"', "\n"} & {*c} else c for c in r] for r in rows
    ]
    text = "".join(delimiter.join(row + padding) + "\n" for row in quoted).replace("\n", pick("\n", "\r\n"))
    (path := tmp_path_factory.getbasetemp() / "birds.csv").write_bytes(
        text.encode(pick("utf-8", "utf-8-sig", "utf-16"))
    )

    split = load_data(path).train

    np.testing.assert_array_equal(values_of(split), values)
    assert split.labels.tolist() == labels.tolist()
    assert split.columns["note"].take(split.rows) == notes
    assert split.columns["id"].take(split.rows[:2]) == ["000", "001"]


@pytest.mark.parametrize("form", [jsonl_bytes, parquet_bytes, pa.table])
def test_typed_tables_read_as_csv_does(read, form):
    values, labels = features()
    table = form({"label": np.array(["a", "b", "c"])[labels].tolist(), **columns_of(values)})
    split = read(table) if isinstance(table, bytes) else load_data(table).train
    np.testing.assert_array_equal(values_of(split), values)
    assert (split.labels.tolist(), split.classes) == (labels.tolist(), ("a", "b", "c"))


def test_formatted_numbers_keep_their_value(read):
    split = read('a;b;c;d;label\n"$1,234.50";12.5%;\u22123;TRUE;0\n(2.00);50%;1 000;false;1\n')
    assert values_of(split, "abcd").tolist() == [[1234.5, 0.125, -3, 1], [-2, 0.5, 1000, 0]]


def test_a_mark_that_could_be_either_is_settled_by_the_flag(read):
    commas, points = 'a,b,label\n"1,234",1,0\n5,2,1\n', "a;b;label\n1.234;1;0\n5;2;1\n"
    assert "line 2, column 'a': the comma in '1,234' could" in read(commas).columns["a"].flaw
    with pytest.raises(JitkitError, match="--decimal point"):
        read(points)
    found = [values_of(read(text, decimal=mark), "a")[0, 0] for text in (commas, points) for mark in ("point", "comma")]
    assert found == [1234, 1.234, 1.234, 1234]


def test_a_word_far_down_is_found_with_its_line(read):
    split = read("a,b,label\n" + "1,2,0\n" * 300 + "1,two,1\n")
    assert "d.csv, line 302, column 'b': 'two' is not a number" in split.columns["b"].flaw


@pytest.mark.parametrize(
    ("header", "labels", "guessed"),
    [
        ("a,target,b", ("target",), False),
        ("x,y,price", ("price",), True),
        ("class,a,label", ("label",), False),
        ("target_1,a,target_2", ("target_1", "target_2"), False),
        ("1.5,2,3", ("3",), True),
    ],
)
def test_the_label_column_is_found_and_a_guess_is_marked(read, header, labels, guessed):
    found = read(f"{header}\n0.5,1,2\n1.5,0,3\n").header
    assert (found.labels, bool(found.doubt)) == (labels, guessed)


def test_sentences_without_a_header_keep_their_first_row(read):
    split = read("Is it here, or not?\task\nYes, it is\ttell\nWhere\task\nThere\ttell\n", "d.tsv")
    assert split.columns["1"].take(split.rows)[0] == "Is it here, or not?"
    assert split.labels.tolist() == [0, 1, 0, 1]


def test_rows_without_a_label_are_refused_or_listed(read, caplog):
    text = "a,b,label\n1,2,x\n3,4,\n5,6,y\n"
    with pytest.raises(JitkitError, match=r"missing in 1 row\(s\): line 3.*--skip-damaged"):
        read(text)
    split = read(text, skip_damaged=True)
    assert (values_of(split, "a").tolist(), split.locate(1)[-6:]) == ([[1], [5]], "line 4")
    assert "line 3" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,0\n3,1\n4,5,1\n4,5,1\n", "line 3 has 2 values"),
        ('text,label\n"open,0\nnext,1\n"shut" up,0\n', "line 2 .* unclosed quote"),
        ('{"a": 1, "label": 0}\n{"a": 1,\n', "line 2 is not whole JSON"),
        (b"PAR1\0\0", "damaged Parquet"),
    ],
)
def test_broken_tables_are_explained(read, text, message):
    with pytest.raises(JitkitError, match=message):
        read(text)


@pytest.mark.parametrize(("name", "form"), [("labels.jsonl", jsonl_bytes), ("labels.parquet", parquet_bytes)])
def test_typed_tables_label_image_files_and_hold_pixels(tmp_path, read, name, form):
    images, labels = sample()
    files = {f"photos/{row}.png": picture_bytes(image) for row, image in enumerate(images)}
    files[name] = form({"file_name": list(files), "label": labels.tolist()})
    assert_holds(load_data(write_files(tmp_path / "folder", files)).train, images, labels)
    assert_holds(read(form({"pixels": images.reshape(len(images), -1).tolist(), "y": labels.tolist()})), images, labels)


def test_sixteen_features_without_names_are_no_image(tmp_path):
    rows = np.random.default_rng(0).normal(size=(40, 17)).round(2)
    rows[:, 0] = np.arange(40) % 23 + 18
    np.savetxt(tmp_path / "d.csv", rows, "%g", ",")
    assert load_data(tmp_path / "d.csv").train.labels[:, 0].tolist() == pytest.approx(rows[:, -1])


def test_decimal_settles_numbers_that_json_holds_as_text(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"x": "1,200", "y": 0}\n{"x": "3,400", "y": 1}\n')
    assert load_data(tmp_path / "d.jsonl", decimal="point").train.columns["x"].values.tolist() == [1200, 3400]
