"""An edit saves its step again, under the new settings. The step's score was made under the old ones."""

import json
from collections.abc import Callable
from typing import Any

from resumer.config.edits import Edit, edits_between
from resumer.config.recording import flat_settings, scored_with
from resumer.config.schema import Config
from resumer.state.part import Captured, Fresh, Part, Saved


class ScoredWith(Part):
    """Keeps the old values in that one checkpoint, so that `resumer eval` can repeat its score."""

    def __init__(self, config: Config, step: Callable[[], int]) -> None:
        self._settings, self._step = flat_settings(config), step
        self._edited_at: int | None = None
        self._old: dict[str, Any] = {}

    def capture(self) -> Captured:
        if self._old and self._edited_at == self._step():
            return Captured({"scored_with": json.dumps(self._old, sort_keys=True)})
        return Captured()

    def restore(self, saved: Saved, fresh: Fresh) -> list[Edit]:
        progress = saved.manifest.progress
        edits = edits_between(scored_with(saved.manifest.settings, saved.values), self._settings)
        self._old = {edit.key: edit.old for edit in edits if edit.steers_training}
        has_score = progress.validated_at == progress.step and not fresh.tensors  # new layers make another model
        self._edited_at = progress.step if has_score else None
        return []
