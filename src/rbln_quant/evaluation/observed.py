"""What scoring keeps of one model."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from ..formats.sentence_modules import SentenceModules
from ..notes import Note
from .streams import Subject
from .tally import Tally

if TYPE_CHECKING:
    from .tasks import Outcome


@dataclass
class Observed:
    """One model's figures for each window and question, in the same order for every model, so that they pair up."""

    subject: Subject
    modules: SentenceModules | None  # if its embeddings are compared
    text: Tally
    images: Tally
    by_kind: dict[str, Tally]  # of the text
    notes: list[Note] = field(default_factory=list)
    cosines: list[Tensor] = field(default_factory=list)
    tasks: dict[str, "Outcome"] = field(default_factory=dict)
