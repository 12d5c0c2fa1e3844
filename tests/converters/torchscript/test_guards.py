import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jitkit_converters.errors import JitkitError, UnsupportedError
from jitkit_converters.torchscript.file import limits
from jitkit_converters.torchscript.file.faults import Fault
from jitkit_converters.torchscript.file.pickling import dumps
from jitkit_converters.torchscript.file.stored import Storage, StoredTensor
from jitkit_converters.torchscript.file.unpickling import unpickle
from jitkit_converters.torchscript.reader import read
from tests.support import torchscript_fuzzing

NAME = "small_residual_traced.pt"
ONE_FLOAT = Storage("constants", "0", "FloatStorage", 1)
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    "body",
    [
        "import os",
        "return open('file')",
        "return __import__('os')",
        "return eval('1')",
        "return torch",
        "open = open\nreturn open('file')",
        "return torch.ops",
        "return lambda: 1",
        "return [y for y in x]",
        "return f'{x}'",
        "return getattr(x, torch.add('a', 'b'))",
        "y = torch.relu\nreturn y(x)",
        "self = x\nreturn x",
        "global y",
        "class A: pass",
        "return torch.relu(*x)",
        "return torch.relu(**x)",
        "return x[0](x)",
        "return torch.hub.list('a')",
    ],
)
def test_construct_that_torch_never_writes_is_refused(body, crafted):
    with pytest.raises(JitkitError, match=r"crafted\.pt holds something that no TorchScript archive needs: line \d+"):
        read(crafted(body))


@pytest.mark.parametrize(
    "body",
    [
        "return x.__class__",
        "return self.__class__",
        "return self.forward",
        "return self._parameters",
        "return getattr(self, '__dict__')",
        "return (x).numpy()",
        "return (self).register_buffer('a', x)",
        "return (self.weight).numpy()",
        "x.grad = x",
        "self.forward = x",
    ],
)
def test_no_attribute_leads_into_python(body, crafted):
    # Declaring the name in a class must not open it on other values.
    model = read(crafted(body, parameters={"weight": torch.ones(1)}, attributes={"numpy": 1, "grad": 2})).module
    with pytest.raises(AttributeError, match="has no stored"):
        model(torch.ones(1))


@pytest.mark.parametrize(
    "body",
    [
        "def inner():\n  abs = 1\nreturn (abs).forward(x)",
        "def inner():\n  for abs in range(1):\n    pass\nreturn (abs).forward(x)",
        "def inner():\n  def abs():\n    pass\nreturn fork(abs, x)",
    ],
)
def test_name_that_only_a_closure_sets_is_no_builtin_outside_it(body, crafted):
    with pytest.raises(NameError):
        read(crafted(body)).module(-3)


@pytest.mark.parametrize("default", ["abs", "[abs]", "annotate(Any, abs)"])
def test_default_cannot_name_a_builtin(default, crafted):
    with pytest.raises(JitkitError, match="no TorchScript archive needs"):
        read(crafted("return x", members=f"def other(self, abs={default}):\n  return abs"))


def test_setstate_that_reads_an_unset_variable_is_refused(crafted):
    with pytest.raises(JitkitError, match="is damaged"):
        read(crafted("return x", members="def __setstate__(self, state):\n  y = y"))


def test_format_string_reads_no_attribute(crafted):
    assert read(crafted('return torch.format("{0.__class__} {}", 1)')).module(None) == "{0.__class__} 1"


@pytest.mark.parametrize(
    "call",
    [
        "torch.from_file('a')",
        "torch.save(x, 'a')",
        "ops.prim.PythonOp(x)",
        "ops.image.write_file('a', x)",
        "ops.c10d.barrier(x)",
        "ops.debugprims.load_tensor('a')",
        "ops.load_library.__call__('a')",
        "ops.aten.__class__('a')",
    ],
)
def test_operator_that_reaches_outside_is_refused(call, crafted):
    with pytest.raises(UnsupportedError, match="cannot run"):
        read(crafted(f"return {call}"))


