import os

import pytest

from tests.processes import ROOT

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each child process would compile the package again
pytest.register_assert_rewrite("tests.toy")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The toy job, trained straight through. Only to be read."""
    from tests import toy

    run_dir = tmp_path_factory.mktemp("undisturbed")
    toy.train(run_dir)
    return run_dir
