"""A machine that thaws after another has taken over from the mirror."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

import resumer
from resumer.runfolder.folder import RunFolder
from tests import processes, toy
from tests.mirror.machines import held
from tests.mirror.mirrors import contents, file_of, lose, rewind, set_aside, train
from tests.mirror.test_faults import At, down
from tests.promises import loops
from tests.promises.test_format_1 import FOLDER

RATE = "optimizer.learning_rate=0.1"


def _freeze_at_step_9(clock):
    now = time.time
    time.time = lambda: now() + clock

    def freeze():
        processes.wait_for(file_of("mirror", 8, "manifest.json").exists)
        Path("frozen").touch()
        os.kill(os.getpid(), signal.SIGSTOP)

    try:
        train("a", callbacks=[At({9: freeze})])
    except resumer.ResumerError as error:
        Path("error").write_text(str(error))
        raise SystemExit(error.exit_code) from None


def test_it_is_fenced_off_though_its_clock_is_ahead_and_later_follows_the_run(capsys):
    frozen = processes.start(_freeze_at_step_9, 1e6)
    try:
        processes.wait_for(Path("frozen").exists)
        assert train("b", RATE, stop_at=10).supervisor.resumed_from.step == 8
        before = contents("mirror/checkpoints"), contents("b")
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
    assert processes.exit_code(frozen) == 4
    assert (contents("mirror/checkpoints"), contents("b")) == before
    last = toy.saved_steps("a")[-1]
    assert "has taken over the mirror" in Path("error").read_text()
    assert f"saved in a, up to step {last}" in Path("error").read_text()
    assert train("a", RATE).supervisor.resumed_from.step == 10
    assert "went on from an earlier step elsewhere" in capsys.readouterr().err
    assert last in set_aside("a")
    toy.train("b", RATE)
    toy.assert_same_run("a", "b")
    assert [RunFolder.at(run).record().generation for run in ("a", "mirror")] == [3, 3]


@pytest.mark.parametrize("file", ["model.safetensors", "manifest.json"])
def test_a_write_that_had_passed_its_check_finds_nothing_to_put_in_place(machines, file):
    a = machines[0].start("train").run(1, [f"^move.*step-00000008/.*{file}"])
    train("b", RATE, stop_at=8)
    before = contents("mirror")
    assert a.run().exit_code == 4
    assert contents("mirror") == before


def test_a_deletion_that_had_passed_its_check_leaves_a_spare(machines):
    keep = "checkpoint.keep_last=1"
    a = machines[0].start("train", keep).run(1, ["^remove.*checkpoints/step-00000004/manifest"])
    assert rewind("b", "--to", 0, "--mirror", "mirror").exit_code == 0
    train("b", keep, RATE, stop_at=4)
    assert a.run().exit_code == 4
    assert not file_of("mirror", 4, "manifest.json").exists()
    assert train("empty", keep, RATE, stop_at=5).supervisor.resumed_from.step == 4
    toy.train("b", keep, RATE, stop_at=5)
    toy.assert_same_run("mirror", "b")
    assert not list(Path("mirror").glob("owner/spares/*"))


def test_so_it_does_just_after_the_other_has_committed_that_step(machines):
    keep = "checkpoint.keep_last=1"
    a = machines[0].start("train", keep).run(1, ["^remove.*checkpoints/step-00000004/model"])
    assert rewind("b", "--to", 0, "--mirror", "mirror").exit_code == 0
    b = machines[1].start("train", keep).run(1, ["^move.*/step-00000004/.*manifest"]).run(1)
    assert list(held()) == [4]
    assert (a.run().exit_code, b.frozen_at is not None, list(held())) == (4, True, [4])
    assert "Training goes on" not in a.said


def test_a_frozen_rewind_to_zero_does_not_take_the_next_starts_metrics(machines):
    train("first", stop_at=4)
    a = machines[0].start("rewind", "--to", 0).run(1, [r"^remove.*mirror/metrics", r"^move.*staged/[^/]*metrics"])
    assert a.frozen_at
    train("b", stop_at=3)
    a.run()
    toy.assert_same_run("mirror", "b")


def test_a_start_that_was_frozen_before_it_made_its_claim_fences_nobody(machines, undisturbed):
    train("first", stop_at=5)
    a = machines[0].start("train", RATE).run(1, ["^write.*owner/claims"])
    b = machines[1].start("train").run(1, ["^step 9"])
    assert (a.run().exit_code, b.run().exit_code) == (4, 0)
    toy.assert_same_run("mirror", undisturbed)


def test_of_two_new_runs_that_find_the_mirror_empty_one_gets_it(machines, undisturbed):
    a, b = (machine.start("train").run(1, ["^write.*owner/claims"]) for machine in machines)
    b.run(1, ["^step 5"])
    assert (a.run().exit_code, b.run().exit_code) == (4, 0)
    toy.assert_same_run("mirror", undisturbed)


def test_what_it_uploads_while_the_other_is_fetching_is_set_aside(machines):
    a = machines[0].start("train").run(1, ["^step 5"])
    b = machines[1].start("train", RATE, stop_at=7).run(1, ["^write.*owner/claims"])
    a.run(1, ["^step 9"])
    assert (b.run().exit_code, a.run().exit_code) == (0, 4)
    assert (list(held()), set_aside("mirror")) == ([4, 6, 7], [6, 8])
    toy.assert_same_run("mirror", "b")


def test_its_work_can_be_brought_back(url, fault, monkeypatch, undisturbed):
    monkeypatch.setenv("RESUMER_MIRROR_WAIT", "0")

    def cut_off():
        processes.wait_for(file_of("mirror", 4, "manifest.json").exists)
        fault(down)

    train("a", "checkpoint.keep_last=null", mirror=url, stop_at=14, callbacks=[At({5: cut_off})])
    monkeypatch.delenv("RESUMER_MIRROR_WAIT")
    train("b", RATE, stop_at=8)
    assert train("a", RATE, stop_at=9).supervisor.resumed_from.step == 8
    assert rewind("a", "--to", "set-aside/0000-diverged/step-00000014").exit_code == 0
    assert toy.tensor_bytes(file_of("a", 8)) != toy.tensor_bytes(file_of("b", 8))
    assert train("empty").supervisor.resumed_from.step == 14
    toy.assert_same_run("empty", undisturbed)


@pytest.mark.parametrize("other_has_started", [False, True])
def test_a_start_during_an_outage_takes_the_mirror_only_if_nobody_else_has(url, fault, capsys, other_has_started):
    train("a", stop_at=5)
    if other_has_started:
        train("b", stop_at=7)
    fault(down)
    train("a", mirror=url, callbacks=[At({14: lambda: fault(None)})])
    assert max(held()) == (7 if other_has_started else 18)
    assert ("another start has used it" in capsys.readouterr().err) == other_has_started


def test_a_mirror_that_is_emptied_is_filled_again_unless_another_run_is_there_first(machines, undisturbed):
    a = machines[0].start("train").run(1, ["^step 5"])
    lose("mirror")
    assert (a.run(1, ["^step 9"]).frozen_at, list(held())) == ("step 9", [4, 6, 8])
    lose("mirror")
    train("b", "seed=1", stop_at=3)
    before = contents("mirror")
    assert a.run().exit_code == 4
    assert contents("mirror") == before


def test_a_process_that_has_lost_its_run_folder_uploads_nothing_of_the_next_one(machines):
    a = machines[0].start("train").run(1, ["^move.*step-00000006/.*model"])
    lose("a")
    toy.train("a", "seed=1", stop_at=10)
    assert a.run().exit_code == 4
    assert list(held()) == [4]
    assert "checkpoint.mirror=null" in a.said


@pytest.mark.parametrize("places", [["mirror"], ["mirror", "run"]])
def test_a_folder_and_a_mirror_of_the_first_release_need_no_step_by_the_user(monkeypatch, places):
    for place in places:
        shutil.copytree(FOLDER / "own-loop", place)
    supervisor = resumer.Supervisor

    def mirrored(*args, **options):
        return supervisor(*args, **options | {"checkpoint": options.get("checkpoint", {}) | {"mirror": "mirror"}})

    monkeypatch.setattr(resumer, "Supervisor", mirrored)
    assert loops.own_loop(Path("run")) == json.loads((FOLDER / "own-loop.json").read_text())["trace"]
    assert [RunFolder.at(run).record().generation for run in ("run", "mirror")] == [1, 1]
    assert (toy.tensor_bytes("mirror"), set_aside("mirror")) == (toy.tensor_bytes("run"), [])
