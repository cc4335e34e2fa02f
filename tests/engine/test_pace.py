"""checkpoint.every: auto."""

from itertools import pairwise

import pytest
from click.testing import CliRunner

import resumer
from resumer.cli import resumer_command
from resumer.engine import pace
from resumer.engine.pace import Effort, Pace
from tests import toy


def simulate(seconds, step=0.1, held=0.0, wall=0.0, cpu=0.0, slowdown=1.0, size=0):
    """A run on a made-up clock. Gives the times of its saves, and the share of the time that they cost."""
    rule, now, ends, saves, steps = Pace(0.0), 0.0, 0.0, [], 0
    while now < seconds:
        took = step * slowdown if now < ends else step
        now, steps = now + took, steps + 1
        rule.step_took(took)
        if now >= ends:
            rule.save_ended(Effort(wall, cpu))
        if rule.is_due(now, lambda: size):
            saves.append(now)
            rule.save_began(now, held)
            now += held
            ends = now + wall
    return saves, 1 - steps * step / now


def gaps(saves):
    return [later - earlier for earlier, later in pairwise(saves)]


@pytest.mark.parametrize(
    "costs", [{"held": 0.5}, {"held": 0.1, "wall": 2.0, "slowdown": 2.0}, {"held": 0.01, "wall": 1.0, "slowdown": 5.0}]
)
def test_saves_cost_about_a_hundredth_of_the_time_wherever_the_cost_falls(costs):
    assert 0.008 < simulate(3000, **costs)[1] < 0.012


def test_waiting_for_a_slow_disk_costs_nothing_but_the_writers_cpu_time_counts():
    assert max(gaps(simulate(100, held=0.002, wall=0.5, cpu=0.003)[0])) < 1.2
    assert min(gaps(simulate(100, held=0.002, wall=0.5, cpu=0.2)[0])) > 20


def test_saves_are_between_a_second_and_five_minutes_apart_and_never_overlap():
    assert min(gaps(simulate(30, step=0.01)[0])) >= 1
    assert gaps(simulate(2000, held=30)[0]) == pytest.approx([300] * 6, abs=0.2)
    assert min(gaps(simulate(100, wall=7)[0])) >= 7


def test_a_large_state_is_not_saved_at_once_to_learn_what_that_costs():
    assert simulate(400, size=10**9)[0][0] == pytest.approx(200, abs=0.2)
    assert simulate(400, size=10**6)[0][0] == pytest.approx(1, abs=0.2)


def test_one_slow_save_does_not_put_off_the_next():
    rule = Pace(0.0)
    for now, held in [(1, 0.01), (2, 0.01), (3, 2.0)]:
        rule.save_began(now, held)
        rule.step_took(0.1)
        rule.save_ended(Effort())
    assert rule.is_due(5.1, lambda: 0)


def test_it_changes_no_result_and_does_not_flood_the_mirror(undisturbed, monkeypatch):
    monkeypatch.setattr(pace, "SHORTEST", 0.0)
    monkeypatch.setattr(pace, "SHARE", 1e9)
    settings = ("checkpoint.every=auto", "checkpoint.mirror=mirror", "checkpoint.background=false")
    toy.train("run", *settings)
    toy.assert_same_run("run", undisturbed)
    toy.assert_same_run("mirror", undisturbed)
    with open("run/train.log", encoding="utf-8") as file:
        log = file.read()
    assert log.count("saved step") >= 18 and log.count("mirrored step") <= 8


def test_a_misspelt_interval_is_told_of_auto():
    with pytest.raises(resumer.ConfigError, match="or write auto"):
        toy.config("run", "checkpoint.every=automatic")


def test_a_new_project_saves_automatically_and_shares_frozen_tensors():
    assert CliRunner().invoke(resumer_command, ["new", "mine"]).exit_code == 0
    settings = resumer.load_config("mine/config.yaml").checkpoint
    assert (settings.every, settings.share_frozen) == ("auto", True)
