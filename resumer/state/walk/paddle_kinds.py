"""The kinds of Paddle's own objects. One that is *managed* has its tensors saved by another part of the checkpoint."""

from typing import Any

import paddle
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from resumer.state import gradients, hyperparameters, memory
from resumer.state.optimizers import LiveOptimizer, listed_parameters
from resumer.state.walk.atoms import ABSENT, UnsavableError
from resumer.state.walk.kinds import ELSEWHERE, Kind, Record, own_dict

Parameter = paddle.base.framework.EagerParamBase
_HOOKS = ("_forward_pre_hooks", "_forward_post_hooks")
_STRUCTURE = ("_parameters", "_buffers", "_non_persistable_buffer_names_set", "_sub_layers")
_LAYER_OWN = frozenset(vars(Layer())) - {"_dtype", *_HOOKS} | {
    "_flat_weight"
}  # the last is cuDNN's view of an RNN's weights


class ManagedTensor(Record):
    """A parameter's attributes hold its own rate and regularizer."""

    def attributes(self, value: Any) -> dict[str, Any]:
        return {name: item for name, item in own_dict(value).items() if not name.startswith("_")}

    def form(self, value: Any) -> Any:
        return Kind.form(self, value)


class Tensor(ManagedTensor):
    has_content = is_bulk = True

    def attributes(self, value: Any) -> dict[str, Any]:
        return super().attributes(value) | ({"stop_gradient": value.stop_gradient} if value.is_leaf else {})

    def assign(self, value: Any, name: str, item: Any) -> None:
        if name != "stop_gradient":
            super().assign(value, name, item)
        elif item is not ABSENT and value.is_leaf:
            value.stop_gradient = item

    def content(self, value: Any) -> Any:
        return value

    def put(self, value: Any, content: Any) -> bool:
        if fits := memory.form_of(value) == memory.form_of(content):
            memory.overwrite(value, content)
        return fits

    def size(self, value: Any) -> int:
        return memory.blob_of(value).size

    def checksum(self, value: Any) -> str:
        return memory.checksum([value])

    def copy(self, value: Any) -> Any:
        return memory.on_host(value)

    def layout(self, value: Any) -> str:
        return f"{memory.dtype_of(value)} {list(value.shape)}"

    def form(self, value: Any) -> Any:
        return memory.form_of(value)

    def blank(self, cls: type, form: Any) -> Any:
        tensor = memory.empty(*form)
        if not issubclass(cls, Parameter):
            return tensor
        parameter = Parameter(tensor.shape, tensor.dtype)
        tensor._share_buffer_to(parameter)
        return parameter


class ManagedLayer(Record):
    def attributes(self, value: Any) -> dict[str, Any]:
        """A tensor that is set as an attribute becomes a buffer, and stays one when it is set to None again."""
        own = super().attributes(value)
        buffers = {name: None if buffer is None else ELSEWHERE for name, buffer in own["_buffers"].items()}
        if isinstance(value, paddle.nn.layer.norm._BatchNormBase):  # its forward pass spells this anew
            del own["_data_format"]
        return buffers | {name: item for name, item in own.items() if name not in _LAYER_OWN}

    def assign(self, value: Any, name: str, item: Any) -> None:
        if item is None and name in value._buffers:
            value._buffers[name] = None
        elif item is not ELSEWHERE:
            if name in value._non_persistable_buffer_names_set:
                value._buffers.pop(name, None)
            super().assign(value, name, item)

    def form(self, value: Any) -> Any:
        return Kind.form(self, value)


class FreeLayer(Record):
    """A layer that is no part of the run's models, such as a copy that is made in mid-run."""

    def attributes(self, value: Any) -> dict[str, Any]:
        wanted = (*_STRUCTURE, "training")
        return {name: v for name, v in super().attributes(value).items() if name in wanted or name not in _LAYER_OWN}

    def blank(self, cls: Any, form: Any) -> Any:
        layer = super().blank(cls, form)
        Layer.__init__(layer)
        return layer


_GROUPS = ("_parameter_list", "_param_groups", "_grad_clip")
_INTERCEPTED = ("step", "_apply_optimize")


class ManagedOptimizer(Record):
    """Its groups, and the objects that a subclass holds. Plain settings are saved with its slots."""

    def attributes(self, value: Any) -> dict[str, Any]:
        stock, saved = hyperparameters.stock_names(type(value))[1], hyperparameters.saved_attributes(value)  # type: ignore[arg-type]
        own = {n: v for n, v in own_dict(value).items() if n in _GROUPS or (n not in stock and n not in _INTERCEPTED)}
        return {name: ELSEWHERE if name in saved else item for name, item in own.items()}

    def assign(self, value: Any, name: str, item: Any) -> None:
        if item is not ELSEWHERE:
            super().assign(value, name, item)

    def form(self, value: Any) -> Any:
        return Kind.form(self, value)


class FreeOptimizer(Record):
    """One that the run was not given, such as an agent's own. Its slots go by the order of its parameters."""

    has_content = True
    _WANTED = (
        *_GROUPS,
        "_learning_rate",
        "_default_dict",
        "regularization",
        "inner_optimizer",
        "_apply_decay_param_fun",
    )

    def attributes(self, value: Any) -> dict[str, Any]:
        stock, saved = hyperparameters.stock_names(type(value))[1], hyperparameters.saved_attributes(value)  # type: ignore[arg-type]
        wanted = {*self._WANTED, *saved, "_multi_precision", "_amsgrad", "_lr_ratio"}
        return {name: item for name, item in own_dict(value).items() if name in wanted or name not in stock}

    def assign(self, value: Any, name: str, item: Any) -> None:
        super().assign(value, name, item)
        if name == "_learning_rate":
            value._learning_rate_map.clear()  # it holds the tensor that the kernels read

    @staticmethod
    def _live(value: Any) -> LiveOptimizer:
        return LiveOptimizer("", value, {str(index): p for index, p in enumerate(listed_parameters(value))})

    def content(self, value: Any) -> Any:
        live = self._live(value)
        return {"kind": live.kind, "slots": live.slots(), "gradients": gradients.capture(live.trained())}

    def put(self, value: Any, content: Any) -> bool:
        live = self._live(value)
        if fits := content["kind"] == live.kind and all(map(live.takes, content["slots"])):
            live.attach_copies(content["slots"])
            gradients.restore(live.trained(), content["gradients"])
        return fits

    def form(self, value: Any) -> Any:
        super().form(value)
        if hasattr(value, "inner_optimizer"):
            raise UnsavableError(f"is a {type(value).__name__}")
        return listed_parameters(value)

    def blank(self, cls: Any, form: Any) -> Any:
        optimizer = super().blank(cls, form)
        stock = next(
            base for base in cls.__mro__ if base.__module__.startswith("paddle.") and issubclass(base, Optimizer)
        )
        stock.__init__(optimizer, learning_rate=1.0, parameters=form)
        return optimizer
