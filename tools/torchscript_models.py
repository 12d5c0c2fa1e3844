"""The modules behind fixtures/torchscript. Each shows one part of the language, or one thing that a trace fixes."""

import enum
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Mode(enum.Enum):
    SUM = "sum"
    MEAN = "mean"


class Scores(NamedTuple):
    best: Tensor
    count: int


class Tally:
    def __init__(self, start: int):
        self.total = start

    def add(self, amount: int) -> int:
        self.total += amount
        return self.total

    def __lt__(self, other: "Tally") -> bool:
        return self.total < other.total


class Step(nn.Module):
    """The generator declares this an interface."""

    def forward(self, input: Tensor) -> Tensor:
        pass


def scaled(x: Tensor, factor: float = 2.0) -> Tensor:
    return x * factor


def shift_input(module, input: tuple[Tensor]) -> tuple[Tensor]:
    return (input[0] + 1,)


def double_output(module, input: tuple[Tensor], output: Tensor):
    return output * 2


class Language(nn.Module):
    last: Scores
    history: list[int]

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.steps = nn.ModuleList([nn.ReLU(), nn.Tanh()])
        self.named = nn.ModuleDict({"lambda": nn.Tanh(), "from": nn.Softsign(), "a b": nn.ELU()})
        self.named["from"].register_forward_pre_hook(shift_input)
        self.register_forward_hook(double_output)
        self.mode = Mode.MEAN
        self.last = Scores(torch.ones(1), 2)
        self.labels = {"cat": 0, "chien é": 1}
        self.history = []
        self.tally = Tally(5)
        self.mask = torch.tensor([1.0, 0.0, 1.0, 1.0])

    def forward(self, x: Tensor):
        for layer in self.layers:
            x = layer(x)
        for step in self.named.values():
            x = step(x)
        return x * self.mask

    @torch.jit.export
    def control_flow(self, x: Tensor, limit: int | None = None):
        if limit is None:
            return x
        turns = 0
        while True:
            turns += 1
            if turns % 2 == 0:
                continue
            x = x * 2
            if turns >= limit:
                break
        for i in range(9, 0, -3):
            x = x + i
        return x

    @torch.jit.export
    def containers(self, sizes: list[int]):
        squares = [size * size for size in sizes]
        squares += [7]
        squares.insert(0, squares.pop())
        squares.sort(reverse=True)
        del squares[1]
        table = {str(size): size for size in sizes}
        table["extra"] = len(table)
        del table["3"]
        found = [value in squares or key.startswith("ex") for key, value in table.items()]
        return (
            squares[::-1],
            sorted(table.keys()),
            found,
            table.get("none", -1),
            max(sizes),
            squares.index(4),
            sum(sizes),
        )

    @torch.jit.export
    def text(self, words: str, separator: str = "é"):
        parts = words.strip().upper().split(" ")
        return separator.join(parts), f"{len(parts)} of {words[1:3]}", words.find("c"), self.labels["chien é"]

    @torch.jit.export
    def numbers(self, a: int, b: float):
        rounded = (math.floor(b), math.ceil(b), int(b), abs(a), min(a, 2))
        return a // 2, a % 3, a / 2, b**2, b // 2, math.sqrt(abs(b)), a << 2, a & 6, rounded, b > -float("inf")

    @torch.jit.export
    def objects(self, x: Tensor) -> Scores:
        tallies = sorted([Tally(3), Tally(1)])
        pooled = x.mean(0) if self.mode == Mode.MEAN else x.sum(0)
        return Scores(pooled + self.last.best, tallies[0].add(len(self.mode.name + self.mode.value)) + self.last.count)

    @torch.jit.export
    def by_type(self, value: int | list[int] | None) -> int:
        if isinstance(value, int):
            return value
        return -1 if value is None else len(value)

    @torch.jit.export
    def chosen(self, x: Tensor, index: int):
        step: Step = self.steps[index]
        return step.forward(x)

    @torch.jit.export
    def forked(self, x: Tensor):
        future = torch.jit.fork(scaled, x, 3.0)
        with torch.no_grad():
            y = scaled(x)
        return torch.jit.wait(future) + y

    @torch.jit.export
    def tensors(self, x: Tensor):
        y = x.clone()
        y[:, 1] = 5.0
        y[y < 0] = 0.0
        picked: list[int] = y.argmax(1).tolist()
        grown = F.interpolate(y[None, None], scale_factor=2.0, mode="bilinear")
        padded = F.pad(y.T, [1, 0]).to(torch.float64)
        return y[..., ::2], picked, grown, padded, torch.tensor([[1, 2]]), torch.einsum("ab,cb->ac", x, y), x.max(1)[0]

    @torch.jit.export
    def remember(self, value: int) -> int:
        self.history.append(value)
        return sum(self.history) + self.tally.add(1)

    @torch.jit.export
    def insist(self, value: int) -> int:
        assert value != 1, "one is not allowed"
        if value < 0:
            raise ValueError(f"{value} is negative")
        return value


