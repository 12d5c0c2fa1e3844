"""Data files and lists of layers, damaged at random: each must give a result or a JitkitError."""

import gzip
import json
import random
import re
import tempfile
import traceback
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import jitkit
from jitkit.builder.building import plan_of
from jitkit.builder.parsing import PRESETS, SETTINGS
from jitkit.core.progress import Silent
from jitkit.data.boxes import BOXES
from jitkit.data.masks import MASK
from jitkit.data.reading import load_data, load_images
from jitkit.data.tokenizer import Tokenizer
from jitkit.modalities.configuration import class_lists
from jitkit_converters.errors import JitkitError
from tests.support.data_samples import (
    csv_rows,
    csv_text,
    idx_bytes,
    npy_bytes,
    npz_bytes,
    picture_bytes,
    sample,
    write_files,
)
from tests.support.drawn_shapes import annotated_files, scenes
from tests.support.table_samples import feature_files
from tests.support.text_samples import WORDS as TOKENS
from tests.support.text_samples import tokenizer_bytes

PIECES = [
    *(text.encode() for text in ',;\t"\n\r #-.0é'),
    *b"nan 1e999 label id train 99999999999999999999 -1 \xff\xff\xff\xff \0\0\0\0 \x7f \xff\xfe".split(b" "),
]
LINES = [
    *PRESETS.values(),
    "input 12x5, lstm 8, dropout 0.1, lstm units=4, batchnorm, leakyrelu 0.2, dense 2, softmax",
    "input 3x9x9, conv 4 3x5 stride 2 padding same, batchnorm, avgpool 2 1 1, globalpool, flatten",
]
WORDS = [
    *SETTINGS,
    *sorted({name for settings in SETTINGS.values() for name in settings}),
    *("0", "1", "-1", "3", "999999999", "99999999999", "1e9", "1e-999", ".5", "nan", "2x", "2x2x2x2"),
    *("x", "=", ",", "same", "lenet", "\u00b2", "\u0663", "\0", "\x1b[31m"),
    "",
]
LABELS = [
    ("l.csv", "file,label,split\nimages/1.png,cat,train\n2.png,dog,test\n"),
    ("l.csv", 'image;price\n1.png;"1.200,5"\n2.png;$7\n'),
    ("l.csv", "filename, cat, dog\n1.png, 1, 0\n2.png, 1, 1\n"),
    ("l.jsonl", '{"file": "1.png", "tags": ["a", "b"]}\n{"file": "2.png", "tags": ["a"]}\n'),
]
MODEL = Path(__file__).parents[2] / "fixtures/onnx/cnn_dynamic.onnx"
PROCESSOR = {"size": {"shortest_edge": 20}, "crop_size": 16, "image_mean": [0.4], "image_std": 2, "rescale_factor": 0.1}
TIMM = {
    "id2label": {"0": "a", "1": "b"},
    "pretrained_cfg": {"input_size": [3, 8, 8], "crop_pct": 0.9, "mean": 0, "std": 1},
}
BESIDE_A_MODEL = [
    ("preprocessor_config.json", json.dumps(PROCESSOR)),
    ("config.json", json.dumps(TIMM)),
    ("labels.txt", "0: cat\n1: dog\n"),
]
loaded = cache(jitkit.load)


