"""What a script's objects do as they are freed, they do under resumer too."""

import gzip

import pytest

from tests import processes
from tests.script.running import project, result, run

OPENS = """
import gzip, json, os, signal, numpy as np, paddle
class Report:
    def __del__(self, write=os.write):
        write(1, json.dumps("freed").encode())
class Ones(paddle.io.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return np.ones(1, "float32")
report, plain, packed = Report(), open("plain", "wb"), gzip.open("packed", "wt")
plain.write(b"plain"), packed.write("packed")
net = paddle.nn.Linear(1, 1)
opt = paddle.optimizer.SGD(0.01, parameters=net.parameters())
"""
STOPS = """
def forever():
    while True: yield 1
numbers = forever()
for x in paddle.io.DataLoader(Ones()):
    (net(x) * next(numbers)).sum().backward()
    opt.step()
    os.kill(os.getpid(), signal.SIGTERM)
"""
SUPERVISED = """
import resumer
with resumer.Supervisor("run", model=net, optimizer=opt, steps=2) as sv:
    for x in sv.batches(Ones(), batch_size=2):
        sv.minimize(net(x).sum())
        sv.step()
"""


def start(folder, source, is_under_run=True):
    (folder / "own.py").write_text(source)
    if is_under_run:
        return processes.cli("run", "own.py", cwd=folder)
    return processes.python("own.py", cwd=folder)


def left_open(folder):
    return (folder / "plain").read_bytes(), gzip.decompress((folder / "packed").read_bytes())


@processes.posix_only
@pytest.mark.parametrize(("loop", "code"), [(STOPS, 143), (SUPERVISED, 0)], ids=["a stopped script", "a Supervisor"])
def test_the_variables_are_freed_while_python_is_still_whole(tmp_path, loop, code):
    ended = start(tmp_path, OPENS + loop, is_under_run=loop is STOPS)
    assert ended.returncode == code and ended.stdout.endswith('"freed"'), ended.stderr
    assert left_open(tmp_path) == (b"plain", b"packed")


def test_open_files_are_complete_even_if_they_are_never_freed(tmp_path):
    leak = "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(globals()))\n"
    last_words = "import atexit; atexit.register(packed.write, ' at exit')\n"
    assert start(tmp_path, OPENS.replace("paddle\n", "paddle\n" + leak, 1) + last_words).returncode == 0
    assert left_open(tmp_path) == (b"plain", b"packed at exit")


def test_what_was_made_before_paddle_was_imported_ends_the_same_way(tmp_path):
    early = """
import ctypes, gzip, json, os
class Report:
    def __del__(self):
        os.write(1, json.dumps("freed").encode())
report, plain, packed = Report(), open("plain", "wb"), gzip.open("packed", "wt")
report.itself = report
ctypes.pythonapi.Py_IncRef(ctypes.py_object([plain, packed]))
import paddle
plain.write(b"plain"), packed.write("packed")
"""
    assert start(tmp_path, early).stdout == '"freed"'
    assert left_open(tmp_path) == (b"plain", b"packed")


def test_variables_that_a_library_holds_to_the_last_are_still_freed(tmp_path):
    held = "import sys; report.itself, sys.hook = report, lambda: None\n"
    source = OPENS.replace('json.dumps("freed").encode()', 'b"freed"') + held
    assert start(tmp_path, source).stdout == start(tmp_path, source, is_under_run=False).stdout == "freed"


@processes.posix_only
def test_a_functions_model_is_freed_as_it_returns(tmp_path):
    (project(tmp_path / "p") / "own.py").write_text("""
import gc, weakref, paddle
def train():
    net = paddle.nn.Linear(1, 1)
    opt = paddle.optimizer.SGD(0.01, parameters=net.parameters())
    for epoch in range(2):
        for step in range(4):
            loss = net(paddle.ones([1])).sum()
            loss.backward()
            opt.step()
    return weakref.ref(net)
gc.disable()
print("final", train()(), train()())
""")
    assert run(tmp_path / "p", "own.py", at=13).code == 143
    assert result(run(tmp_path / "p", "own.py")) == ["final None None"]
