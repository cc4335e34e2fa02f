"""The floors of docs/architecture.md, and what the package assumes of the system."""

import ast
import subprocess
import sys

from tests import toy
from tests.processes import ROOT

FLOORS = [
    {"errors", "wording", "config", "checkpoint", "runfolder", "mirror"},
    {"state", "data", "optim", "distributed", "metrics", "importing", "exporting"},
    {"engine"},
    {"trainer", "supervisor", "script"},
    {"check", "launch"},
    {"cli", "__main__", "__init__"},
]
SOURCES = [path for path in (ROOT / "resumer").rglob("*.py") if "template" not in path.parts]


def floor_of(part):
    return next(number for number, parts in enumerate(FLOORS) if part in parts)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_downwards_and_floor_0_has_no_paddle():
    wrong = []
    for path in SOURCES:
        floor = floor_of(path.relative_to(ROOT / "resumer").parts[0].removesuffix(".py"))
        for top, *rest in imports_of(path):
            if (top == "resumer" and rest and floor_of(rest[0]) > floor) or (top == "paddle" and floor == 0):
                wrong.append(f"{path.relative_to(ROOT)} imports {'.'.join([top, *rest])}")
    assert wrong == []


def test_reading_a_checkpoint_does_not_load_paddle(undisturbed):
    code = "import resumer, sys; assert resumer.read_checkpoint(sys.argv[1]).tensors; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, undisturbed]).returncode == 0


WITHOUT_POSIX = """
import importlib, mmap, os, pkgutil, signal, sys
import filelock, paddle, tensorboardX

for module, names in [
    (signal, "SIGUSR1 SIGUSR2 SIGHUP SIGKILL SIGTSTP SIGSTOP SIGCONT pthread_sigmask"),
    (os, "fork killpg setpgid sched_getaffinity O_DIRECT posix_fadvise"),
    (mmap, "MAP_PRIVATE MADV_HUGEPAGE MADV_DONTFORK"),
]:
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))

import resumer
from tests import toy

for found in pkgutil.walk_packages(resumer.__path__, "resumer."):
    importlib.import_module(found.name)
toy.train(sys.argv[1], stop_at=7)
toy.train(sys.argv[1])
"""


def test_it_imports_and_trains_without_what_windows_lacks(tmp_path, undisturbed):
    assert subprocess.run([sys.executable, "-c", WITHOUT_POSIX, tmp_path / "run"]).returncode == 0
    toy.assert_same_run(tmp_path / "run", undisturbed)
