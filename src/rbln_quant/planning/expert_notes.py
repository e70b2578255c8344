"""What calibration showed of the experts."""

from collections.abc import Iterator, Mapping

from ..errors import some
from ..notes import Note
from ..results import FITTED, ProjectionRecord

FEW_TOKENS = 32


def idle_expert_notes(layers: Mapping[str, ProjectionRecord]) -> Iterator[Note]:
    """`layers` are the manifest's records, in which a routed expert's projections have its token count."""
    experts = {name.rpartition(".")[0]: record for name, record in layers.items() if "tokens" in record}
    idle = {name: record for name, record in experts.items() if record["tokens"] < FEW_TOKENS}
    if not idle:
        return
    unused = sum(record["tokens"] == 0 for record in idle.values())
    found = f"{len(idle)} of {len(experts)} experts saw fewer than {FEW_TOKENS} tokens, and {unused} of them none"
    outcome = "Their scales come from their weights alone, so they are as sound as the others'."
    if any(record["treatment"] == FITTED for record in idle.values()):
        outcome = "They are rounded with little or no fitting: more varied text (--data, --samples) may reach them."
    yield Note("idle_experts", f"{found}: {some(idle)}. {outcome}")
