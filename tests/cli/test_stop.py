import shutil
import threading
from pathlib import Path

from tests import processes, toy
from tests.cli import seeing
from tests.cli.seeing import answer, run


def test_a_live_run_saves_and_leaves():
    with seeing.live("run") as process:
        said = run("stop", "run", "--wait")
        assert processes.exit_code(process) == 0
    status = answer("status", "run")
    assert (status["state"], status["step"]) == ("stopped", toy.rows("run")[-1]["step"])
    assert f"process {process.pid}" in said and f"stopped at step {status['step']}" in said
    assert status["history"][-1]["detail"] == "resumer stop"


def test_without_wait_it_returns_while_the_step_is_still_under_way():
    with seeing.live("run", paused_at=3) as process:
        run("stop", "run")
        assert answer("status", "run")["state"] == "running"
        Path("go").touch()
        assert processes.exit_code(process) == 0
    assert answer("status", "run")["state"] == "stopped"


def test_waiting_fails_if_the_run_dies_before_it_has_saved():
    with seeing.live("run", paused_at=5) as process:
        killer = threading.Thread(target=lambda: processes.wait_for(Path("run/stop").exists) and process.kill())
        killer.start()
        assert "continues from step 4" in run("stop", "run", "--wait", code=1)
        killer.join()


def test_a_run_at_rest_is_left_alone(undisturbed):
    before = seeing.contents_of(undisturbed)
    assert "is not running" in run("stop", undisturbed)
    assert seeing.contents_of(undisturbed) == before


def test_asking_a_killed_run_does_not_stop_its_next_start():
    seeing.killed("run", 5)
    assert "is not running" in run("stop", "run")
    assert toy.train("run").result.status == "finished"


def test_a_run_on_a_host_that_shares_no_locks_is_asked(undisturbed):
    seeing.heartbeat_from_elsewhere(shutil.copytree(undisturbed, "run"), age=1)
    assert "on another-node" in run("stop", "run")
    assert Path("run/stop").exists()


def test_a_mistyped_run_is_not_created():
    assert "does not exist" in run("stop", "nowhere", code=3)
    assert not Path("nowhere").exists()
