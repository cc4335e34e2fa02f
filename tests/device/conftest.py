import os
import shutil

import pytest

from tests.device import plug_in
from tests.device.cards import KIND


@pytest.fixture(scope="session")
def with_device(tmp_path_factory):
    """The environment in which a new process has the device."""
    if KIND != "fake":
        return dict(os.environ)
    if not shutil.which("g++"):
        pytest.skip("building the test device needs g++")
    return os.environ | plug_in.environment(tmp_path_factory.mktemp("device"))
