"""A line such as "input 1x28x28, conv 8 5 stride 2, relu" as a list of layers with their settings."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jitkit_converters.errors import JitkitError

MAX_LAYERS = 5000

PRESETS = {
    "mlp": "input 1x28x28, flatten, dense 256, relu, dense 128, relu, dense 10",
    "lenet": "input 1x28x28, conv 6 5 padding 2, relu, maxpool 2, conv 16 5, relu, maxpool 2, flatten, "
    "dense 120, relu, dense 84, relu, dense 10",
}
ACTIVATIONS = ("relu", "relu6", "elu", "gelu", "silu", "hardswish", "softplus", "sigmoid", "tanh")
SETTINGS: dict[str, dict[str, str | None]] = {
    "input": {"shape": None},
    "flatten": {},
    "dense": {"units": None},
    "conv": {"channels": None, "kernel": "3", "stride": "1", "padding": "0"},
    "maxpool": {"kernel": "2", "stride": "kernel", "padding": "0"},
    "avgpool": {"kernel": "2", "stride": "kernel", "padding": "0"},
    "globalpool": {},
    "batchnorm": {},
    "dropout": {"rate": "0.5"},
    "lstm": {"units": None},
    "leakyrelu": {"slope": "0.01"},
    **{name: {} for name in (*ACTIVATIONS, "softmax", "logsoftmax")},
}
"""Each layer's settings in order, with their defaults; None marks one that must be given."""

_OTHER_NAMES = {
    **dict.fromkeys(("linear", "fc"), "dense"),
    **dict.fromkeys(("conv2d", "convolution"), "conv"),
    **dict.fromkeys(("pool", "maxpool2d"), "maxpool"),
    **dict.fromkeys(("bn", "batchnorm1d", "batchnorm2d"), "batchnorm"),
    "avgpool2d": "avgpool",
    "globalavgpool": "globalpool",
    "swish": "silu",
}


@dataclass(frozen=True)
class Layer:
    position: int
    text: str
    kind: str
    settings: Mapping[str, str]

    def mistake(self, reason: str) -> JitkitError:
        return JitkitError(f"Layer {self.position} ({self.text!r:.80}) {reason}")

    def sizes(self, name: str, most: int, least: int = 1) -> tuple[int, ...]:
        """A setting such as 5 or 3x28x28, of up to `most` whole numbers."""
        parts = self.settings[name].split("x")
        if len(parts) > most or not all(re.fullmatch(r"[0-9]{1,9}", part) and int(part) >= least for part in parts):
            several = f", or up to {most} joined by x" if most > 1 else ""
            raise self.mistake(f"needs a whole number from {least} as its {name}{several}.")
        return tuple(map(int, parts))

    def pair(self, name: str, least: int = 1) -> tuple[int, int]:
        sizes = self.sizes(name, 2, least)
        return sizes[0], sizes[-1]

    def share(self, name: str) -> float:
        text = self.settings[name]
        if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e-[0-9]+)?", text) or float(text) >= 1:
            raise self.mistake(f"needs a number from 0 to below 1 as its {name}.")
        return float(text)


def parse(layers: str | Sequence[str]) -> list[Layer]:
    if not isinstance(layers, Sequence) or not all(isinstance(layer, str) for layer in layers):
        raise JitkitError('Give each layer as text, as in ["input 784", "dense 10"].')
    line = (layers if isinstance(layers, str) else ",".join(layers)).lower()
    texts = [" ".join(text.split()) for text in re.split(r"[,;\n]", line) if text.strip()]
    if texts and texts[0] in PRESETS:
        texts[:1] = PRESETS[texts[0]].split(", ")
    if len(texts) > MAX_LAYERS:
        raise JitkitError(f"The list has {len(texts):,} layers, and the limit is {MAX_LAYERS:,}.")
    parsed = [_layer(position, text) for position, text in enumerate(texts, 1)]
    if len(parsed) < 2 or parsed[0].kind != "input":
        raise JitkitError(
            'Start with the shape of one sample and add layers, as in "input 1x28x28, flatten, dense 10", '
            f"or name a preset: {', '.join(PRESETS)}."
        )
    return parsed


def _layer(position: int, text: str) -> Layer:
    word, *words = re.sub(r"(?<=\d) ?[x\u00d7*] ?(?=\d)", "x", text).replace("=", " ").split() or [text]
    plain = word.replace("_", "").replace("-", "")
    kind = _OTHER_NAMES.get(plain, plain)
    settings: dict[str, str] = {}
    layer = Layer(position, text, kind, settings)
    if kind not in SETTINGS:
        close = difflib.get_close_matches(plain[:40], [*SETTINGS, *PRESETS], 1)
        guess = f" Did you mean {close[0]}?" if close and close[0] != plain else ""
        raise layer.mistake(f"is unknown.{guess} The layers are {', '.join(SETTINGS)}.")
    known = SETTINGS[kind]
    usage = f"Write: {' '.join([kind, *(name.upper() if known[name] is None else f'[{name} N]' for name in known)])}"
    while words:
        named = words[0] in known and len(words) > 1
        name = words.pop(0) if named else next((name for name in known if name not in settings), None)
        if name is None or name in settings or (words[0].isalpha() and words[0] != "same"):
            raise layer.mistake(f"has no use for {words[0]!r:.40}. Commas go between layers. {usage}")
        settings[name] = words.pop(0)
    for name, default in known.items():
        if name not in settings:
            if default is None:
                raise layer.mistake(f"lacks its {name}. {usage}")
            settings[name] = settings.get(default, default)
    return layer
