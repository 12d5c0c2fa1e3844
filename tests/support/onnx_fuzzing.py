"""The ONNX fixtures, damaged at random: each must be read and written again, or refused."""

import random
from pathlib import Path

import onnx

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.description import describe
from jitkit_converters.onnx.reader import read

FIXTURES = sorted((Path(__file__).parents[2] / "fixtures" / "onnx").glob("*.onnx"))
NUMBERS = [0, 1, -1, 2, 7, 8, 10, 22, 2**31 - 1, -(2**31)]


def change_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        data[chance.randrange(len(data))] = chance.randrange(256)
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.1 else data)


def change_graph(data, chance):
    model = onnx.load_from_string(data)
    node, other = chance.choices(model.graph.node, k=2)
    tensor = chance.choice(model.graph.initializer)
    match chance.randrange(8):
        case 0:
            node.op_type = chance.choice([other.op_type, *(item.name for item in onnx.defs.get_all_schemas())])
        case 1:
            node.input[:] = chance.choices([*node.input, *other.output, tensor.name, ""], k=chance.randrange(5))
        case 2:
            node.output[:] = chance.choices([*node.output, "", "new"], k=chance.randrange(3))
        case 3:
            name = chance.choice([item.name for item in (*node.attribute, *other.attribute)] or ["axis"])
            node.attribute.append(
                onnx.helper.make_attribute(name, chance.choice([*NUMBERS, 0.5, "a", [1, -1], tensor]))
            )
        case 4:
            tensor.dims[:] = chance.choices(NUMBERS, k=chance.randrange(4))
        case 5:
            tensor.data_type = chance.randrange(32)
        case 6:
            model.opset_import[0].version = chance.randrange(32)
        case 7:
            del node.attribute[:]
    return model.SerializeToString()


def try_one(seed, folder):
    """Whether the damaged file was read. Anything but a JitkitError escapes."""
    chance, path = random.Random(seed), folder / "model.onnx"
    source = chance.choice([item for item in FIXTURES if item.stat().st_size < 20_000])
    path.write_bytes(chance.choice([change_bytes, change_graph])(source.read_bytes(), chance))
    try:
        describe(path)
        loaded = read(path)
        loaded.source_file.write(loaded.module, folder / "written.onnx", "record")
    except JitkitError:
        return False
    return True
