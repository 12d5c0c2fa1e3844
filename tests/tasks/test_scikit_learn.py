"""Graphs in the forms that skl2onnx writes, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest

import jitkit
from tests.support.samples import run, run_json
from tests.support.table_samples import WEIGHTS, columns_of, features, ml_file, table_file

X, Y = features()
NAMES = ["kiwi", "emu", "rhea"]  # Not sorted, as the runtime's dicts are.
LABELS = 'classlabels_strings = ["kiwi", "emu", "rhea"]'
NAMED = "g (float[N, 3] x) => (string[N] label, seq(map(string, float)) chances)"
COEFFICIENTS = ", ".join(f"{value:.3f}" for value in WEIGHTS.T.flat)
TREE = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
    nodes_falsenodeids = [2, 0, 0], class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 2],
    class_weights = [1.0, 1.0]"""
GRAPHS = {
    "linear": f"""{NAMED} {{
        label, p = ai.onnx.ml.LinearClassifier<{LABELS}, coefficients = [{COEFFICIENTS}],
            intercepts = [0.0, 0.0, 0.0], post_transform = "SOFTMAX">(x)
        chances = ai.onnx.ml.ZipMap<{LABELS}>(p) }}""",
    "mlp": f"""{NAMED} <string[3] classes = {{"kiwi", "emu", "rhea"}}, int64[1] flat = {{-1}}> {{
        z = MatMul(x, w)  p = Softmax(z)  best = ArgMax<axis = 1>(p)
        picked = ai.onnx.ml.ArrayFeatureExtractor(classes, best)  label = Reshape(picked, flat)
        chances = ai.onnx.ml.ZipMap<{LABELS}>(p) }}""",
    "forest": f"""{NAMED} {{
        label, p = ai.onnx.ml.TreeEnsembleClassifier<{LABELS}, {TREE}>(x)
        chances = ai.onnx.ml.ZipMap<{LABELS}>(p) }}""",
    "svm": """g (float[N, 3] x) => (int64[N] label, float[N, 2] scores) {
        label, scores = ai.onnx.ml.SVMClassifier<classlabels_ints = [3, 7], coefficients = [1.0, -1.0], rho = [0.0],
            support_vectors = [0.0, 1.0, 0.0, 0.0, -1.0, 0.0], vectors_per_class = [1, 1], kernel_type = "LINEAR",
            kernel_params = [1.0, 0.0, 3.0]>(x) }""",
}


def file_of(folder, name):
    return ml_file(folder / f"{name}.onnx", GRAPHS[name], **({"w": WEIGHTS} if name == "mlp" else {}))


def outputs_of(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": X.astype("f")})


@pytest.mark.parametrize("name", GRAPHS)
def test_answers_are_the_files_own_labels(tmp_path, name):
    model = file_of(tmp_path, name)
    labels, scores = outputs_of(model)
    answers = jitkit.predict(model, X)
    assert [answer.name for answer in answers] == list(map(str, labels))
    if name != "svm":
        assert [answer.score for answer in answers] == pytest.approx([max(row.values()) for row in scores], abs=1e-5)
    table = table_file(tmp_path / "d.csv", columns_of(X), label=labels)
    assert jitkit.evaluate(model, table).accuracy == 1
    assert run_json("compare", model, model, "--data", table)["agreement"] == 1


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_a_tuned_file_keeps_its_labels_and_its_dicts(tmp_path, name):
    model, tuned, true = file_of(tmp_path, name), tmp_path / "t.onnx", np.array(NAMES)[(X[:, 1] > 0) * 1]
    table = table_file(tmp_path / "d.csv", columns_of(X * [0, 1, 1]), label=true)
    run_json("train", model, table, "-o", tuned, "--lr", 0.2, "--batch-size", 8, "--epochs", 4, "--val-fraction", 0)
    assert jitkit.evaluate(model, table).accuracy < 0.6 < 0.85 < jitkit.evaluate(tuned, table).accuracy
    labels, chances = outputs_of(tuned)
    assert [max(row, key=row.get) for row in chances] == labels.tolist() == [p.name for p in jitkit.predict(tuned, X)]
    assert "labels in its graph" in run("train", model, table, "-o", tuned, "--new-head").stderr


def test_train_says_why_a_forest_cannot_be_tuned(tmp_path):
    result = run("train", file_of(tmp_path, "forest"), tmp_path, "-o", tmp_path / "t.onnx")
    assert result.exit_code == 1 and "not learned by gradient descent" in result.stderr


def test_a_pipeline_gets_each_column_by_its_name(tmp_path):
    text = """g (string[N, 1] sex, float[N, 1] mass) => (float[N, 1] variable) {
        code = ai.onnx.ml.CategoryMapper<cats_strings = ["f", "m"], cats_int64s = [10, 20]>(sex)
        number = Cast<to = 1>(code)  variable = Add(number, mass) }"""
    answers = jitkit.predict(ml_file(tmp_path / "m.onnx", text), {"mass": [1, 2], "other": [0, 0], "sex": ["m", "f"]})
    assert [answer.values for answer in answers] == [(21,), (12,)]
