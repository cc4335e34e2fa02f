"""A kill undoes steps, but not what they did on disk. Done a second time, that must not fail.

A script that keeps its last five models would else crash at every resume, on deleting one that is gone.
"""

import os
import shutil
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from resumer.script import modules
from resumer.script.patching import Patches


def _is_gone(path: Any) -> bool:
    return not os.path.lexists(path)


_REPEATED = (
    (shutil, "rmtree", FileNotFoundError, _is_gone),
    (os, "remove", FileNotFoundError, _is_gone),
    (os, "unlink", FileNotFoundError, _is_gone),
    (os, "rmdir", FileNotFoundError, _is_gone),
    (Path, "unlink", FileNotFoundError, _is_gone),
    (Path, "rmdir", FileNotFoundError, _is_gone),
    (Path, "mkdir", FileExistsError, os.path.isdir),
    (os, "mkdir", FileExistsError, os.path.isdir),
    (os, "makedirs", FileExistsError, os.path.isdir),
)


def allow_repeats(patches: Patches, may_repeat: Callable[[], bool]) -> None:
    """Only for the script's own calls: a library may ask by trying."""

    def lenient(function: Any, error: type[OSError], is_done: Callable[[Any], bool]) -> Any:
        @wraps(function)
        def unless_done(*arguments: Any, **keywords: Any) -> None:
            try:
                function(*arguments, **keywords)
            except error:
                is_the_scripts = modules.is_rewritten(sys._getframe(1).f_globals)
                if not (is_the_scripts and may_repeat() and arguments and is_done(arguments[0])):
                    raise

        return unless_done

    for owner, name, error, is_done in _REPEATED:
        patches.set(owner, name, lenient(getattr(owner, name), error, is_done))
