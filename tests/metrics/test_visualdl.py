"""Read with VisualDL's own reader, and its own server."""

import json
import os
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from visualdl import LogReader

import resumer
from tests import processes, toy
from tests.cli import seeing

ON = "log.visualdl=true"


def curve(split="train", tag="loss"):
    (file,) = Path("run/summaries", split).glob("*vdlrecords*")
    return [(point.id, point.value) for point in LogReader(file_path=str(file)).get_data("scalar", tag)]


def logged(split="train", run_dir="run"):
    return [(row["step"], float(np.float32(row["loss"]))) for row in toy.rows(run_dir, split)]


def test_each_step_shows_once_after_a_kill_and_after_a_rewind(undisturbed):
    seeing.killed("run", 11, ON)
    assert curve()[-1][0] == 11
    toy.train("run", ON)
    for split in ("train", "validation"):
        assert curve(split) == logged(split, undisturbed)
    assert "If VisualDL is running, restart it" in seeing.run("rewind", "run", "--to", 12)
    assert curve() == logged(run_dir=undisturbed)[:12]
    toy.train("run", ON, "optimizer.learning_rate=0.1")
    assert curve() == logged() != logged(run_dir=undisturbed)


def test_turning_it_on_brings_the_earlier_curve_and_turning_it_off_leaves_no_stale_one(undisturbed):
    toy.train("run", stop_at=7)
    toy.train("run", ON, stop_at=13)
    assert curve() == logged()
    toy.train("run")
    assert not list(Path("run").rglob("*vdlrecords*"))
    toy.train("run", ON)  # it has finished
    assert curve() == logged(run_dir=undisturbed)
    toy.assert_same_run("run", undisturbed)


def test_the_writers_scalars_come_too_under_any_name():
    with resumer.Supervisor("run", steps=2, log={"visualdl": True}) as sv:
        while not sv.should_stop():
            sv.step()
            sv.train_writer.add_scalar("层/norm", 2.0)
            sv.log("validation", **{"top 1%": 0.5})
    assert curve(tag="层/norm") == [(1, 2.0), (2, 2.0)]
    assert curve("validation", "top 1％") == [(1, 0.5), (2, 0.5)]


def test_without_the_package_the_start_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "visualdl", None)
    with pytest.raises(resumer.ConfigError, match="pip install visualdl"):
        toy.train("run", ON)
    assert toy.saved_steps("run") == []


def test_a_running_server_shows_each_step_once_across_a_kill(undisturbed):
    def served():
        query = urllib.parse.urlencode({"run": str(Path("run/summaries/train").absolute()), "tag": "loss"})
        with (
            suppress(OSError),
            direct.open(f"http://127.0.0.1:{port}/app/api/scalar/list?{query}", timeout=10) as reply,
        ):
            return [(step, value) for _, step, value in json.load(reply)["data"]]

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    seeing.killed("run", 11, ON)
    options = [
        "--logdir",
        Path("run/summaries").absolute(),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--cache-timeout",
        "1",
    ]
    # Without the last option, the server reports its start to its makers.
    command = [sys.executable, "-m", "visualdl.server.app", *options, "--disable-telemetry"]
    with subprocess.Popen(command, start_new_session=True, env=os.environ | {"no_proxy": "*"}) as server:
        try:
            assert processes.wait_for(lambda: server.poll() is not None or served(), 30) == logged()
            toy.train("run", ON)
            processes.wait_for(lambda: served()[-1][0] == 18, 30)
            assert served() == logged(run_dir=undisturbed)
        finally:
            server.kill()
