"""The child's side of a launch."""

import faulthandler
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from resumer.cli.launching.post import DUMP_SIGNAL, Post
from resumer.errors import ResumerError
from resumer.ranks.lifetime import STOP_SIGNALS, die_with_parent


@dataclass
class Launched:
    """A callback that tells the launcher when training begins, and when the last save is done."""

    post: Post

    def on_start(self) -> None:
        self.post.write("training")

    def on_end(self) -> None:
        self.post.write("leaving")


def abort_quietly(post: Post) -> None:
    """Call it once Paddle has loaded, whose handler prints a C++ trace on stdout when a rank aborts for a dead peer."""
    if post.ranks > 1:
        signal.signal(signal.SIGABRT, signal.SIG_DFL)


@contextmanager
def answering_to(post: Post) -> Iterator[None]:
    """Enter it once the stop signals have handlers: the launcher starts a child with them held."""
    die_with_parent(post.launcher, even_if_hung=True)
    if DUMP_SIGNAL:  # the file stays open for good, since even the interpreter's exit can hang
        faulthandler.register(DUMP_SIGNAL, post.path("stacks").open("ab"), all_threads=True)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    except Exception as error:
        # Ranks fail together, or one because of another. Only the launcher can tell whose error is the cause.
        is_ours = isinstance(error, ResumerError)
        if post.ranks == 1 or not post.write("error", f"error: {error}\n" if is_ours else traceback.format_exc()):
            raise
        sys.exit(error.exit_code if isinstance(error, ResumerError) else 1)
