"""Every family, by its model_type."""

from .relabelled import ERNIE, EXAONE, GRANITE, MINISTRAL, PHI3, SEED_OSS
from .spec import ModelSpec, Relabelling
from .text import GEMMA, GEMMA2, GEMMA3_TEXT, LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE

_SPECS: tuple[ModelSpec | Relabelling, ...] = (
    LLAMA,
    MISTRAL,
    QWEN2,
    QWEN3,
    GEMMA,
    GEMMA2,
    GEMMA3_TEXT,
    PHI3,
    MINISTRAL,
    EXAONE,
    GRANITE,
    SEED_OSS,
    ERNIE,
    QWEN3_MOE,
    MIXTRAL,
)
FAMILIES = {spec.model_type: spec for spec in _SPECS}
