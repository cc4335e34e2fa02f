"""Everything that a checkpoint holds, gathered from its owners and handed back to them."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from resumer.checkpoint import values as codec
from resumer.checkpoint.fit import Difference
from resumer.checkpoint.manifest import Manifest, file_name
from resumer.checkpoint.progress import Progress, Score, Scores
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.checkpoint.tensor_file import Blob, TensorFile
from resumer.config.edits import Edit
from resumer.config.recording import flat_settings
from resumer.config.schema import Config
from resumer.distributed.group import Ranks
from resumer.engine import environment
from resumer.engine.feeds import Feeds
from resumer.metrics.console import Console
from resumer.metrics.curves import Curves
from resumer.metrics.logbook import Logbook
from resumer.optim.average import Average
from resumer.optim.schedules import Schedules
from resumer.optim.update import Updater
from resumer.runfolder.folder import RunFolder, RunRecord
from resumer.state import memory
from resumer.state.live import LiveObjects


class RunState:
    def __init__(
        self, config: Config, folder: RunFolder, ranks: Ranks, live: LiveObjects, user: dict[Any, Any]
    ) -> None:
        self.config, self.folder, self.ranks, self.live, self.user = config, folder, ranks, live, user
        self.settings = flat_settings(config)
        self.record = RunRecord(run_id="")
        self.progress = Progress(scores=Scores(config.validate.monitor, config.validate.mode))
        self.console = Console(speaks=ranks.is_chief)
        self.curves = Curves(folder.path, lambda: self.progress.step, self.console.warn)
        self.logbook = Logbook(self.console, self.curves)
        self.feeds = Feeds(config, ranks, self.console.say)
        self.schedules = Schedules(live, config.scheduler.unit, folder.path)
        self.updater = Updater(live, config.train, ranks.size)
        self.average = Average(live.layers, config.train.ema.decay) if config.train.ema else None
        self.validating = False
        self._user_keys_at_start = list(user)

    @property
    def at_end(self) -> bool:
        """Whether the run has had all its steps. Worked out anew, so that an edit can lengthen a finished run."""
        train, progress, patience = self.config.train, self.progress, self.config.validate.patience
        return (
            progress.ended_for_good
            or progress.step >= (train.steps or math.inf)
            or progress.epoch >= (train.epochs or math.inf)
            or progress.scores.since_best >= (patience or math.inf)
        )

    @property
    def is_borrowed(self) -> bool:
        """Whether the model holds something else than its training state just now."""
        return self.validating or bool(self.average and self.average.is_applied)

    def take_score(self, metrics: Mapping[str, float]) -> int | None:
        """Count a validation, once a step. Gives its place among the best, from 0, if it is to be kept as one."""
        progress, keep = self.progress, max(self.config.checkpoint.keep_best, 1)
        if progress.scores.monitor not in metrics or progress.scores.scored_at == progress.step:
            return None
        score = Score(progress.step, metrics[progress.scores.monitor])
        progress.scores = progress.scores.after(score, keep)
        self.schedules.take_score(score.value)
        return next((place for place, kept in enumerate(progress.scores.ranking[:keep]) if kept == score), None)

    def check_user_values(self) -> None:
        """Refuse now what a save would refuse later."""
        _encoded({"state": self.user, "tracked": self.live.tracked_values()})

    def encoded_values(self) -> tuple[bytes, dict[str, Blob]]:
        """All that is not a model's or an optimizer's tensor, as JSON and the arrays that it refers to."""
        scale = self.updater.loss_scale
        own = {
            "state": self.user,
            "state_keys_at_start": self._user_keys_at_start,
            "streams": self.feeds.state_dict(),
            "schedules": self.schedules.state_dict(),
            "rates": self.schedules.rates(),
            "log": self.logbook.state_dict(),
            "loss_scale": scale and scale.state_dict(),
            "ema_count": self.average and self.average.count,
        }
        return _encoded(own | self.live.values())

    def capture(self) -> tuple[Manifest, dict[str, TensorFile]]:
        """A manifest without its files, and this rank's files, which still point into live memory."""
        rank, (values, arrays) = self.ranks.rank, self.encoded_values()
        blobs = self.live.blobs(self.ranks.is_chief) | (self.average.blobs() if self.average and not rank else {})
        sections: dict[str, dict[str, Blob]] = {} if rank else {"model": {}, "optimizer": {}}
        for full_name, blob in blobs.items():
            section, _, name = full_name.partition("/")
            sections.setdefault(section, {})[name] = blob
        sections |= {"state": arrays} if arrays else {}
        files = {file_name(section, rank, "safetensors"): TensorFile.of(part) for section, part in sections.items()}
        draft = Manifest(
            run_id=self.record.run_id,
            rewinds=self.record.rewinds,
            created=time.time(),
            progress=copy(self.progress),
            settings=self.settings,
            environment=environment.describe(self.ranks.size),
            optimizers=self.live.optimizer_kinds(),
            tracked=self.live.tracked_names,
            loose=tuple(self.live.layers.loose()),
            curves=self.curves.marks(),
        )
        return draft, files | {file_name("state", rank, "json"): TensorFile.plain(values)}

    def restore(self, checkpoint: StoredCheckpoint, fresh: Sequence[Difference] = ()) -> dict[str, Any]:
        """Load all but the schedules, which may first have to be built for the position. Gives the saved values."""
        rank = self.ranks.rank if self.ranks.rank < checkpoint.processes else 0
        stored = checkpoint.seen_by(rank)

        def load(name: str, as_tensor: bool) -> Any:
            at = stored[f"state/{name}"]
            return memory.load(checkpoint, at) if as_tensor else checkpoint.array(at)

        saved = codec.decode(checkpoint.values(rank), load)
        self.live.restore(checkpoint, rank, saved, fresh)
        self.progress = copy(checkpoint.manifest.progress)
        added = {key: self.user[key] for key in self._user_keys_at_start if key in self.user}
        self.user.clear()
        self.user.update({k: v for k, v in added.items() if k not in saved["state_keys_at_start"]} | saved["state"])
        self.feeds.set_state_dict(saved["streams"])
        self.logbook.set_state_dict(saved["log"])
        if self.updater.loss_scale and saved["loss_scale"]:
            self.updater.loss_scale.set_state_dict(saved["loss_scale"])
        if self.average:
            self.average.restore(checkpoint, stored, {difference.name for difference in fresh})
            self.average.count = saved["ema_count"] or 0
        return saved

    def code_edits(self, saved: Mapping[str, Any]) -> list[Edit]:
        """Starting values that the user's code now builds differently."""
        return self.live.edits(saved) + self.schedules.edits(saved["schedules"])


def _encoded(values: Mapping[str, Any]) -> tuple[bytes, dict[str, Blob]]:
    encoder = codec.Encoder(memory.blob_if_tensor)
    plain = {key: encoder.encode(value, (key,)) for key, value in values.items()}
    return json.dumps(plain).encode(), encoder.blobs
