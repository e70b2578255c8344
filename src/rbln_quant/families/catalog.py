"""Every family, by its model_type."""

from .gemma4 import GEMMA4_TEXT
from .layer_normed import OPT, PHI
from .mixtures import GRANITE_MOE, MIXTRAL, QWEN2_MOE, QWEN3_MOE, QWEN3_VL_MOE
from .qwen3_5 import QWEN3_5_TEXT
from .relabelled import ERNIE, EXAONE, GRANITE, MINISTRAL, PHI3, SEED_OSS
from .spec import ModelSpec, Relabelling
from .text import GEMMA, GEMMA2, GEMMA3_TEXT, LLAMA, MISTRAL, QWEN2, QWEN3
from .vision import VISION_FAMILIES

_SPECS: tuple[ModelSpec | Relabelling, ...] = (
    LLAMA,
    MISTRAL,
    QWEN2,
    QWEN3,
    GEMMA,
    GEMMA2,
    GEMMA3_TEXT,
    GEMMA4_TEXT,
    QWEN3_5_TEXT,
    PHI,
    OPT,
    PHI3,
    MINISTRAL,
    EXAONE,
    GRANITE,
    SEED_OSS,
    ERNIE,
    QWEN3_MOE,
    QWEN2_MOE,
    MIXTRAL,
    GRANITE_MOE,
    *VISION_FAMILIES,
    QWEN3_VL_MOE,
)
FAMILIES = {spec.model_type: spec for spec in _SPECS}
