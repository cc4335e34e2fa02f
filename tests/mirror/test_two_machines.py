"""Two machines and one mirror, through random freezes, thaws, kills, outages, lost disks and rewinds.

RESUMER_TEST_SEEDS=200 tries that many histories.
"""

import os
import random
import shutil
from pathlib import Path

import pytest

from resumer.checkpoint import lineage
from resumer.checkpoint.stored import StoredCheckpoint
from resumer.mirror import claim
from tests import toy
from tests.mirror.machines import held
from tests.mirror.mirrors import contents, file_of, train

KEEP = 2
SETTINGS = (f"checkpoint.keep_last={KEEP}", "checkpoint.every=2")
PLACES_TO_FREEZE = [
    (120, [""]),
    (6, ["^step"]),
    (12, ["^move"]),
    (3, ["^move.*manifest", "^move.*run.json"]),
    (6, ["^remove.*/checkpoints/"]),
    (3, ["/owner/claims/"]),
]


@pytest.fixture(scope="module")
def weights_at(tmp_path_factory):
    run = tmp_path_factory.mktemp("every-step")
    toy.train(run, "checkpoint={every: 1, keep_last: null}")
    return {step: StoredCheckpoint.open(file_of(run, step).parent).manifest.files for step in range(1, 19)}


def claims():
    return {
        entry.token for entry in claim.claims_in(f"owner/claims/{p.name}" for p in Path("mirror").glob("*/claims/*"))
    }


def files():
    return {(name, data) for name, data in contents("mirror").items() if not name.startswith("owner")}


def own_token(machine):
    ledger = Path(machine.name, "mirror-claims")
    return ledger.read_text().split()[-1] if ledger.exists() else None


def assert_nothing_is_lost(before, now):
    """Only retention deletes, and only a second save of a step replaces it."""
    aside = [StoredCheckpoint.open(p.parent).manifest for p in Path("mirror").glob("set-aside/*/*/manifest.json")]
    for step, manifest in before.items():
        everywhere = [*now.values(), *aside]
        is_saved_again = any(m.progress.step == step and lineage.are_on_one_line(m, manifest) for m in everywhere)
        newer = {m.progress.step for m in everywhere if m.progress.step > step and lineage.leads_to(manifest, m)}
        assert is_saved_again or len(newer) >= KEEP, f"step {step} is lost"


class History:
    def __init__(self, seed, machines, weights_at):
        self.random, self.machines, self.weights_at = random.Random(seed), machines, weights_at
        self.held, self.outage, self.last_writer = {}, set(), None
        self.has_owned, self.last_saw = set(), {}  # by machine: whether its process ever held the claim, and what then
        self.may_be_replaced, self.old_tokens = set(), {}

    def event(self):
        machine, draw = self.random.choice(self.machines), self.random.random()
        if draw < 0.1 or (machine in self.outage and draw < 0.4):
            self.outage ^= {machine}
        elif machine.process and draw > 0.9:
            print(machine.name, "is killed")
            machine.kill()
            if draw > 0.96:
                shutil.rmtree(machine.name, ignore_errors=True)
        else:
            if not machine.process:
                self.start_some(machine, draw > 0.75 or max(self.held, default=0) == 18)
            most, counted = self.random.choice(PLACES_TO_FREEZE)
            self.run(machine, self.random.randint(1, most), counted)

    def start_some(self, machine, rewinds):
        if rewinds and self.held:
            self.start(machine, "rewind", "--to", self.random.choice([*self.held, 0]))
        else:
            self.start(machine, "train", *SETTINGS, stop_at=self.random.choice([None, 6, self.random.randint(1, 17)]))

    def start(self, machine, *command, **options):
        print(machine.name, *command, options)
        self.has_owned.discard(machine)
        self.may_be_replaced.discard(machine)
        self.old_tokens[machine] = own_token(machine)
        machine.start(*command, **options)

    def owns(self, machine):
        return own_token(machine) != self.old_tokens[machine] and claims() == {own_token(machine)}

    def run(self, machine, *order):
        was_replaced = machine in self.has_owned and own_token(machine) not in claims()
        is_deleting = (machine.frozen_at or "").startswith("remove")
        claims_before, files_before = claims(), files()
        machine.run(*order, is_cut_off=machine in self.outage)
        before, self.held = self.held, held()
        print(f"{machine.name}: {machine.frozen_at or machine.exit_code}; the mirror has {list(self.held)}")
        assert_nothing_is_lost(before, self.held)
        for step, manifest in self.held.items():
            for name in ("model.safetensors", "optimizer.safetensors"):
                assert manifest.files[name] == self.weights_at[step][name]
        if was_replaced and self.last_writer is not machine:  # it may only complete a removal that was its own to make
            assert files() <= files_before
            changed = {step for step in {*before, *self.held} if before.get(step) != self.held.get(step)}
            assert all(is_deleting and before[step] == self.last_saw[machine].get(step) for step in changed)
        elif self.owns(machine):
            self.has_owned.add(machine)
            self.last_saw[machine] = self.held
        if files() - files_before:
            self.last_writer = machine
        if claims() != claims_before:
            self.may_be_replaced.update(other for other in self.machines if other is not machine)
        assert "Traceback" not in machine.said
        assert machine.exit_code != 4 or machine in self.may_be_replaced


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESUMER_TEST_SEEDS", "2"))))
def test_no_checkpoint_of_the_rightful_run_is_lost_or_replaced(seed, machines, weights_at, undisturbed):
    train("first", *SETTINGS, stop_at=1)  # else each machine might begin a run of its own
    history = History(seed, machines, weights_at)
    for _ in range(40):
        history.event()
    history.outage.clear()
    for machine in history.random.sample(machines, 2):
        if machine.process:
            history.run(machine)
    for machine in machines:
        history.start(machine, "train", *SETTINGS)
        history.run(machine)
        assert machine.exit_code == 0, machine.said
        toy.assert_same_run(machine.name, undisturbed)
    assert train("empty", *SETTINGS).supervisor.resumed_from.step == 18
    toy.assert_same_run("empty", undisturbed)
