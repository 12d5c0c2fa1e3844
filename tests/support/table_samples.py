"""Small tables, and models that take their rows."""

import io
import json

import numpy as np
import onnx
import pyarrow as pa
from onnx import numpy_helper, parser
from pyarrow import parquet

from tests.support.data_samples import npz_bytes

NAMES = ["mass", "wing length", "age"]
WEIGHTS = np.array([[0.002, -0.002, 0.0], [-1.0, 0.0, 1.0], [0.0, 0.1, -0.1]], np.float32)


def features(count=40, seed=0):
    """Rows of three very different scales, and the classes that `WEIGHTS` gives them."""
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(count, 3)) * [1500, 2, 10]).round(2)
    return values, (values @ WEIGHTS).argmax(1)


def table_file(path, columns, **more):
    columns = {**columns, **more}
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join("" if cell != cell else str(cell) for cell in row) + "\n" for row in rows))
    return path


def columns_of(values):
    return dict(zip(NAMES, values.T.tolist(), strict=True))


def parquet_bytes(columns):
    parquet.write_table(pa.table(columns), stream := io.BytesIO())
    return stream.getvalue()


def jsonl_bytes(columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def feature_files():
    values, labels = features(6)
    columns = {"id": list("abcdef"), **columns_of(values), "tags": [[1, 2]] * 6, "label": labels.tolist()}
    return {
        "d.csv": b'Birds\nid;mass;note;label\n1;1.200,5;"a\nb";x\n2;NA;c;y\n3;7%;d;x\nTotal;9;;\n',
        "d.tsv": b"a\tb\ttarget\n" + b"1.5\t-2\t0.25\n" * 230,
        "d.jsonl": jsonl_bytes(columns),
        "d.parquet": parquet_bytes(columns),
        "d.npz": npz_bytes(False, series=values[..., None], shop=labels, y=labels),
    }


def ml_file(path, text, **stored):
    """A graph in ONNX's own syntax that may use ai.onnx.ml, as scikit-learn's exports do."""
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in stored.items())
    onnx.save(model, path)
    return path


def linear_file(path, weights=WEIGHTS):
    return ml_file(path, f"g (float[N, 3] x) => (float[N, {weights.shape[1]}] y) {{ y = MatMul(x, w) }}", w=weights)
