import shutil

import pytest

from tests import toy
from tests.cli import seeing
from tests.cli.seeing import answer, run


def test_a_run_a_checkpoint_and_a_file_in_one_can_be_named(undisturbed):
    assert [found["step"] for found in answer("verify", undisturbed)["checkpoints"]] == toy.saved_steps(undisturbed)
    copy = shutil.copytree(seeing.checkpoint(undisturbed, 16), "copy")
    for path in (seeing.checkpoint(undisturbed, 16), seeing.checkpoint(undisturbed, 16) / "state.json", copy):
        assert "1 checkpoint, none damaged" in run("verify", path)


@pytest.mark.parametrize("file", ["manifest.json", "model.safetensors", "optimizer.safetensors", "state.json"])
@pytest.mark.parametrize("harm", [seeing.flip_a_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_damage_to_an_older_checkpoint_is_found_and_named(undisturbed, file, harm):
    shutil.copytree(undisturbed, "run")
    harm(seeing.checkpoint("run", 16) / file)
    before = seeing.contents_of("run")
    damaged = [found for found in answer("verify", "run", code=1)["checkpoints"] if found["damage"]]
    assert [found["step"] for found in damaged] == [16]
    assert file in run("verify", seeing.checkpoint("run", 16), code=1)
    assert seeing.contents_of("run") == before


def test_a_checkpoint_under_the_name_of_another_step_is_damaged(undisturbed):
    shutil.copytree(undisturbed, "run")
    seeing.checkpoint("run", 16).rename(seeing.checkpoint("run", 17))
    assert "its manifest is that of step 16" in run("verify", "run", code=1)


def test_nothing_to_verify_is_no_success():
    seeing.killed("run", 2)
    assert "has no checkpoint" in run("verify", "run", code=3)
    assert "does not exist" in run("verify", "nowhere", code=3)