def test_pickle_that_asks_for_python_is_refused_and_not_run(altered, tmp_path):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(JitkitError, match=r"a pickle asks for _?io\.open"):
        read(altered(NAME, {"data.pkl": pickle.dumps(Maker(), 2)}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "name", ["a') or print('b", "{owner}", "x\n  y", "__class__", "_modules", "é\x1b[2J", "a.b", "to"]
)
def test_name_from_a_file_stays_a_name(name, crafted, capsys):
    loaded = read(crafted(f"return torch.add(getattr(self, {name!r}), x)", parameters={name: torch.ones(1)}))
    assert loaded.module.to("cpu")(2).item() == 3
    assert len(list(loaded.module.parameters())) == 1
    assert loaded.source_file.code(loaded.module).isascii()
    assert capsys.readouterr().out == ""


def test_text_from_a_file_holds_no_escape_codes(crafted, capsys):
    read(crafted('print("a\\x1b[2J", 2.)\nreturn x')).module(None)
    assert capsys.readouterr().out == "a\\x1b[2J 2.\n"


def test_flipped_weight_byte_is_found(archives, altered, entries_of):
    path = altered(NAME, {})
    data = bytearray(path.read_bytes())
    data[data.index(entries_of(path)["data/0"]) + 5] ^= 1
    path.write_bytes(data)
    with pytest.raises(JitkitError, match="checksum of its entry data/0 is wrong"):
        read(path)


def test_checksums_that_are_all_zero_are_accepted(archives, entries_of, tmp_path):
    with zipfile.ZipFile(tmp_path / "zero.pt", "w") as archive:
        for name, data in entries_of(archives / NAME).items():
            archive.writestr(f"m/{name}", data)
            archive.getinfo(f"m/{name}").CRC = 0
    assert read(tmp_path / "zero.pt").module.fc.weight.shape == (10, 8)


def test_truncated_file_is_called_so(archives, tmp_path):
    (tmp_path / "short.pt").write_bytes((archives / NAME).read_bytes()[:4000])
    with pytest.raises(JitkitError, match=r"short\.pt is damaged: .* cut short"):
        read(tmp_path / "short.pt")


def nested(depth, width=1):
    value = ()
    for _ in range(depth):
        value = (value,) * width
    return value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data/0": None}, "entry data/0 is missing"),
        ({"data/0": b"1234"}, "entry data/0 has 4 of 864 bytes"),
        ({"version": b"99"}, "newer than this jitkit"),
        ({"version": None}, "version entry is missing"),
        ({"data.pkl": b"\x80\x02("}, "cut short or malformed"),
        ({"byteorder": b"big"}, "big-endian"),
        ({"code/__torch__/tools/architectures.py": b"class ("}, "cannot be parsed"),
        ({"code/__torch__/tools/architectures.py": None}, "code of its class .* is missing"),
        ({"code/more.py": b"import os"}, "has `import os`"),
        ({"code/more.py": b"def f():\n  return " + b"(" * 500 + b")" * 500}, "cannot be parsed"),
        ({"code/more.py": b"def f(x):\n  return x" + b".a" * 5000}, "nested too deeply"),
        ({"constants.pkl": dumps(nested(130))}, "nested more than"),
        ({"constants.pkl": b"\x80\x02]q\x00h\x00a\x85."}, "contains itself"),
        ({"constants.pkl": dumps(nested(40, width=2))}, "unfolds to more than"),
        (
            {"constants.pkl": dumps((StoredTensor(ONE_FLOAT, 0, (2,), (1,)),))},
            "reaches beyond",
        ),
        (
            {"constants.pkl": dumps((StoredTensor(ONE_FLOAT, 0, (1 << 40,), (0,)),)), "constants/0": bytes(4)},
            "declares",
        ),
    ],
)
def test_damage_is_named(changes, message, altered):
    with pytest.raises(JitkitError, match=message):
        read(altered(NAME, changes))


@pytest.mark.parametrize(
    ("lowered", "message"),
    [
        ({"ENTRIES": 5}, "entries, and the limit is 5"),
        ({"CODE_BYTES": 100}, "its code has"),
        ({"PICKLE_BYTES": 100}, "a pickle has"),
        ({"OBJECTS": 3}, "3 objects"),
        ({"FREE_EXPANSION_BYTES": 100, "EXPANSION_RATIO": 1}, "unpacks to"),
    ],
)
def test_each_limit_refuses(lowered, message, archives, monkeypatch):
    for name, value in lowered.items():
        monkeypatch.setattr(limits, name, value)
    with pytest.raises(JitkitError, match=f"beyond jitkit's limits: .*{message}"):
        read(archives / NAME)


@pytest.mark.parametrize(
    ("method", "after"), [("__setstate__", ""), ("attribute", "def other(self, y=(1).a):\n  return y")]
)
def test_endless_code_that_runs_while_loading_is_stopped(method, after, crafted, monkeypatch):
    monkeypatch.setattr(limits, "RESTORE_STEPS", 1000)
    with pytest.raises(JitkitError, match="more than 1,000 steps"):
        read(crafted("return x", members=f"def {method}(self, state):\n  while True:\n    pass\n{after}"))


def test_twenty_thousand_operators_need_no_recursion(crafted):
    body = "_0 = x\n" + "".join(f"_{i + 1} = torch.add(_{i}, 1)\n" for i in range(20_000)) + "return _20000"
    assert read(crafted(body)).module(0) == 20_000


scalars = st.none() | st.booleans() | st.integers(-(1 << 63), (1 << 63) - 1) | st.floats(allow_nan=False) | st.text()
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner)
)


@seeded
@given(values)
def test_pickles_agree_with_pythons_in_both_directions(value):
    assert repr(pickle.loads(dumps(value))) == repr(unpickle(pickle.dumps(value, 2), "data")) == repr(value)


@seeded
@given(
    st.lists(
        st.sampled_from(
            [bytes([code]) for code in b"N(t)]ae}su\x85\x86\x81bRQ."] + [b"q\x00", b"h\x00", b"c__torch__\nA\n"]
        )
    )
)
def test_any_run_of_instructions_gives_a_value_that_survives_writing_or_a_fault(pieces):
    try:
        value = unpickle(b"".join(pieces) + b".", "data")
    except Fault as fault:
        assert "pickle" in str(fault)
    else:
        assert dumps(unpickle(dumps(value), "data")) == dumps(value)


@pytest.mark.parametrize("mutation", torchscript_fuzzing.MUTATIONS)
def test_mutated_archive_gives_a_module_or_a_refusal(mutation, tmp_path):
    outcomes = [torchscript_fuzzing.attempt(seed, mutation, tmp_path) for seed in range(30)]
    assert set(outcomes) <= {"loaded", "refused"}
    assert "refused" in outcomes
