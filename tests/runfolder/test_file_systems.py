"""Run folders on file systems that can do less than a local disk."""

import errno
import os
import shutil
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import resumer
from resumer.checkpoint import disk
from resumer.runfolder.folder import RunFolder
from tests import toy
from tests.mirror.mirrors import contents, file_of, flip_a_bit, set_aside
from tests.runfolder import file_systems
from tests.runfolder.faults import before_each_operation
from tests.runfolder.test_disk_faults import count_to, rewind
from tests.toy import assert_same_run, saved_steps, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names descriptors through /proc")
ALL = "checkpoint.keep_last=null"


def lead_a_full_life(run, undisturbed):
    """A step saved twice, a damaged checkpoint, a rewind and its undoing, and retention."""
    train(run, ALL, stop_at=6)
    train(run, ALL, stop_at=14)
    flip_a_bit(file_of(run, 14))
    assert train(run, ALL, stop_at=13).supervisor.resumed_from.step == 12
    rewind(run, 8)
    assert (saved_steps(run), set_aside(run)) == ([4, 6, 8], [12, 13, 14])
    rewind(run, "set-aside/0002-rewound/step-00000013")
    assert train(run).supervisor.resumed_from.step == 13
    assert_same_run(run, undisturbed)
    assert sorted(os.listdir(Path(run, "checkpoints"))) == [f"step-{step:08d}" for step in (13, 16, 18)]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EMFILE, errno.EPERM])
def test_a_mount_that_renames_no_folders_takes_a_run(monkeypatch, undisturbed, number):
    monkeypatch.setattr(disk, "_PAUSES", ())
    file_systems.refuse_renames(monkeypatch, number)
    lead_a_full_life("run", undisturbed)


def test_curves_are_cut_by_a_copy_where_shortening_a_file_spoils_it(monkeypatch, undisturbed):
    monkeypatch.setattr(os, "truncate", lambda path, size: Path(path).write_bytes(bytes(size)))
    train("run", stop_at=9)
    rewind("run", 8)
    train("run")
    assert_same_run("run", undisturbed)


def test_without_hard_links_no_folder_is_renamed_as_a_bucket_does_that_object_by_object(monkeypatch):
    monkeypatch.setattr(os, "link", file_systems.failing(errno.ENOTSUP))
    renamed = []
    with before_each_operation(lambda operation, path: operation == "rename" and renamed.append(Path(path).name)):
        count_to("run", 3)
    assert "manifest.json" in renamed
    assert [name for name in renamed if "step-" in name] == []


def save_again(run):
    with resumer.Supervisor(run, steps=4, checkpoint={"background": False}) as sv:
        sv.save()


WORK = {
    "a new step": lambda run: count_to(run, 4, background=False),
    "the same step again": save_again,
    "a rewind": lambda run: rewind(run, 1),
}


