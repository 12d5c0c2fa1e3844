"""A module as readable PyTorch source, with its weights in a safetensors file beside it."""

from __future__ import annotations

import re
from pathlib import Path

from jitkit_converters import weights
from jitkit_converters.export.listing import listing
from jitkit_converters.export.program import Capture
from jitkit_converters.protocol import Finding
from jitkit_converters.source import idioms
from jitkit_converters.source.attention import use_stock_attention
from jitkit_converters.source.classes import class_lines
from jitkit_converters.source.layers import use_stock_layers
from jitkit_converters.source.publishing import WEIGHTS
from jitkit_converters.source.scopes import split_into_calls
from jitkit_converters.source.tree import module_tree

_HEADER = '"""A PyTorch model. `load()` gives it in eval mode, with the weights that lie beside this file."""'
_IMPORTS = {
    r"\bmath\.": "import math",
    r"\bOrderedDict\(": "from collections import OrderedDict",
    r"\bPath\(": "from pathlib import Path\n",
    r"(?<![\w.])torch\.": "import torch",
    r"(?<![\w.])F\.": "import torch.nn.functional as F",
    r"\bload_file\(": "from safetensors.torch import load_file",
    r"\bnn\.": "from torch import nn",
}


def write(capture: Capture, path: Path, metadata: str | None, *, keep_names: bool = True) -> list[Finding]:
    """Without `keep_names`, a name such as `onnx::Conv_12` becomes an identifier."""
    code = listing(capture)
    idioms.simplify(code)
    root = module_tree(capture.module, code, keep_names)
    use_stock_attention(code.graph)
    use_stock_layers(code.graph, root)
    lines, name = class_lines(root, split_into_calls(code.graph, root, capture.axis_names()))
    stored = {held.key: held for part in root.walk() for held in part.tensors.values() if not held.is_literal}
    lines += _loader(name, [key for key, held in stored.items() if held.role == "constant"])
    body = "\n".join(lines)
    imports = [line for pattern, line in _IMPORTS.items() if re.search(pattern, body)]
    path.write_text("\n".join([_HEADER, "", *imports, "", "", body, ""]), encoding="utf-8")
    weights.write({key: held.tensor for key, held in stored.items()}, path.with_suffix(".safetensors"), metadata)
    return list(code.findings)


def _loader(name: str, constants: list[str]) -> list[str]:
    lines = [
        f"def load(path={WEIGHTS}):",
        f"    model = {name}()",
        "    weights = load_file(path)",
    ]
    if constants:
        lines += [
            "    for name, buffer in model.named_buffers():",
            "        if name in weights and name not in model.state_dict():",
            "            buffer.copy_(weights.pop(name))",
        ]
    return [*lines, "    model.load_state_dict(weights)", "    return model.eval()"]
