"""What a command has to say beside its result. Logic reads a note's code and severity, and never its text."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from .results import Noted, NoteRecord, Severity


@dataclass(frozen=True)
class Note:
    code: str
    text: str  # for the terminal, and for files that stay on this machine
    _: KW_ONLY
    severity: Severity = "info"
    shared: str | None = None  # for cards, reports and uploads, if `text` has local names or any of the data

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.severity == "warning" else self.text

    def record(self) -> NoteRecord:
        return NoteRecord(code=self.code, severity=self.severity, text=self.shared or self.text)


def noted(notes: Iterable[Note]) -> Noted:
    """As manifests and results hold them. A gate's failures, and advice on them, are listed apart."""
    listed = list(dict.fromkeys(notes))
    sentences = [str(note) for note in listed if note.severity in ("info", "warning")]
    return Noted(notes=sentences, note_records=[note.record() for note in listed])


def shared_notes(holder: Noted) -> list[Note]:
    return [Note(each["code"], each["text"], severity=each["severity"]) for each in holder["note_records"]]


def texts(notes: Iterable[Note], severity: Severity) -> list[str]:
    return [note.text for note in notes if note.severity == severity]