@pytest.mark.parametrize("work", WORK)
def test_a_kill_at_any_operation_on_a_bucket_mount_leaves_only_complete_checkpoints(monkeypatch, work):
    """A copy of the folder before each operation is what a kill would leave."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with resumer.Supervisor("run", steps=4, checkpoint={"every": 1}) as sv:
        while sv.global_step < 2 and not sv.should_stop():
            sv.state["count"] = np.array(sv.global_step + 1)
            sv.step()
    file_systems.bucket_mount(monkeypatch)
    left, copying = [], threading.Lock()

    def copy(operation, path):
        if "step-" in path and operation in ("rename", "remove", "mkdir", "rmtree") and copying.acquire(blocking=False):
            left.append(shutil.copytree("run", Path(str(len(left))), ignore=shutil.ignore_patterns(".live*")))
            copying.release()

    with before_each_operation(copy):
        WORK[work]("run")
    assert len(left) > 10
    for run in left:
        steps = RunFolder.at(run).steps()
        assert [resumer.read_checkpoint(path).step for path in steps.values()] == list(steps)
        sv = count_to(run, 4)
        assert sv.resumed_from.step == max(steps)
        assert max(steps) >= 2 or (work == "a rewind" and set_aside(run) == [2])
        assert (sv.state["count"], toy.saved_steps(run)[-1]) == (4, 4)
        assert not [name for name in os.listdir(run / "checkpoints") if name.startswith(".")]


def _no_renames(patch):
    file_systems.refuse_renames(patch, errno.ENOSYS, lambda *_: True)


def _no_fsync(patch):
    patch.setattr(os, "fsync", file_systems.failing(errno.EIO))


def _quota(patch):
    file_systems.with_quota(patch, "run", 1000)


@pytest.mark.parametrize(
    ("fault", "cause"), [(_no_renames, "rename a file"), (_no_fsync, "fsync"), (_quota, "Disk quota exceeded")]
)
def test_a_folder_that_can_never_take_a_save_is_refused_before_training(monkeypatch, fault, cause):
    Path("run").mkdir()
    fault(monkeypatch)
    trainer = toy.Toy(toy.config("run"))
    with pytest.raises(resumer.StorageError, match=cause):
        trainer.run()
    assert trainer.seen == []


def test_a_file_system_that_has_no_fsync_takes_a_run(monkeypatch):
    monkeypatch.setattr(os, "fsync", file_systems.failing(errno.EINVAL))
    assert count_to("run", 2).status == "finished"


def test_on_macos_every_flush_goes_to_the_drive(monkeypatch):
    calls = []
    fcntl = types.SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, command: calls.append(command))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fcntl", fcntl)
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(os, "fsync", lambda _: calls.append("fsync"))
        disk.replace(Path("file"), b"new")
        fcntl.fcntl = file_systems.failing(errno.ENOTSUP)  # as on SMB
        disk.sync(Path("file"))
    assert calls == [51, 51, "fsync"]


@pytest.fixture
def linked(tmp_path, monkeypatch):
    """run/checkpoints leads to `other`, and nothing can be renamed from one to the other."""
    other = tmp_path / "other"
    other.mkdir()
    Path("run").mkdir()
    Path("run/checkpoints").symlink_to(other)

    def crosses(*paths):
        return len({Path(path).resolve().is_relative_to(other) for path in paths}) > 1

    file_systems.refuse_renames(monkeypatch, errno.EXDEV, crosses)
    return other


def test_checkpoints_may_be_a_link_to_another_disk(linked, undisturbed):
    lead_a_full_life("run", undisturbed)
    assert Path("run/checkpoints").is_symlink()


@pytest.mark.parametrize("leaves_a_mount_point", [False, True])
def test_while_that_disk_is_away_the_start_is_refused_and_the_curves_stay(linked, undisturbed, leaves_a_mount_point):
    train("run", stop_at=10)
    shutil.move(linked, "away")
    if leaves_a_mount_point:
        linked.mkdir()
    before = contents("run")
    with pytest.raises(resumer.StorageError, match="Mount that disk"):
        train("run")
    assert contents("run") == before
    shutil.copytree("away", linked, dirs_exist_ok=True)
    assert train("run").supervisor.resumed_from.step == 10
    assert_same_run("run", undisturbed)


def scored(run, steps, keep_last):
    """Saves 100 kB at every step. The second has the best score."""
    settings = {"every": 1, "keep_last": keep_last, "background": False}
    with resumer.Supervisor(run, steps=steps, checkpoint=settings) as sv:
        while not sv.should_stop():
            sv.state["ballast"] = np.full(100_000, sv.global_step, "uint8")
            sv.step()
            sv.log("validation", loss=abs(sv.global_step - 2))
    return sv


@pytest.mark.parametrize("has_trash", [False, True])
def test_with_no_room_for_one_more_an_old_checkpoint_makes_way(tmp_path, monkeypatch, capsys, has_trash):
    Path("drive").mkdir()
    file_systems.with_quota(monkeypatch, "drive", 380_000)
    if has_trash:
        file_systems.with_trash(monkeypatch, tmp_path / "drive/trash")
    assert scored("drive/run", 9, keep_last=3).status == "finished"
    assert saved_steps("drive/run") == [2, 8, 9]
    warnings = capsys.readouterr().err
    assert (warnings.count("warning"), warnings.count("removed to make room")) == (1, 1)


def test_the_newest_and_the_best_never_make_way(monkeypatch):
    file_systems.with_quota(monkeypatch, "run", 280_000)
    with pytest.raises(resumer.StorageError, match="intact, up to step 3"):
        scored("run", 6, keep_last=2)
    assert saved_steps("run") == [2, 3]


def test_no_message_claims_checkpoints_that_do_not_exist(monkeypatch):
    file_systems.with_quota(monkeypatch, "run", 50_000)
    with pytest.raises(resumer.StorageError, match="run has no checkpoint") as raised:
        scored("run", 2, keep_last=2)
    assert "intact" not in str(raised.value)


def test_emptying_a_file_for_the_trash_spares_a_backup_made_of_links(tmp_path, monkeypatch):
    file_systems.with_trash(monkeypatch, tmp_path / "trash")
    train("run", stop_at=4)
    shutil.copytree("run/checkpoints/step-00000004", "backup", copy_function=os.link)
    train("run")
    assert (saved_steps("run"), resumer.read_checkpoint("backup").step) == ([12, 16, 18], 4)
