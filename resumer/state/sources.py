"""Checksums of the user's source files, by which a resume tells that one of them has changed."""

import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import xxhash

from resumer.state.objects import Objects
from resumer.state.part import Captured, Fresh, Part, Remark, Saved
from resumer.state.walk.scope import is_library
from resumer.wording import listing


class Sources(Part):
    """The files that define the classes of the trainer, its layers, its datasets and its other objects."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    @cached_property
    def _checksums(self) -> dict[str, str]:
        classes = {type(node.value) for node in self._objects.tracker.baseline.nodes.values()}
        modules = sorted({str(base.__module__) for cls in classes for base in cls.__mro__})
        found = {}
        for module in (module for module in modules if not is_library(module)):
            with suppress(OSError, KeyError, AttributeError, TypeError):  # a notebook's cell has no file
                file = Path(vars(sys.modules[module])["__file__"])
                name = module.replace(".", "/") + ".py" if "." in module else file.name
                found[name] = xxhash.xxh3_64_hexdigest(b"\n".join(file.read_bytes().splitlines()))
        return found

    def capture(self) -> Captured:
        return Captured({"sources": self._checksums})

    def restore(self, saved: Saved, fresh: Fresh) -> list[Remark]:
        before = saved.values.get("sources", {})
        changed = [name for name, checksum in self._checksums.items() if before.get(name, checksum) != checksum]
        return [Remark(f"source changed since the checkpoint: {listing(changed)}")] if changed else []
