"""Values that code sets when it builds an object, and that the run may change later: a rate, a frozen flag.

A checkpoint holds each one twice, as it started and as it is now. If the next start builds the same starting value,
the run's own change is progress and comes back. If it builds another, that is an edit, and the edit wins.
"""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle

from resumer.config.edits import Edit

Values = dict[str, Any]


@dataclass(frozen=True)
class _Earlier:
    run: Path
    start: Values
    left: Values


# A notebook may enter a run again with the very objects that it trained. What they hold then is no starting value.
_EARLIER: WeakKeyDictionary[object, _Earlier] = WeakKeyDictionary()


def is_data(value: Any) -> bool:
    """Whether a value is state that a checkpoint can hold, rather than a function or a link to another object."""
    if type(value) in (list, tuple):
        return all(map(is_data, value))
    if isinstance(value, dict):
        return all(is_data(key) and is_data(item) for key, item in value.items())
    if isinstance(value, paddle.Tensor):
        return not isinstance(value, paddle.base.framework.EagerParamBase)
    return type(value) in (type(None), bool, int, float, str, np.ndarray) or isinstance(value, np.number | np.bool_)


def outline(value: Any) -> Any:
    """A value as plain JSON for comparing, with tensors reduced to their shape."""
    if isinstance(value, list | tuple):
        return [outline(item) for item in value]
    if isinstance(value, dict):
        return {str(key): outline(item) for key, item in value.items()}
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.size <= 64):
        return value.tolist()
    return f"tensor {list(value.shape)}" if isinstance(value, paddle.Tensor | np.ndarray) else value


class Attributes:
    """Such values of one object, reached through `read` and `write`."""

    def __init__(self, owner: object, run: Path, read: Callable[[], Values], write: Callable[[str, Any], None]) -> None:
        self._owner, self._run, self._read, self._write = owner, run, read, write
        self.start = {key: copy(value) if isinstance(value, list | dict) else value for key, value in read().items()}
        earlier = _EARLIER.get(owner)
        self.were_trained = earlier is not None and earlier.run == run
        if earlier and self.were_trained:
            for key in [key for key, value in self.start.items() if outline(value) == earlier.left.get(key)]:
                del self.start[key]
                self.start.update({key: earlier.start[key]} if key in earlier.start else {})
        self._outline = outline(self.start)
        self._final: Values | None = None

    def state_dict(self) -> Values:
        return {"start": self._outline, "now": self._read() if self._final is None else self._final}

    def end_training(self) -> None:
        """What follows the loop, such as `model.eval()`, is no progress."""
        self._final = self._read()

    def edits(self, saved: Mapping[str, Any], prefix: str) -> list[Edit]:
        """The starting values that differ from those of the saved run."""
        shared = [key for key in self._outline if key in saved["start"]]
        changed = [key for key in shared if repr(saved["start"][key]) != repr(self._outline[key])]
        return [Edit(prefix + key, saved["start"][key], self._outline[key]) for key in changed]

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Bring back the run's own changes, except to values that were edited."""
        edited = {edit.key for edit in self.edits(saved, "")}
        for key, value in saved["now"].items():
            if key not in edited and (key in self.start) == (key in saved["start"]):
                self._write(key, value)

    def reset(self) -> None:
        for key, value in self.start.items():
            self._write(key, copy(value) if isinstance(value, list | dict) else value)

    def leave(self) -> None:
        """Note what the object holds as the run is left."""
        _EARLIER[self._owner] = _Earlier(self._run, self.start, outline(self._read()))
