"""The TorchScript fixtures, damaged at random: each must give a module or a refusal."""

import random
import re
import warnings
import zipfile
from pathlib import Path

from jitkit_converters.errors import JitkitError
from jitkit_converters.torchscript.file.archive import write_archive
from jitkit_converters.torchscript.reader import read

FOLDER = Path(__file__).parents[2] / "fixtures" / "torchscript"
FILES = sorted(path for path in FOLDER.rglob("*.pt*") if path.suffix != ".json" and path.name != "expected.pt")
WORDS = [b"self", b"None", b"torch", b"__class__", b"-1", b"9" * 30, b"(", b"[]", b'"a"', b"CONSTANTS", b"lambda"]


def damaged_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.randrange(len(data) + 1)
        other = chance.randrange(len(data) + 1)
        piece = chance.choice(
            [chance.randbytes(1), bytes([chance.randrange(4)]), b"\xff" * 4, b"", data[other : other + 9]]
        )
        data[at : at + chance.choice([len(piece), len(piece), 1])] = piece
    return bytes(data)


def damaged_words(data, chance):
    words = re.findall(rb"\w+|\s+|.", data) or [b""]
    names = [i for i, word in enumerate(words) if word[:1].isalnum() or word[:1] == b"_"] or [0]
    for _ in range(chance.choice([1, 1, 3])):
        words[chance.choice(names)] = chance.choice([chance.choice(WORDS), words[chance.choice(names)]])
    return b"".join(words)


def damaged_lines(data, chance):
    lines = data.splitlines(keepends=True) or [b""]
    lines[chance.randrange(len(lines))] = chance.choice([b"", chance.choice(lines)])
    return b"".join(lines)


MUTATIONS = {
    "zip": None,
    "pickle": ((".pkl", ".json"), damaged_bytes),
    "words": ((".py", ".json"), damaged_words),
    "lines": ((".py",), damaged_lines),
    "entries": (("",), lambda data, chance: chance.choice([None, b"", data[: len(data) // 2]])),
}


def mutate(source, target, mutation, chance):
    if MUTATIONS[mutation] is None:
        target.write_bytes(damaged_bytes(source.read_bytes(), chance))
        return
    suffixes, damage = MUTATIONS[mutation]
    with zipfile.ZipFile(source) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    candidates = [name for name in entries if name.endswith(suffixes)]
    (victim,) = chance.choices(candidates, [len(entries[name]) + 1 for name in candidates])
    entries[victim] = damage(entries[victim], chance)
    write_archive(target, "m", [(name, data) for name, data in entries.items() if data is not None])


def attempt(seed, mutation, folder):
    chance = random.Random(f"{mutation} {seed}")
    mutate(chance.choice(FILES), folder / "damaged.pt", mutation, chance)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = read(folder / "damaged.pt")
            loaded.source_file.write(loaded.module, folder / "written.pt", None)
    except JitkitError as refusal:
        assert str(refusal).replace("\n", "").isprintable(), "the message has control characters"
        return "refused"
    return "loaded"
