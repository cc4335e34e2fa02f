"""A rewind reaches the mirror, and the mirror never undoes one."""

import shutil
from pathlib import Path

from tests import toy
from tests.mirror.mirrors import contents, lose, rewind, set_aside, train

ALL = "checkpoint.keep_last=null"


def resumed(run_dir, *overrides, **options):
    checkpoint = train(run_dir, ALL, *overrides, **options).supervisor.resumed_from
    return checkpoint and checkpoint.step


def test_a_rewind_reaches_the_mirror_at_once_and_can_be_undone(undisturbed):
    train("run", ALL, stop_at=14)
    assert "mirror is rewound too" in rewind("run", "--to", 8).output
    assert (toy.saved_steps("mirror"), set_aside("mirror")) == ([4, 6, 8], [12, 14])
    assert toy.rows("mirror")[-1]["step"] == 8
    assert toy.rows("mirror/set-aside/0001-rewound")[-1]["step"] == 14
    rewind("run", "--to", "set-aside/0001-rewound/step-00000014")
    assert resumed("new") == 14
    toy.assert_same_run("new", undisturbed)


def test_without_the_credentials_the_next_start_completes_the_rewind(url):
    train("run", ALL, mirror=url, stop_at=14)
    said = rewind("run", "--to", 8).output
    assert "not rewound yet: the run folder does not hold the URL's credentials" in said
    assert toy.saved_steps("mirror")[-1] == 14
    assert resumed("run", mirror=url, stop_at=9) == 8
    assert (toy.saved_steps("mirror"), set_aside("mirror")) == ([4, 6, 8, 9], [12, 14])


def test_the_full_url_can_be_given(url):
    train("run", ALL, mirror=url, stop_at=14)
    rewind("run", "--to", 8)
    said = rewind("run", "--to", 8, "--mirror", url).output
    assert "is rewound too" in said
    assert "hunter2" not in said
    assert resumed("new", mirror=url, stop_at=9) == 8


def test_a_rewind_to_zero_is_not_undone(url):
    train("run", mirror=url, stop_at=10)
    rewind("run", "--to", 0)
    assert resumed("run", "seed=1", mirror=url, stop_at=2) is None
    assert toy.saved_steps("mirror") == [2]
    assert toy.rows("mirror") == toy.rows("run")


def test_a_step_that_only_the_mirror_has_can_be_rewound_to():
    train("run", ALL, stop_at=14)
    lose("run")
    train("run", ALL)
    assert 8 not in toy.saved_steps("run")
    assert rewind("run", "--to", 8).exit_code == 0
    assert toy.saved_steps("mirror") == [4, 6, 8]


def test_a_run_folder_on_an_abandoned_branch_follows_the_mirror(capsys):
    train("stale", ALL, stop_at=16)
    rewind("fresh", "--to", 8, "--mirror", "mirror")
    train("fresh", ALL, "optimizer.learning_rate=0.1", stop_at=10)
    toy.train("fresh", ALL, "optimizer.learning_rate=0.1")
    assert resumed("stale", "optimizer.learning_rate=0.1") == 10
    assert "rewound elsewhere" in capsys.readouterr().err
    assert set_aside("stale") == [12, 16]
    toy.assert_same_run("stale", "fresh")


def test_a_rewind_made_out_of_reach_outranks_all_that_the_mirror_has_since(url):
    train("here", ALL, mirror=url, stop_at=8)
    train("there", ALL, stop_at=16)
    rewind("there", "--to", 12)
    train("there", ALL, stop_at=14)
    rewind("here", "--to", 8)  # its newest, but not the run's
    assert resumed("here", mirror=url, stop_at=9) == 8
    assert toy.saved_steps("mirror") == [4, 6, 8, 9]
    assert set_aside("mirror") == [12, 14, 16]


def test_rewinding_a_copy_of_the_run_folder_leaves_the_mirror_alone():
    train("run", stop_at=10)
    shutil.copytree("run", "copy")
    before = contents("mirror")
    assert "not rewound yet" in rewind("copy", "--to", 8).output
    assert contents("mirror") == before


def test_a_mirror_that_was_named_and_cannot_be_used_stops_the_rewind():
    train("run", stop_at=10)
    Path("file").touch()
    outcome = rewind("run", "--to", 8, "--mirror", "file/mirror")
    assert (outcome.exit_code, toy.saved_steps("run")[-1]) == (1, 10)
    assert "nothing was rewound" in outcome.output
