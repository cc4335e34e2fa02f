"""What a killed start had done on disk is done again without an error."""

from tests import processes
from tests.script.running import project, run

KEEPS_TWO = """
import os, pathlib, shutil, paddle
net = paddle.nn.Linear(1, 1)
opt = paddle.optimizer.SGD(0.01, parameters=net.parameters())
for step in range(9):
    net(paddle.ones([1])).sum().backward()
    opt.step()
    os.makedirs(f"kept/{step}")
    open(f"kept/{step}.txt", "w").close()
    pathlib.Path(f"by-path/{step}").mkdir(parents=True)
    pathlib.Path(f"by-path/{step}.txt").touch()
    if step >= 2:
        pathlib.Path(f"by-path/{step - 2}").rmdir()
        pathlib.Path(f"by-path/{step - 2}.txt").unlink()
        shutil.rmtree(f"kept/{step - 2}")
        os.remove(f"kept/{step - 2}.txt")
print("final", *sorted(os.listdir("kept")))
os.remove("never there")
"""


def test_a_script_that_deletes_its_old_models_goes_on_after_a_kill(tmp_path):
    folder = project(tmp_path / "project")
    (folder / "own.py").write_text(KEEPS_TWO)
    assert run(folder, "own.py", every=100, at=3).code == 143
    assert run(folder, "own.py", every=100, at=5, number=processes.KILL).code == -9
    last = run(folder, "own.py", every=100)
    assert "final 7 7.txt 8 8.txt" in last.out, last.err
    assert sorted(path.name for path in (folder / "by-path").iterdir()) == ["7", "7.txt", "8", "8.txt"]
    assert last.code == 1 and "FileNotFoundError" in last.err and "never there" in last.err