def sound_folders():
    """In each, the first file is the one to damage."""
    images, labels = sample(5, 4)
    names, small = np.array(["cat", "dog", "emu"])[labels], labels.astype(np.uint8)
    photo = {"images/1.png": picture_bytes(images[1])}
    tables = [
        csv_text(csv_rows(images, labels)),
        csv_text(csv_rows(images, labels, header=False, label_last=True), "\t"),
        "Title\n" + csv_text(csv_rows((images / 255).round(2), names), ";").replace(".", ","),
        "id,emotion,pixels,use\n0,1,0 9 200 4,train\n1,0,3 90 2 4,test\n",
        "1,2\n3,4\n",
    ]
    return [
        {"images.idx": idx_bytes(images), "labels.idx": idx_bytes(small)},
        {"images.idx.gz": gzip.compress(idx_bytes(images.astype(np.float32)), mtime=0), "labels.idx": idx_bytes(small)},
        {"labels.idx": idx_bytes(np.eye(3, dtype=np.float32)[labels]), "images.idx": idx_bytes(images)},
        {"x.npy": npy_bytes(images / 255), "y.npy": npy_bytes(labels)},
        {"y.npy": npy_bytes(names), "x.npy": npy_bytes(images)},
        *({"d.npz": npz_bytes(compressed, x=images, y=labels)} for compressed in (False, True)),
        *({"d.csv": table.encode()} for table in tables),
        {"d.csv": tables[0].encode("utf-16")},
        {"tokenizer.json": tokenizer_bytes()},
        {"vocab.txt": "\n".join(TOKENS).encode(), "tokenizer_config.json": b'{"do_lower_case": true}'},
        *({name: content} for name, content in feature_files().items()),
        *(
            {f"a/1.{kind}": picture_bytes(images[0], kind), "b/1.png": picture_bytes(images[1])}
            for kind in ("PNG", "JPEG", "GIF", "TIFF", "BMP")
        ),
        *({"masks/1.png": picture_bytes(images[0] // 100, kind), **photo} for kind in ("PNG", "GIF", "TIFF")),
        *annotated_folders(),
        *({name: content.encode(), "images/2.png": picture_bytes(images[2]), **photo} for name, content in LABELS),
        *({name: content.encode(), "model.onnx": MODEL.read_bytes()} for name, content in BESIDE_A_MODEL),
        {
            "labels.csv": b"id;name;b;g;r\n0;a;0;0;0\n1;b;9;9;9\n",
            "masks/1.png": picture_bytes(images[0] // 128),
            **photo,
        },
        {"targets/1.png": picture_bytes(images[0]), **photo},
        {"classes.txt": b"0 sky\n1 road\n2 car\n", "masks/1.png": picture_bytes(images[0] // 100), **photo},
        {"class_dict.csv": b"a,0,0,0\nb,99,99,99\n", "masks/1.png": picture_bytes(images[0] // 128 * 99), **photo},
    ]


def annotated_folders():
    drawn = {"train": list(scenes(2, size=(24, 16)))}
    firsts = {"train/Annotations/0.xml": "voc", "annotations/instances_train2017.json": "coco"}
    for first, kind in (firsts | dict.fromkeys(("labels/train/0.txt", "data.yaml"), "yolo")).items():
        files = annotated_files(kind, drawn)
        yield {first: files.pop(first).encode(), **files}


def damaged(raw, rng):
    for _ in range(rng.choice((1, 1, 2, 5))):
        start = rng.randrange(min(len(raw), rng.choice((24, 200, 10**6))) + 1)
        piece = rng.choice((rng.randbytes(1), rng.choice(PIECES), b"", raw[start : start + 40] * 2))
        raw = raw[:start] + piece + raw[start + rng.choice((0, len(piece), len(piece), 7, 60, len(raw))) :]
    return raw


def read_all(folder, first, rng):
    if first in ("tokenizer.json", "vocab.txt"):
        assert len(Tokenizer.read(folder / first).encode(["my card", ("why a fee", "zz")], 5)) == 2
        return
    if (model := folder / "model.onnx").exists():
        assert all(names for _, names in class_lists(loaded(model)))
        assert jitkit.preprocess(loaded(model), sample(2)[0], progress=Silent())[0].isfinite().all()
        return
    if rng.random() < 0.25:
        found = [load_images([folder / first])]
    else:
        splits = [split for split in vars(load_data(folder)).values() if split]
        stored = [split for split in splits if not split.holds_images]
        assert all(len(column.take(split.rows)) == len(split) for split in stored for column in split.columns.values())
        found = [split.images for split in splits if split.holds_images or rng.random() < 0.3]
        assert all(len(split.columns[MASK].take(split.rows)) for split in splits if MASK in split.columns)
        assert all(split.columns[BOXES].take(split.rows).isfinite().all() for split in splits if BOXES in split.columns)
    for images in found:
        batch = images.take(torch.arange(len(images)), images.shape)
        assert batch.shape == (len(images), *images.shape) and batch.isfinite().all()


def garbled(line, rng):
    pieces = re.findall(r"\w+|\W", line)
    for _ in range(rng.choice((1, 1, 2, 4))):
        start = rng.randrange(len(pieces))
        pieces[start : start + rng.choice((0, 1, 1, 4))] = [rng.choice(WORDS)]
    return "".join(pieces)


def try_data(folders, rng):
    folder, files = rng.choice(folders)
    first = next(iter(files))
    (folder / first).write_bytes(damaged(files[first], rng))
    read_all(folder, first, rng)


def fuzz_data(runs, seed):
    with tempfile.TemporaryDirectory() as scratch:
        folders = [(write_files(Path(scratch, str(n)), files), files) for n, files in enumerate(sound_folders())]
        return count_outcomes(partial(try_data, folders), runs, seed)


def fuzz_layers(runs, seed):
    return count_outcomes(lambda rng: plan_of(garbled(rng.choice(LINES), rng)), runs, seed)


def count_outcomes(attempt, runs, seed):
    """How often each came: "read", "refused", or the traceback of a crash."""
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(runs):
        try:
            attempt(rng)
            outcomes["read"] += 1
        except JitkitError:
            outcomes["refused"] += 1
        except Exception:
            outcomes[traceback.format_exc(limit=-3)] += 1
    return outcomes
