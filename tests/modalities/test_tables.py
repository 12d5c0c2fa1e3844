import csv
import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import jitkit
from jitkit import JitkitError
from tests.support.samples import bars, mlp_file, onnx_file, run, run_json
from tests.support.table_samples import WEIGHTS, columns_of, features, linear_file, table_file

X, Y = features()
COLUMNS = columns_of(X)


@pytest.fixture
def model(tmp_path):
    return linear_file(tmp_path / "m.onnx")


def fed(model, inputs, **options):
    return jitkit.preprocess(model, inputs, **options)[0].numpy()


def test_rows_reach_the_model_as_they_are_stored(tmp_path, model):
    table = table_file(tmp_path / "d.csv", COLUMNS, target=Y)
    for inputs in (table, X, X.tolist(), COLUMNS, jitkit.load_data(table).train):
        np.testing.assert_array_equal(fed(model, inputs), X.astype(np.float32))
    assert fed(model, X[0]).shape == fed(model, X[:3])[:1].shape == (1, 3)
    assert jitkit.evaluate(model, table).accuracy == 1
    assert "Input kind: table" in run("eval", model, table).output


def test_a_tuned_file_finds_its_columns_in_any_order(tmp_path, model):
    tuned, gappy = tmp_path / "t.onnx", COLUMNS | {"age": [np.nan, *X[1:, 2]]}
    (folder := tmp_path / "data").mkdir()
    table_file(folder / "train.csv", gappy, kind=Y)
    test = table_file(folder / "test.csv", {"kind": Y, "Age": gappy["age"], "MASS": X[:, 0], "wing_length": X[:, 1]})
    trained = run_json("train", model, folder, "-o", tuned, "--epochs", 1, "--fill-missing", "median")
    assert "'kind' is the column of labels is a guess" in trained["notes"][0]
    assert run_json("eval", tuned, test)["loss"] == pytest.approx(trained["loss"])
    assert jitkit.evaluate(tuned, jitkit.load_data(test, label_column="kind")).loss == pytest.approx(trained["loss"])
    np.testing.assert_allclose(fed(tuned, test)[0], [*X[0, :2], np.median(X[1:, 2])], rtol=1e-6)
    assert json.loads(onnx.load(tuned).metadata_props[0].value)["version"] == 2
    with pytest.raises(JitkitError, match=r"lacks the column\(s\) 'age'"):
        jitkit.predict(tuned, {"mass": [1], "wing length": [2], "years": [3]})


def test_identifiers_go_through_to_the_predictions(tmp_path, model):
    ids = {"Bird ID": [f"{row:03}" for row in range(len(X))], "ring": ["=x"] * len(X)}
    table = table_file(tmp_path / "d.csv", ids | COLUMNS)
    run("predict", model, table, "--id-column", "ring", "--csv", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(row["Bird ID"], int(row["label"])) for row in rows] == list(zip(ids["Bird ID"], Y, strict=True))
    assert rows[0]["ring"] == "'=x"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sex": ["f", "m"] * 20}, "text in the column.s. 'sex'.*--ignore-columns sex"),
        ({"age": [*X[1:, 2], np.nan]}, r"missing in 'age' \(1\), as in .*line 41.*--fill-missing"),
        ({"age": [*X[1:, 2], "old"]}, "line 41, column 'age': 'old' is not a number"),
        ({"age": [*X[1:, 2], 1e300]}, r"line 41: 'age' holds 1e\+300"),
        ({"legs": Y}, r"\[N, 4\], but m.onnx takes \[N, 3\]"),
    ],
)
def test_what_cannot_be_fed_is_named(tmp_path, model, change, message):
    with pytest.raises(JitkitError, match=message):
        jitkit.evaluate(model, table_file(tmp_path / "d.csv", COLUMNS | change, target=Y))


def test_penguins_get_from_message_to_message_to_a_result(shared):
    model, table = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)), shared / "data/penguins.csv"
    steps = [
        ("--label-column 'species'", {"label_column": "species"}),
        ("--ignore-columns island,sex", {"ignore_columns": "island,sex"}),
        ("--fill-missing median", {"fill_missing": "median"}),
    ]
    options = {}
    for hint, more in steps:
        with pytest.raises(JitkitError, match=hint):
            jitkit.fit(model, table, **options)
        options |= more
    jitkit.fit(model, table, epochs=3, lr=0.05, batch_size=16, **options)
    assert jitkit.evaluate(model, table).accuracy > 0.9


