"""Buffers outside `state_dict()`, which is where a plain `self.x = tensor` goes.

One may be progress, such as a carried hidden state, or a setting, such as class weights made from the config. So a
checkpoint notes how each was built, and one that is now built differently counts as edited and stays as it is.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import xxhash

from resumer.checkpoint.stored import Stored, StoredCheckpoint
from resumer.config.edits import Edit
from resumer.state import memory
from resumer.state.layers import Layers


class LooseBuffers:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        described = {
            name: [list(tensor.shape), xxhash.xxh3_64_hexdigest(memory.bytes_of(tensor).data)]
            for name, tensor in layers.loose().items()
        }
        self.as_built: dict[str, Any] = {"buffers": described, "weights": described and layers.glimpse()}

    def edits(self, saved: Mapping[str, Any]) -> list[Edit]:
        # Where even the first weights differ, the build is not seeded, and other values prove no edit.
        repeats, found = saved["weights"] == self.as_built["weights"], []
        for name, (shape, checksum) in self.as_built["buffers"].items():
            old_shape, old_checksum = saved["buffers"].get(name, (shape, checksum))
            if old_shape != shape:
                found.append(Edit(name, old_shape, shape))
            elif repeats and old_checksum != checksum:
                found.append(Edit(name, "its saved values", "those that it is now built with"))
        return found

    def restore(
        self,
        checkpoint: StoredCheckpoint,
        stored: Mapping[str, Stored],
        saved: Mapping[str, Any],
        fresh: Collection[str],
    ) -> None:
        """`fresh` names tensors that start anew, and so make their layer's buffers do that too."""
        live, owners = self._layers.loose(), dict(self._layers.sublayers())
        uses = Counter(map(id, (self._layers.tensors() | live).values()))
        edited = {edit.key for edit in self.edits(saved)}
        for name in set(checkpoint.manifest.loose) & stored.keys() - edited - self._layers.tensors().keys():
            path = name[: max(name.rfind("."), name.find("/")) + 1]
            tensor = live.get(name)
            fits = tensor is not None and memory.form_of(tensor) == stored[name].entry[:2]
            if fits and uses[id(tensor)] == 1:
                memory.fill(checkpoint, [(stored[name], tensor)])
            elif path in owners and (fits or not any(other.startswith(path.partition("/")[2]) for other in fresh)):
                # The forward pass creates or resizes it, or it only began as another tensor's alias.
                setattr(owners[path], name.removeprefix(path), memory.load(checkpoint, stored[name]))
