"""What a model is: a spec for each family, and the architecture that a spec and a config.json give."""

from .architecture import Architecture
from .catalog import FAMILIES
from .refusals import UnsupportedModelError
from .spec import Adjustment, AttentionSpec, BlockSpec, Branch, Feed, ModelSpec, Relabelling, Role, Shape

__all__ = [
    "FAMILIES",
    "Adjustment",
    "Architecture",
    "AttentionSpec",
    "BlockSpec",
    "Branch",
    "Feed",
    "ModelSpec",
    "Relabelling",
    "Role",
    "Shape",
    "UnsupportedModelError",
]