class Restored(nn.Module):
    """Its file holds the transposed weight, and a scale that only `__setstate__` knows how to use."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3))
        self.scale = 3.0

    @torch.jit.export
    def __getstate__(self):
        return self.weight.t().contiguous(), self.scale / 2, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[Tensor, float, bool]):
        self.weight = state[0].t()
        self.scale = state[1] * 2
        self.training = state[2]

    def forward(self, x):
        return x @ self.weight * self.scale


class Stateful(nn.Module):
    previous: Tensor | None

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.previous = None

    def forward(self, x):
        previous = self.previous
        y = self.fc(x) if previous is None else self.fc(x + previous.mean(0))
        self.previous = y
        return y


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(6, 4)
        self.act = nn.Tanh()
        self.fc = nn.Linear(4, 6, bias=False)
        self.fc.weight = self.embedding.weight

    def forward(self, tokens):
        return self.fc(self.act(self.act(self.embedding(tokens))))


class Views(nn.Module):
    """Its parameters lie in one storage, as those of an LSTM do after cuDNN."""

    def __init__(self):
        super().__init__()
        flat = torch.randn(20)
        self.weight, self.bias = nn.Parameter(flat[2:14].view(4, 3).t()), nn.Parameter(flat[15:18])
        self.register_buffer("spread", torch.tensor([0.5]).expand(3))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) * self.spread


class FixedView(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(8, 3)

    def forward(self, x):
        return self.fc(self.norm(self.conv(x)).view(len(x), -1)).view(-1, 3)


class FixedLoop(FixedView):
    def forward(self, x):
        return torch.stack([self.fc(sample.flatten()) for sample in self.norm(self.conv(x))])


class SizeArithmetic(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 3)

    def forward(self, x):
        rows = x.size(0) * x.size(1) // 2
        halves = self.fc(x.reshape(rows, 2)) * x.size(1) ** -0.5
        return halves.view(x.size(0), -1) + torch.arange(x.size(0))[:, None] * 0, x.size(0)


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.shift = torch.tensor([1.0, 2.0, 3.0, 4.0])

    def forward(self, x):
        return self.fc((x + self.shift.to(x.device)).to(self.fc.weight.dtype) + torch.ones(4, dtype=x.dtype))


class Labelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.fc = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x) -> dict[str, Tensor]:
        features = self.embed(x)
        return {"logits": self.fc(features), "features": features}

    @torch.jit.export
    def embed(self, x):
        return self.body(x).relu()


class Preprocessing(nn.Module):
    """Frozen, its mean and its mask are constants just as its weights are."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.tensor([2.0, 3.0, 4.0, 5.0]))
        self.register_buffer("mask", torch.tensor([0.0, -math.inf, 0.0]))
        self.position = nn.Parameter(torch.randn(3))
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return (self.fc(x * self.gain) + self.position + self.mask).softmax(-1)


class Quantizable(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantize, self.dequantize = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
        self.conv, self.relu, self.second = nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1)
        self.sum = torch.ao.nn.quantized.FloatFunctional()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        x = F.max_pool2d(self.relu(self.conv(self.quantize(x))), 2)
        x = F.adaptive_avg_pool2d(self.sum.add(x, self.second(x)), 1)
        return self.dequantize(self.fc(x.flatten(1)))
