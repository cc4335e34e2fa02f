"""`resumer check` on scripts."""

import json

from resumer.check import probe, report, trials
from tests import processes
from tests.script.running import project

OWN_LOOP = """
import sys, numpy as np, paddle, resumer
if "unseeded" not in sys.argv:
    resumer.seed(0)
else:
    paddle.seed(np.random.default_rng().integers(2**31))
model, weights, late = paddle.nn.Linear(2, 1), [1.0], {"scale": 1}
opt = paddle.optimizer.SGD(0.1, parameters=model.parameters())
track = {"weights": weights} if "tracked" in sys.argv else {}
with resumer.Supervisor("real-run", model=model, optimizer=opt, steps=50, track=track) as sv:
    for (x,) in sv.batches((np.ones((20, 2), "float32"),), 4):
        weights[0] *= 0.9
        late["scale"] = 2 if sv.global_step == 6 else 1
        sv.minimize(model(x).square().mean() * weights[0])
        sv.step()
raise AssertionError("the code after the loop must not run")
"""


def check(script, *arguments):
    def forked(assignment):
        return trials.Exit(processes.call(probe.carry_out, assignment))

    return trials.check(str(script), steps=8, start=forked, arguments=arguments)


def test_the_command_checks_a_script_without_a_supervisor(tmp_path):
    folder = project(tmp_path / "project")
    ended = processes.cli("check", "epochs.py", "--steps", 8, "--json", "--", "--lr=0.1", cwd=folder)
    findings = json.loads(ended.stdout)
    assert (ended.returncode, findings["job"], findings["verdict"], findings["unsaved"]) == (0, "script", "exact", [])
    assert not (folder / "runs").exists()


def test_hidden_state_in_a_script_is_not_exact(tmp_path):
    script = project(tmp_path / "project") / "epochs.py"
    hidden = "os.environ['N'] = os.getenv('N', '') + 'x'; loss = F.cross_entropy(logits, y) / len(os.environ['N'])"
    script.write_text("import os\n" + script.read_text().replace("loss = F.cross_entropy(logits, y)", hidden))
    findings = check(script)
    assert (findings.verdict, findings.difference.step) == ("not exact across a resume", findings.coverage.stop + 1)


def test_a_script_with_a_supervisor_is_checked_as_python_would_run_it(tmp_path):
    (script := tmp_path / "own.py").write_text(OWN_LOOP)
    untracked, tracked = check(script), check(script, "tracked")
    assert (untracked.job, untracked.verdict) == ("supervisor", "not exact across a resume")
    assert ("weights", "not saved") in [(suspect.name, suspect.fault) for suspect in untracked.suspects]
    assert "track={...}" in report.report("own.py", untracked, 200).plain
    assert (tracked.verdict, tracked.unsaved) == ("exact", ("late['scale']",))
    assert check(script, "unseeded").verdict == "not repeatable"
    assert not (tmp_path / "real-run").exists()