@pytest.mark.parametrize(
    ("name", "data"), [("wine_mlp", "wine"), ("wine_sklearn", "wine"), ("diabetes_mlp", "diabetes")]
)
def test_real_models_give_their_known_scores(shared, name, data):
    model, folder = shared / f"models/{name}.onnx", shared / "data" / data
    true = np.loadtxt(folder / "test.csv", delimiter=",", skiprows=1)[:, -1]
    metrics, answers = jitkit.evaluate(model, folder).metrics, jitkit.predict(model, folder / "test.csv")
    if data == "wine":
        assert (metrics["accuracy"], [answer.label for answer in answers]) == (1, true.tolist())
    else:
        errors = np.abs([answer.values[0] for answer in answers] - true)
        assert [metrics["mae"], errors.mean()] == pytest.approx([45.81, 45.81], abs=0.005)


@pytest.mark.parametrize("targets", [np.arange(40) * 7 + 100, np.arange(40) % 5 - 2, np.arange(40) % 3 + 1])
def test_whole_numbers_are_values_for_a_model_with_one_output(tmp_path, targets):
    model, table = linear_file(tmp_path / "m.onnx", WEIGHTS[:, :1]), table_file(tmp_path / "d.csv", COLUMNS, y=targets)
    result = run_json("eval", model, table, "--report", tmp_path / "r.html")
    assert result["metrics"]["mae"] == pytest.approx(np.abs(X @ WEIGHTS[:, 0] - targets).mean(), rel=1e-5)
    page = (tmp_path / "r.html").read_text()
    assert page.count("<circle") == 40 and "Largest errors" in page


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def test_an_lstm_learns_signed_series(tmp_path):
    torch.manual_seed(0)
    series = np.random.default_rng(0).normal(size=(200, 6, 2)) * 3
    np.savez(tmp_path / "d.npz", x=series, y=(series[:, -1, 0] > 0).astype(int))
    jitkit.fit(model := Recurrent(), jitkit.load_data(tmp_path / "d.npz"), epochs=4, lr=0.03, batch_size=16)
    assert jitkit.evaluate(model, tmp_path / "d.npz").accuracy > 0.9
    np.testing.assert_array_equal(fed(model, tmp_path / "d.npz"), series.astype(np.float32))


def test_several_inputs_are_matched_by_name_else_by_order(tmp_path):
    text = """g (float[N, 3] size, int64[N] shop) => (float[N, 3] y) {
        e = Gather(t, shop)  m = MatMul(size, w)  y = Add(m, e) }"""
    model, shops = onnx_file(tmp_path / "m.onnx", text, w=WEIGHTS, t=(5, 3)), np.arange(40) % 5
    for arrays in ({"shop": shops.astype(float), "size": X}, {"a": X, "b": shops[:, None]}):
        np.savez(tmp_path / "d.npz", **arrays, y=Y)
        size, shop = jitkit.preprocess(model, tmp_path / "d.npz")
        assert (size.tolist(), shop.tolist(), shop.dtype) == (X.astype("f").tolist(), shops.tolist(), torch.int64)
    assert run_json("train", model, tmp_path / "d.npz", "-o", tmp_path / "t.onnx", "--epochs", 1)["samples"] == 4
    with pytest.raises(JitkitError, match=r"'shop' holds 0\.5.*int64"):
        jitkit.predict(model, {"size": X, "shop": shops + 0.5})


def test_a_series_is_never_resized(tmp_path):
    text = "g (float[N, 24, 3] x) => (float[N, 3] y) { y = ReduceMean<axes = [1], keepdims = 0>(x) }"
    with pytest.raises(JitkitError, match=r"\[N, 48, 3\].*takes \[N, 24, 3\]"):
        jitkit.predict(onnx_file(tmp_path / "m.onnx", text), np.random.default_rng(0).random((5, 48, 3)))


def test_flat_rows_are_images_only_if_they_are_plainly_pixels_or_a_flag_says_so(tmp_path):
    model, pixels = mlp_file(tmp_path / "m.onnx"), bars(6)[0].flatten(1).numpy()
    counts = pixels // 16
    np.testing.assert_array_equal(fed(model, counts), counts)
    np.testing.assert_array_equal(fed(model, pixels, input_kind="array"), pixels)
    np.testing.assert_allclose(fed(model, counts, normalize="unit"), counts / 255, rtol=1e-6)
    assert jitkit.evaluate(model, jitkit.from_arrays(pixels, [0, 1] * 3)).normalization is not None
    part = jitkit.from_arrays(pixels, [0, 1] * 3).subset(slice(2, 4))
    np.testing.assert_array_equal(fed(model, part, input_kind="array"), pixels[2:4])
