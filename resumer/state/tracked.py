"""What is saved of the user's own: the dict `state`, and tracked objects."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import paddle

from resumer.config.edits import Edit
from resumer.state.attributes import Attributes
from resumer.state.part import Captured, Fresh, Part, Saved

_SCALER_PROGRESS = ("scale", "incr_count", "decr_count")


def has_state(value: object) -> bool:
    """Whether an object has `state_dict` and one of the two usual methods that take it back."""
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None)) and callable(_setter(value))


def _setter(value: object) -> Any:
    return getattr(value, "set_state_dict", None) or getattr(value, "load_state_dict", None)


def set_state(value: Any, saved: Any) -> None:
    if isinstance(value, paddle.amp.GradScaler):  # its state holds its settings too, and is empty on a CPU
        saved = value.state_dict() | {key: saved[key] for key in _SCALER_PROGRESS if key in saved}
    _setter(value)(saved)


class UserValues(Part):
    """`names` are those of all tracked objects. Layers, tensors and optimizers among them belong to other parts."""

    def __init__(
        self,
        state: dict[Any, Any],
        objects: Mapping[str, Any],
        schedulers: Mapping[str, Attributes],
        names: tuple[str, ...],
    ) -> None:
        self.state, self._objects, self._names = state, objects, names
        self._schedulers = {f"{name}.": attributes for name, attributes in schedulers.items()}
        self._keys_at_start = list(state)

    def _of_objects(self) -> dict[str, Any]:
        return {name: value.state_dict() for name, value in self._objects.items()}

    def _restore_objects(self, saved: Mapping[str, Any]) -> None:
        for name, value in self._objects.items():
            if name in saved:
                set_state(value, saved[name])

    def capture(self) -> Captured:
        values = {
            "state": self.state,
            "state_keys_at_start": self._keys_at_start,
            "tracked": self._of_objects(),
            "knobs": {key: attributes.state_dict() for key, attributes in self._schedulers.items()},
        }
        return Captured(values, tracked=self._names)

    def restore(self, saved: Saved, fresh: Fresh) -> list[Edit]:
        values, edits = saved.values, []
        for key, attributes in self._schedulers.items():
            if key in values["knobs"]:
                edits += attributes.edits(values["knobs"][key], key)
                attributes.restore(values["knobs"][key])
        self._restore_objects(values["tracked"])
        new_keys = [
            key for key in self._keys_at_start if key in self.state and key not in values["state_keys_at_start"]
        ]
        self._set({key: self.state[key] for key in new_keys} | values["state"])
        return edits

    def _set(self, state: Mapping[Any, Any]) -> None:
        self.state.clear()
        self.state.update(state)

    def keep(self) -> Callable[[], None]:
        """Copy the values. Gives the call that puts them back."""
        state, objects = deepcopy(self.state), deepcopy(self._of_objects())

        def put_back() -> None:
            self._set(state)
            self._restore_objects(objects)

        return put_back

    def refuse_unsavable(self) -> None:
        """Raise now what a save would raise later."""
        self.capture().files(rank=0)
