"""A finished folder that another program wrote, kept with its checksums until it is published."""

import shutil
from pathlib import Path

from ..progress import log
from .checksums import digest, is_intact, read_sealed, receipt_for, sealed
from .files import write_whole
from .staging import Staging


class KeptFolder:
    """`job` is everything that the folder's content depends on."""

    def __init__(self, staging: Staging, job: object) -> None:
        self._staging = staging
        self.root = staging.root / digest(job)
        self.path = self.root / "output"
        self._record = self.root / "records" / "output.json"

    def _files(self) -> dict[str, Path]:
        return {str(path.relative_to(self.path)): path for path in self.path.rglob("*") if path.is_file()}

    def resume(self) -> bool:
        """Whether an earlier run left the folder finished and intact. If not, all earlier work is cleared away."""
        receipts, files = read_sealed(self._record), self._files()
        if receipts and all(is_intact(self.path / name, receipt) for name, receipt in receipts.items()):
            for name in files.keys() - receipts.keys():  # links to the user's files, from a publishing that failed
                files[name].unlink()
            log.warning("Resuming: the work was already finished.")
            return True
        if self._record.exists():
            log.warning("Redoing damaged work: %s.", self.path)
        for job in self._staging.jobs():
            shutil.rmtree(job)
        self._record.parent.mkdir(parents=True)
        return False

    def seal(self) -> None:
        write_whole(self._record, sealed({name: receipt_for(path) for name, path in self._files().items()}))
