"""One start of a script under a check: as `resumer run` starts it, or as Python does if it has a Supervisor."""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from resumer.check import planning
from resumer.check.fingerprints import walk
from resumer.check.trace import Assignment, Print, Trace
from resumer.check.tracer import Tracer, followed_by, tensors_of
from resumer.config.schema import Config
from resumer.engine.engine import Engine
from resumer.engine.observer import RunView
from resumer.errors import ConfigError
from resumer.script import modules, options
from resumer.script.patching import Patches
from resumer.script.start import ScriptStart
from resumer.state.part import Captured

_OURS = str(Path(__file__).parent.parent)


class _EndedError(SystemExit):
    """The code after the loop is no part of a check."""


class ScriptTracer(Tracer):
    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        self._run: RunView | None = None
        self.has_ended = False

    def _length(self, seconds_per_step: float) -> int:
        return planning.length_of_script(seconds_per_step)

    def on_start(self, run: RunView) -> None:
        self._run, self._first_names = run, set(_variables())
        super().on_start(run)

    def on_end(self, run: RunView) -> None:
        super().on_end(run)
        self.has_ended = True
        raise _EndedError

    def _attributes(self, captured: Captured) -> dict[str, Print]:
        assert self._run
        self.trace.saved = sorted({*self.trace.saved, *tensors_of(captured), *self._run.objects.restored_names})
        return dict(walk(_variables())) | tensors_of(captured)

    def _out_of_reach(self) -> dict[str, Print]:
        """With a Supervisor, the variables from before the loop that it was not given."""
        if not self._run or not self._assignment.has_supervisor:
            return {}
        earlier = {name: value for name, value in _variables().items() if name in self._first_names}
        return dict(walk(earlier, skipping=set().union(*(followed_by(t.baseline) for t in self._run.objects.trackers))))


def _variables() -> dict[str, Any]:
    """Of all the user's functions that are active, and of their modules."""
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if modules.is_users(file) and not file.startswith((_OURS, "<")):
            found = {**frame.f_globals, **frame.f_locals, **found}
        frame = frame.f_back
    return {name: value for name, value in found.items() if not name.startswith("__")}


@contextmanager
def _redirected(assignment: Assignment, tracer: Tracer) -> Iterator[None]:
    """Whoever makes the Engine, it gets the scratch folder, no mirror, no time limit, and the tracer."""
    patches, initialise = Patches(), Engine.__init__

    def redirected(engine: Engine, config: Config, *arguments: Any, **keywords: Any) -> None:
        checkpoint, train = (
            config.checkpoint.model_copy(update={"mirror": None}),
            config.train.model_copy(update={"time_limit": None}),
        )
        config = config.model_copy(update={"run_dir": assignment.run_dir, "checkpoint": checkpoint, "train": train})
        keywords["observers"] = [tracer]
        initialise(engine, config, *arguments, **keywords)

    patches.set(Engine, "__init__", redirected)
    try:
        yield
    finally:
        patches.undo()


def traced(assignment: Assignment) -> Trace:
    tracer, script, arguments = ScriptTracer(assignment), assignment.config, assignment.arguments or ()
    start = ScriptStart(options.config_for(assignment.run_dir, assignment.overrides), assignment.included)
    start.on_own_supervisor = sys.exit  # the start was seeded for it, which Python would not do
    try:
        with _redirected(assignment, tracer):
            if assignment.has_supervisor:
                sys.argv[:], sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
                runpy.run_path(script, run_name="__main__")
            else:
                with start.running():
                    exec(*modules.as_main(script, False, arguments))
    except SystemExit as error:
        if error.code and not tracer.has_ended and not start.has_own_supervisor:
            raise
    if start.has_own_supervisor:
        return Trace(has_supervisor=True)
    if not tracer.has_ended:
        raise ConfigError(
            f"{script} makes no optimizer step in a loop that resumer follows, so there is nothing to check"
        )
    tracer.trace.unsaved += sorted(start.nest.notes.lost) if start.nest else []
    return tracer.trace
