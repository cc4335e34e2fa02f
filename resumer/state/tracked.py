"""Objects of the user's that are saved through `state_dict` and `set_state_dict`."""

from typing import Any

import paddle

_SCALER_PROGRESS = ("scale", "incr_count", "decr_count")


def has_state(value: object) -> bool:
    """Whether an object has Paddle's pair of methods. GradScaler spells the second one `load_state_dict`."""
    setter = getattr(value, "set_state_dict", None) or getattr(value, "load_state_dict", None)
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None)) and callable(setter)


def restore(tracked: Any, saved: Any) -> None:
    if isinstance(tracked, paddle.amp.GradScaler):  # its state holds its settings too, and is empty on a CPU
        saved = tracked.state_dict() | {key: saved[key] for key in _SCALER_PROGRESS if key in saved}
    (getattr(tracked, "set_state_dict", None) or tracked.load_state_dict)(saved)
