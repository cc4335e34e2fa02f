"""The model's side of an import, described without Paddle."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """One entry of the model's state dict."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    """NumPy's name for it, or "bfloat16"."""
    kinds: tuple[str, ...]
    """The class of the layer that owns it, and that class's bases."""
    trainable: bool
    """False for statistics and buffers. A frozen weight is trainable."""
    alias_of: str | None = None
    """The first name of a tied weight, if this is a further one."""

    @property
    def layer(self) -> str:
        """The structural name of the layer that owns it."""
        return self.name.rpartition(".")[0]
