import os
import shutil
import subprocess
from pathlib import Path

import paddle
import pytest

from tests.device.cards import KIND


@pytest.fixture(scope="session")
def with_device(tmp_path_factory):
    """The environment in which a new process has the device. Paddle looks for plug-ins only as it is imported."""
    if KIND != "fake":
        return dict(os.environ)
    if not shutil.which("g++"):
        pytest.skip("building the test device needs g++")
    folder = tmp_path_factory.mktemp("plug-in")
    source, library = Path(__file__).with_name("fake.cc"), folder / "libfake.so"
    options = ["-std=c++17", "-shared", "-fPIC", f"-I{paddle.sysconfig.get_include()}"]
    subprocess.run(["g++", *options, source, "-o", library], check=True)
    return os.environ | {
        "CUSTOM_DEVICE_ROOT": str(folder),
        "FAKE_DIR": str(tmp_path_factory.mktemp("collectives")),
        "FLAGS_use_stride_kernel": "0",
        "FLAGS_allocator_strategy": "naive_best_fit",
    }
