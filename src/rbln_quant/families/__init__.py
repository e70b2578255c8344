"""What a model is: a spec for each family, and the architecture that a spec and a config.json give."""

from .architecture import Architecture
from .catalog import FAMILIES, UnsupportedModelError
from .qwen3_5 import OPTIONAL_KERNELS
from .spec import Adjustment, AttentionSpec, BlockSpec, Branch, InputGroup, ModelSpec, Relabelling, Role, Shape

__all__ = [
    "FAMILIES",
    "OPTIONAL_KERNELS",
    "Adjustment",
    "Architecture",
    "AttentionSpec",
    "BlockSpec",
    "Branch",
    "InputGroup",
    "ModelSpec",
    "Relabelling",
    "Role",
    "Shape",
    "UnsupportedModelError",
]
