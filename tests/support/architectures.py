"""The architectures that the sweeps run, each built with seeded weights and with small example inputs.

    model = ARCHITECTURES["resnet18"].build()
    inputs = ARCHITECTURES["resnet18"].inputs(batch=3)

Those with a `package` need it installed; the others need only torch, and the tests use them.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

VOCABULARY = 50


@dataclass(frozen=True)
class Architecture:
    make: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    package: str | None = None
    tokens: bool = False

    @property
    def available(self):
        return self.package is None or importlib.util.find_spec(self.package) is not None

    def build(self, seed=0):
        """The module in eval mode, with ten outputs, and without stochastic depth or attention dropout."""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model = self.make()
            wake_up(model, self.inputs(8, seed + 100))
        return model.eval()

    def inputs(self, batch=1, seed=0):
        generator = torch.Generator().manual_seed(seed)
        shape = (batch, *self.sample_shape)
        if self.tokens:
            return (torch.randint(VOCABULARY, shape, generator=generator),)
        return (torch.randn(shape, generator=generator),)


@torch.no_grad()
def wake_up(model, inputs):
    """Fresh networks hide faults: heads start at zero, and unit BatchNorm statistics let the signal die out."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-4:
            parameter.normal_(std=0.05)
    norms = {module: module.momentum for module in model.modules() if isinstance(module, nn.BatchNorm2d)}
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(*inputs)
    for norm, momentum in norms.items():
        norm.momentum = momentum
        norm.running_var.mul_(1.1).add_(1e-3)


class SmallResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.BatchNorm2d(8), nn.Hardswish())
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.drop = nn.Dropout(0.25)
        self.fc = nn.Linear(8, 10)

    def forward(self, x):
        x = self.stem(x)
        x = self.pool(x + self.block(x))
        return self.fc(self.drop(x.view(x.size(0), -1)))


class Recurrent(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.rnn = layer(6, 8, num_layers=2, batch_first=True, **options)
        self.fc = nn.Linear(16 if options.get("bidirectional") else 8, 10)

    def forward(self, x):
        states, _ = self.rnn(x)
        return self.fc(states[:, -1])


class TextTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.position = nn.Parameter(torch.randn(1, 7, 16))
        layer = nn.TransformerEncoderLayer(16, 4, 32, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.fc = nn.Linear(16, 10)

    def forward(self, tokens):
        return self.fc(self.encoder(self.embedding(tokens) + self.position).mean(1))


class MeanEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 12, padding_idx=0)
        self.norm = nn.LayerNorm(12)
        self.fc = nn.Linear(12, 10)

    def forward(self, tokens):
        return self.fc(self.norm(self.embedding(tokens).mean(1)).tanh())


class Segmentation(nn.Module):
    """A tracer refuses a dict of outputs, unless told otherwise."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x) -> Tensor:
        return self.net(x)["out"]


def from_torchvision(name, **options):
    import torchvision

    model = torchvision.models.get_model(name, weights=None, num_classes=10, **options)
    for module in model.modules():
        if isinstance(module, torchvision.ops.StochasticDepth):
            module.p = 0.0
    return Segmentation(model) if "weights_backbone" in options else model


def from_timm(name, **options):
    import timm

    return timm.create_model(name, pretrained=False, num_classes=10, **options)


def torchvision_net(name, **options):
    return Architecture(partial(from_torchvision, name, **options), (3, 64, 64), "torchvision")


def timm_net(name, **options):
    return Architecture(partial(from_timm, name, **options), (3, 64, 64), "timm")


ARCHITECTURES = {
    "small_residual": Architecture(SmallResidual, (3, 12, 12)),
    "lstm": Architecture(partial(Recurrent, nn.LSTM, bidirectional=True), (5, 6)),
    "gru": Architecture(partial(Recurrent, nn.GRU), (5, 6)),
    "transformer": Architecture(TextTransformer, (7,), tokens=True),
    "embedding": Architecture(MeanEmbedding, (7,), tokens=True),
    "resnet18": torchvision_net("resnet18"),
    "resnext50": torchvision_net("resnext50_32x4d"),
    "regnet_y": torchvision_net("regnet_y_400mf"),
    "mobilenet_v2": torchvision_net("mobilenet_v2"),
    "mobilenet_v3": torchvision_net("mobilenet_v3_small"),
    "shufflenet_v2": torchvision_net("shufflenet_v2_x0_5"),
    "squeezenet": torchvision_net("squeezenet1_1"),
    "efficientnet_b0": torchvision_net("efficientnet_b0"),
    "densenet121": torchvision_net("densenet121"),
    "convnext_tiny": torchvision_net("convnext_tiny"),
    "vit_b_32": torchvision_net("vit_b_32", image_size=64),
    "swin_t": torchvision_net("swin_t"),
    "lraspp": torchvision_net("lraspp_mobilenet_v3_large", weights_backbone=None),
    "deeplabv3": torchvision_net("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "timm_resnet10t": timm_net("resnet10t"),
    "timm_efficientnet_lite": timm_net("tf_efficientnet_lite0"),
    "timm_ghostnet": timm_net("ghostnet_050"),
    "timm_convnextv2": timm_net("convnextv2_atto"),
    "timm_vit": timm_net("vit_tiny_patch16_224", img_size=64),
    "timm_swin": timm_net("swin_tiny_patch4_window7_224", img_size=64, drop_path_rate=0.0),
    "timm_mobilevit": timm_net("mobilevit_xxs"),
    "timm_poolformer": timm_net("poolformer_s12"),
}
