import textwrap
import zipfile

import pytest
import torch

from jitkit_converters.torchscript.file.archive import write_archive
from jitkit_converters.torchscript.file.pickling import NewStorages, dumps, raw_bytes
from jitkit_converters.torchscript.file.stored import Global, StoredObject


@pytest.fixture(scope="session")
def archives(fixtures):
    return fixtures / "torchscript"


@pytest.fixture(scope="session")
def expected(archives):
    return torch.load(archives / "expected.pt")


@pytest.fixture(scope="session")
def inputs_of(expected):
    """The arguments of a fixture's first recorded call."""
    return lambda name: tuple(expected["calls"][name][0][1])


@pytest.fixture(scope="session")
def entries_of():
    def entries(path):
        with zipfile.ZipFile(path) as archive:
            return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}

    return entries


@pytest.fixture
def altered(archives, entries_of, tmp_path):
    """A copy of a fixture with some entries replaced, or removed where they are None."""

    def alter(name, changes):
        entries = entries_of(archives / name) | changes
        write_archive(tmp_path / name, "m", [(entry, data) for entry, data in entries.items() if data is not None])
        return tmp_path / name

    return alter


@pytest.fixture
def crafted(tmp_path):
    """An archive of one module, whose `forward(self, x)` has the given body."""

    def craft(body, *, members="", parameters=None, attributes=None, after="", version=10, training=False):
        storages = NewStorages("data")
        parameters, attributes = parameters or {}, attributes or {}
        state = {name: storages.add(tensor, True) for name, tensor in parameters.items()} | attributes
        declarations = [f"__annotations__[{name!r}] = Any" for name in state]
        lines = [f"__parameters__ = {list(parameters)}", "__buffers__ = []", "training : bool", *declarations, members]
        lines += ["def forward(self, x: Tensor) -> Tensor:", textwrap.indent(body, "  ")]
        code = "class Net(Module):\n" + textwrap.indent("\n".join(lines), "  ") + "\n" + after
        entries = {
            "version": str(version).encode(),
            "code/__torch__.py": code.encode(),
            "data.pkl": dumps(StoredObject(Global("__torch__", "Net"), {"training": training, **state})),
            "constants.pkl": dumps(()),
            **{name: raw_bytes(tensor) for name, tensor in storages.tensors.items()},
        }
        write_archive(tmp_path / "crafted.pt", "crafted", entries.items())
        return tmp_path / "crafted.pt"

    return craft


@pytest.fixture(scope="session")
def tune():
    """A few steps that move every weight; the model is in eval mode afterwards."""

    def run(model, inputs, lr=0.02):
        optimizer = torch.optim.Adam(model.parameters(), lr)
        for _ in range(3):
            optimizer.zero_grad()
            output = torch.utils._pytree.tree_leaves(model.train()(*inputs))[0].float()
            (output - torch.linspace(0, 1, output.numel()).view_as(output)).square().sum().backward()
            optimizer.step()
        return model.eval()

    return run
