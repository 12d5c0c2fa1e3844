"""A tiny tokenizer, tiny encoders, and sentences for them."""

import csv
import json
import random

import numpy as np
import torch

from tests.support.samples import onnx_file

TOPICS = {"card": "card pin chip", "money": "cash refund fee", "app": "phone login screen"}
FILLERS = "my the is not a why where please"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *" ".join([*TOPICS.values(), FILLERS]).split()]
WIDTH, POSITIONS = 16, 128


def tokenizer_bytes(words=WORDS, **settings):
    ends = {"cls": ["[CLS]", words.index("[CLS]")], "sep": ["[SEP]", words.index("[SEP]")]}
    vocabulary = {word: number for number, word in enumerate(words)}
    stored = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", **ends},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    return json.dumps(stored | settings).encode()


def tokenizer_file(path, words=WORDS, **settings):
    path.write_bytes(tokenizer_bytes(words, **settings))
    return path


def encoder_file(path, names=("input_ids", "attention_mask", "token_type_ids"), length="T"):
    """One layer of attention. `names` are those of the ids, the mask and the types."""
    ids, mask, types = names
    inputs = ", ".join(f"int64[N, {length}] {name}" for name in sorted(names, key=lambda name: (name != ids, name)))
    text = f"""encoder ({inputs}) => (float[N, {length}, {WIDTH}] tokens) {{
        length = Shape<start = 1>({ids})
        places = Slice(positions, zero, length)
        words = Gather(table, {ids})
        segments = Gather(kinds, {types})
        x = Sum(words, segments, places)
        q = MatMul(x, query)
        k = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(q, k)
        flags = Cast<to = 9>({mask})
        keys = Unsqueeze(flags, one)
        masked = Where(keys, scores, lowest)
        attention = Softmax(masked)
        mixed = MatMul(attention, x)
        both = Add(x, mixed)
        tokens = Tanh(both)
    }}"""
    weights = {"table": (len(WORDS), WIDTH), "kinds": (2, WIDTH), "positions": (POSITIONS, WIDTH)}
    constants = {"zero": np.array([0]), "one": np.array([1]), "lowest": np.array(-1e9, np.float32)}
    return onnx_file(path, text, query=(WIDTH, WIDTH), **weights, **constants)


def encoded(*texts):
    """The ids, mask and types of one text or one pair, as a batch of one. Written without the tokenizers library."""
    parts = [[WORDS.index(word) if word in WORDS else 1 for word in text.lower().split()] + [3] for text in texts]
    parts[0].insert(0, 2)
    ids = torch.tensor([[number for part in parts for number in part]])
    return ids, torch.ones_like(ids), torch.tensor([[kind for kind, part in enumerate(parts) for _ in part]])


def sentences(count, seed=0):
    """Each with its topic. Most are short, and every eighth is long."""
    draw, rows = random.Random(seed), []
    for i in range(count):
        topic, times = list(TOPICS)[i % 3], 12 if i % 8 == 7 else draw.randint(1, 2)
        words = draw.choices(TOPICS[topic].split(), k=3 * times) + draw.choices(FILLERS.split(), k=times)
        rows.append((" ".join(draw.sample(words, len(words))), topic))
    return rows


def table_file(path, header, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_text_files(folder):
    """encoder/model.onnx with its tokenizer, questions/ with topics, and pairs.csv with similarities."""
    (folder / "encoder").mkdir()
    encoder_file(folder / "encoder" / "model.onnx")
    tokenizer_file(folder / "encoder" / "tokenizer.json")
    table_file(folder / "questions" / "train.csv", ["text", "label"], sentences(48))
    table_file(folder / "questions" / "test.csv", ["text", "label"], sentences(18, 1))
    rows = sentences(40, 2)
    pairs = [(a, b, 0.25 + 0.5 * (x == y)) for (a, x), (b, y) in zip(rows, sorted(rows), strict=True)]
    table_file(folder / "pairs.csv", ["first", "second", "score"], pairs)
