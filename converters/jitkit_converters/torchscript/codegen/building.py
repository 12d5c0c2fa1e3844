"""The stored object tree as live modules."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jitkit_converters.torch_compat import own_buffers, own_modules, own_parameters
from jitkit_converters.torchscript.codegen.objects import ScriptModule, as_parameter, assign, call, python_name
from jitkit_converters.torchscript.codegen.stock import make_stock
from jitkit_converters.torchscript.file import packed
from jitkit_converters.torchscript.file.contents import Contents
from jitkit_converters.torchscript.file.faults import Fault
from jitkit_converters.torchscript.file.stored import COMPOUNDS, Reduced, StoredObject, StoredTensor, untagged
from jitkit_converters.torchscript.file.syntax import Class, dotted
from jitkit_converters.torchscript.ops.dtypes import HALVES
from jitkit_converters.torchscript.passes.constants import ConstantPlan

SCALARS = {type(None), bool, int, float, complex, str}


class Layer(nn.Module):
    """The constants that one operator of a frozen file uses as weights."""


def is_number(constant: Any) -> bool:
    """Whether a constant is a Python number that the tracer wrapped in a tensor."""
    return (
        type(constant) is StoredTensor and not constant.shape and constant.storage.dtype in (torch.int64, torch.float64)
    )


class Builder:
    def __init__(self, contents: Contents, storages: dict[str, Tensor], plan: ConstantPlan, dtype: torch.dtype) -> None:
        self.contents, self.storages, self.plan, self.dtype = contents, storages, plan, dtype
        self.classes: Mapping[str, Any] = {}
        weights = [contents.constants[index] for index, name in plan.names.items() if len(name) == 2]
        self._parameter_places = {tensor.place for tensor in (*contents.parameters, *weights)}
        self._built: dict[Any, Any] = {}
        self._stock_classes: dict[type, type] = {}

    def value(self, stored: Any, owner: ScriptModule | None = None) -> Any:
        """One stored value is one object, wherever it occurs. `owner` is the module that it lies in."""
        if type(stored) not in COMPOUNDS:
            if type(stored) not in SCALARS:
                raise Fault("a pickle has a storage or a class in place of a value")
            return stored
        key = stored.place if type(stored) is StoredTensor and not stored.quantizer else id(stored)
        if key not in self._built:
            self._built[key] = self._make(stored, owner)
        return self._built[key]

    def _make(self, stored: Any, owner: ScriptModule | None) -> Any:
        match stored:
            case StoredTensor():
                return self._tensor(stored)
            case StoredObject():
                return self._object(stored, owner)
            case dict():
                return {self.value(key): self.value(item, owner) for key, item in stored.items()}
            case list() | tuple():
                return type(stored)([self.value(item, owner) for item in stored])
            case Reduced(function=("torch", "device")):
                return torch.device("cpu")
        if (items := untagged(stored)) is not stored:
            return self.value(items, owner)
        source = self.contents.program.classes.get(str(stored.function))
        if source is None or source.kind != "enum":
            raise Fault(f"a pickle calls {stored.function} where a value belongs")
        return self.classes[source.qualname](stored.arguments)

    def _tensor(self, stored: StoredTensor) -> Tensor:
        tensor = stored.view(self.storages[stored.storage.entry])
        if stored.quantizer:
            return packed.dequantized(tensor, (None, *map(self.value, stored.quantizer[1:])))
        if tensor.dtype in HALVES:
            tensor = tensor.float()
        if 0 in stored.strides:
            tensor = tensor.contiguous()
        if stored.place in self.plan.fixed and stored.place in self._parameter_places:
            return nn.Parameter(tensor, requires_grad=False)
        return as_parameter(tensor) if stored.place in self._parameter_places else tensor

    def _object(self, stored: StoredObject, owner: ScriptModule | None) -> Any:
        if kind := packed.custom_class(stored):
            return packed.restore(kind, self.value(stored.state, owner))
        source = self.contents.class_of(stored)
        if source.kind == "module":
            live = owner = self._empty_module(source)
        elif source.kind == "object" and owner is not None:
            live = self.classes[source.qualname](owner)
        else:
            raise Fault(f"a pickle makes an object of {source.name}, which cannot be one there")
        if "__setstate__" in source.methods:
            with torch.no_grad():
                call(live, "__setstate__", self.value(stored.state, owner))
        else:
            self._fill(live, source, stored.state, owner)
        if isinstance(live, ScriptModule):
            live.training = False
            _keep_parameter_lists_by_name(live)
            make_stock(live, source, self._stock_classes)
        return live

    def _empty_module(self, source: Class) -> ScriptModule:
        module: ScriptModule = self.classes[source.qualname](self.dtype)
        own_parameters(module).update(dict.fromkeys(map(python_name, source.parameters)))
        others = {*source.parameters, "training"}
        buffers = [name for name in source.buffers if name not in others]
        own_buffers(module).update(dict.fromkeys(map(python_name, buffers)))
        for index in sorted(self.plan.users[source.qualname]):
            self._give_constant(module, index)
        return module

    def _give_constant(self, module: ScriptModule, index: int) -> None:
        stored, name = self.contents.constants[index], self.plan.names.get(index)
        if name is None:
            if not is_number(stored):
                module._jitkit_constants[index] = self.value(stored, module)
        elif len(name) == 1:
            own_modules(module)[name[0]] = self.value(stored)
        else:
            layer = own_modules(module).get(name[0]) or Layer().eval()
            layer.register_parameter(name[1], self.value(stored))
            own_modules(module)[name[0]] = layer

    def _fill(self, live: Any, source: Class, state: Any, owner: ScriptModule) -> None:
        if type(state) is not dict or state.keys() != source.attributes.keys():
            raise Fault(f"an object of {source.name} has other attributes than its class declares")
        tensors = {*source.parameters, *source.buffers} - {"training"}
        for name, stored in state.items():
            if name in tensors and not (stored is None or type(stored) is StoredTensor):
                raise Fault(f"the parameter or buffer {name} of {source.name} is no tensor")
            value = self.value(stored, owner)
            if type(value) is tuple and (kind := self.classes.get(dotted(source.attributes[name]) or "")):
                value = kind._make(value)
            assign(live, name, value)


def _keep_parameter_lists_by_name(module: ScriptModule) -> None:
    names = {id(parameter): name for name, parameter in own_parameters(module).items() if parameter is not None}
    for field in module._plain_fields() if names else ():
        value = vars(module)[field]
        if type(value) is list and value and all(id(item) in names for item in value):
            module._jitkit_parameter_lists[field] = [names[id(item)] for item in vars(module).pop(field)]
