"""Notice a source that changes while it is being read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..errors import RblnQuantError, some
from .adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from .checkpoint import CONFIG, INDEX, Checkpoint
from .files import Stamp
from .manifest import MANIFEST
from .producers import SETTINGS_FILES
from .repository import Folder


def watched_files(checkpoint: Checkpoint) -> list[tuple[Folder, str]]:
    """Every file that the output depends on, including those whose absence it depends on."""
    files = [CONFIG, INDEX, MANIFEST, *SETTINGS_FILES, *checkpoint.shards, *checkpoint.companions]
    watched = [(checkpoint.folder, file) for file in files]
    if checkpoint.adapter:
        watched += [(checkpoint.adapter.folder, file) for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    return watched


class SourceWatch:
    """Compares each file with what it was when it was first read, which for a shard is when its header was."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._first = {(folder, file): folder.first_stamp(file) for folder, file in watched_files(checkpoint)}
        self._companions = {(checkpoint.folder, file) for file in checkpoint.companions}

    def stamps(self, *, companions: bool) -> list[Stamp | None]:
        return [stamp for key, stamp in self._first.items() if companions or key not in self._companions]

    def check(self) -> None:
        changed = [(folder, file) for (folder, file), stamp in self._first.items() if folder.stamp(file) != stamp]
        if changed:
            raise RblnQuantError(
                f"{some(folder.where(file) for folder, file in changed)} changed during the run, so the result could "
                "mix two models and was not published. Run the same command again once nothing writes there."
            )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """A file that is swapped under a reader can cause any error, so report the swap instead."""
        try:
            yield
        except Exception:
            self.check()
            raise


@contextmanager
def watching(*checkpoints: Checkpoint) -> Iterator[None]:
    """Refuse what was computed meanwhile if any of their files changed."""
    with ExitStack() as stack:
        for watch in map(SourceWatch, checkpoints):
            stack.enter_context(watch.blamed())
            stack.callback(watch.check)
        yield
