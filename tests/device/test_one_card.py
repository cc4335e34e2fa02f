import subprocess
import sys
from pathlib import Path


def test_on_one_card(with_device, tmp_path):
    """The tests of on_one_card.py, in a process of their own."""
    options = ["-p", "no:cacheprovider", "--basetemp", tmp_path / "inner", "--tb=short"]
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name("on_one_card.py"), *options]
    assert subprocess.run(command, env=with_device, timeout=900).returncode == 0
