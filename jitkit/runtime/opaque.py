"""A file that only its format's own runtime can run, such as a forest, as a module with no parameters."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

from jitkit.core.state import state_of
from jitkit.runtime.adoption import adopt
from jitkit.runtime.sessions import SessionForward
from jitkit_converters.protocol import Format, Loaded, ValueSpec


class Opaque(nn.Module):
    session: SessionForward

    def forward(self, *inputs: Any) -> Any:
        return self.session(*inputs)


def opaque_model(path: Path, format: Format) -> Opaque:
    """It can be measured and compared, but neither trained nor saved."""
    described, model = format.describe(path), Opaque()
    signature = replace(described.signature, inputs=tuple(map(_as_fed, described.signature.inputs)))
    source: Any = SimpleNamespace(format=format.name)
    adopt(Loaded(model, signature, source, extra_files=described.metadata), path)
    model.session = SessionForward(path, state_of(model))
    return model.eval()


def _as_fed(spec: ValueSpec) -> ValueSpec:
    """Of the element types that runtimes take, torch lacks only strings."""
    return replace(spec, kind="other") if spec.dtype is None else spec
