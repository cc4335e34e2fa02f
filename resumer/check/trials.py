"""The four starts of a check, each in a process of its own, in a scratch folder."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from resumer.check import comparison, planning
from resumer.check.findings import Coverage, Findings
from resumer.check.trace import Assignment, Trace
from resumer.checkpoint import records
from resumer.config.schema import Config
from resumer.errors import ConfigError
from resumer.launch import loading
from resumer.script import options


@dataclass(frozen=True)
class Exit:
    code: int
    stderr: str = ""


class StartFailedError(Exception):
    """The job's own failure, with what it printed."""


def in_a_new_process(assignment: Assignment) -> Exit:
    """A fresh interpreter, as after a real stop: it has another hash seed, and no state in any module."""
    order = records.encode(assignment).decode()
    command = [sys.executable, "-m", "resumer.check.probe", str(os.getpid()), order]
    is_run = assignment.arguments is not None and not assignment.has_supervisor  # as `resumer run` would start it
    environment = {"PYTHONHASHSEED": "0", **os.environ} if is_run else None
    ended = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    return Exit(ended.returncode, ended.stderr.decode(errors="replace"))


def check(
    path: str,
    overrides: Sequence[str] = (),
    steps: int | None = None,
    announce: Callable[[str], None] = lambda _: None,
    start: Callable[[Assignment], Exit] = in_a_new_process,
    arguments: Sequence[str] | None = None,
    included: Sequence[str] = (),
) -> Findings:
    """The starts come one after another, since a job may need all of the device. `arguments` are a script's."""
    config = loading.checked_config(path, overrides) if arguments is None else options.config_for("run", overrides)
    with tempfile.TemporaryDirectory(prefix="resumer-check-", ignore_cleanup_errors=True) as scratch:
        run_dir = Path(scratch, "run")  # the same for all, in case the job reads it

        def traced(doing: str, assignment: Assignment) -> Trace:
            announce(doing)
            Path(assignment.trace_file).unlink(missing_ok=True)
            if not assignment.resumes:
                shutil.rmtree(run_dir, ignore_errors=True)
            return _trace_of(assignment, start(assignment))

        plan = Assignment(path, (*overrides, *_isolation(config, run_dir)), str(Path(scratch, "trace.json")), steps)
        if arguments is not None:
            plan = replace(
                plan,
                overrides=tuple(overrides),
                arguments=tuple(arguments),
                included=tuple(included),
                run_dir=str(run_dir),
            )
        try:
            if (first := traced("1/4 training straight through", plan)).has_supervisor:
                first = traced("1/4 training straight through", plan := replace(plan, has_supervisor=True))
            coverage = _coverage(first)
            plan = replace(plan, begin=first.first_step, end=first.planned_end)
            second = traced("2/4 training straight through again", plan)
            findings = comparison.of_repeats(first, second, config.validate.monitor, coverage)
            if arguments is not None:
                findings = replace(findings, job="supervisor" if plan.has_supervisor else "script")
            if findings.verdict != "exact":
                return findings
            stopped = traced(f"3/4 training up to a stop at step {coverage.stop}", replace(plan, stop=coverage.stop))
        except StartFailedError as failure:
            return Findings("failed", error=str(failure))
        try:
            resumed = traced("4/4 resuming in a new process", replace(plan, resumes=True))
        except StartFailedError as failure:
            return replace(findings, verdict="not exact across a resume", error=str(failure))
        return comparison.of_resume(first, second, stopped, resumed, findings)


def _isolation(config: Config, run_dir: Path) -> list[str]:
    """Keeps the job off the real run and its mirror, and the clock out of the comparison."""
    by_the_clock = bool(config.validate.every and config.validate.every.unit == "seconds")
    return [
        f"run_dir={json.dumps(str(run_dir), ensure_ascii=False)}",
        "checkpoint.mirror=null",
        "train.time_limit=null",
        *(["validate.every=null"] if by_the_clock else []),
    ]


def _trace_of(assignment: Assignment, ended: Exit) -> Trace:
    if ended.code != 0 or not os.path.exists(assignment.trace_file):
        raise StartFailedError(ended.stderr.strip() or f"the process ended with exit code {ended.code}")
    trace = records.decode(Trace, Path(assignment.trace_file).read_bytes())
    if trace.mistake is None:
        return trace
    raise StartFailedError(f"error: {trace.mistake}") if assignment.resumes else ConfigError(trace.mistake)


def _coverage(trace: Trace) -> Coverage:
    first, last = trace.first_step, trace.last_step
    if last - first < 2:
        raise ConfigError(
            "this run ends before its second step, so there is nowhere to stop it; make it longer with -o"
        )
    stop = planning.stop_step(first, last, trace.epoch_ends)
    return Coverage(last - first, stop, len(set(trace.validations)), len(set(trace.epoch_ends)))
