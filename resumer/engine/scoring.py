"""What a validation means for the run: its row, the best score, and schedulers that follow the score."""

from collections.abc import Callable, Mapping

from resumer.checkpoint.progress import Progress, Score, Scores
from resumer.metrics.logbook import Logbook
from resumer.optim.schedule import Schedules


class Scoring:
    def __init__(self, keep_best: int, schedules: Schedules, logbook: Logbook, warn: Callable[[str], None]) -> None:
        self._keep, self._schedules, self._logbook, self._warn = max(keep_best, 1), schedules, logbook, warn
        self._told_of_monitor = False

    def count(self, progress: Progress, metrics: Mapping[str, float]) -> Scores:
        """The record with this validation. A step is scored only once."""
        scores = progress.scores
        if scores.monitor not in metrics or scores.scored_at == progress.step:
            return scores
        self._schedules.take_score(metrics[scores.monitor])
        return scores.after(Score(progress.step, metrics[scores.monitor]), self._keep)

    def is_among_the_best(self, before: Scores, now: Scores) -> bool:
        return now.ranking[: self._keep] != before.ranking[: self._keep]

    def write(self, progress: Progress, metrics: dict[str, float], before: Scores) -> None:
        scores = progress.scores
        self._logbook.write("validation", progress.step, metrics, "  (best)" if scores.best != before.best else "")
        if scores.scored_at is None and not self._told_of_monitor:
            self._told_of_monitor = True
            self._warn(
                f"no best checkpoint is kept, as this validation has no {scores.monitor!r}; "
                f"set validate's monitor to one of {list(metrics)}, and its mode to min or max"
            )
