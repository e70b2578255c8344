"""How each family reaches optimum-rbln 0.12: by the vendor's own loader where that is exact, else by `from_model`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..families import Architecture
from ..families.towers import TowerConfig
from ..results import Settings

FROM_PRETRAINED, FROM_MODEL = "from_pretrained", "from_model"

GUARD = "Compile with `rbln-quant compile`. This entry stops optimum-rbln's from_pretrained, which loads it wrongly."


@dataclass(frozen=True, kw_only=True)
class Route:
    """The defaults are those of a text model that the vendor's loader takes."""

    loader_fault: str | None = None  # what the vendor's from_pretrained would do with a quantized folder
    # The SDK sizes a decoder's graph by GPT-2's config keys where it finds them, and transformers never reads them for
    # these families. So text under this key stops the SDK with a TypeError, whichever of its loaders read the folder.
    guard_key: str = "n_layer"
    guard_gap: str | None = None  # when it does not
    split: tuple[str, ...] = ()  # linears whose rows the vendor's wrapper deals out to plain ones
    decoder_key: str | None = None  # under which rbln_config nests the decoder's options
    decoder_options: Callable[[int], Settings] = lambda chunk: {}
    tower_options: Callable[[Architecture, int], Settings] = lambda architecture, image_tokens: {}
    tower_entries: Callable[[TowerConfig], Settings] = lambda tower: {}  # that only the SDK reads in vision_config
    image_tokens: Callable[[Architecture], int] | None = None  # the default size of a tower that is compiled for one
    usual_chunk: int | None = None
    only_chunk: Callable[[Architecture], int] | None = None
    prefills_at_once: bool = False  # a prompt is bidirectional, so it must fit one chunk; windows are ignored
    causal_full_layers: bool = False  # only sliding layers see an image whole, where the vendor lets all layers
    eager_fault: str | None = None  # why only flash attention is right
    takes_mask: bool = True
    unsupported_cache: str | None = None
    reason: Callable[[Architecture], str | None] = lambda architecture: None

    @property
    def name(self) -> str:
        return FROM_MODEL if self.loader_fault else FROM_PRETRAINED


def _embeddings(chunk: int) -> Settings:
    return {"use_inputs_embeds": True}


def _causal_text(chunk: int) -> Settings:
    """A class with a mask and position ids prefills bidirectionally unless it has an image phase."""
    phases = ["prefill", "image_prefill", "decode"]  # as inside the multimodal model, which is fed embeddings
    return {"phases": phases, "image_prefill_chunk_size": chunk, "use_inputs_embeds": True}


def _delta_rule(chunk: int) -> Settings:
    return {"gdn_chunk_size": math.gcd(chunk, 128)}


def _patch_tower(architecture: Architecture, image_tokens: int) -> Settings:
    """Its length counts patches, in whole windows. It stays on one device, whose count need not suit its heads."""
    tower = TowerConfig(architecture)
    window = (tower.count("window_size") // tower.count("patch_size")) ** 2 if tower.has("window_size") else 1
    patches = image_tokens * tower.count("spatial_merge_size") ** 2
    return {"visual": {"max_seq_len": math.ceil(patches / window) * window, "num_devices": 1}}


def _pooled_tower(architecture: Architecture, image_tokens: int) -> Settings:
    return {"vision_tower": {"max_soft_tokens": image_tokens}}


def _patch_size(tower: TowerConfig) -> Settings:
    return {"spatial_patch_size": tower.count("patch_size")}


def _patch_count(tower: TowerConfig) -> Settings:
    return {"num_image_tokens": (tower.count("image_size") // tower.count("patch_size")) ** 2}


def _causal_images(architecture: Architecture) -> str | None:
    if architecture.config.get("use_bidirectional_attention") == "vision":
        return None
    return "the SDK lets an image's tokens attend to each other, and this model's use_bidirectional_attention does not"


_TRUNCATES = "would truncate the tower's float weights to integers"
_DROPS_SCALES = "never reaches its quantized loader for this class"
_ONLY_QKV = "would drop the scales of all but the queries, keys and values"
_FAILS = "cannot wrap this family's quantized layers"
_FLOAT_CACHE = "the SDK keeps Gemma 4's cache in float whatever it is asked"

_PATCHES = Route(tower_options=_patch_tower, image_tokens=lambda architecture: 1600)
_NESTED = Route(loader_fault=_DROPS_SCALES, decoder_key="language_model", decoder_options=_embeddings)
_DELTA = Route(
    loader_fault=_FAILS,
    split=("self_attn.q_proj", "linear_attn.in_proj_qkv"),
    decoder_options=_delta_rule,
    eager_fault="its eager graph starts a chunk at its least position, which padding makes 0",
)

# Families that the older SDKs are not known to run.
NEW_ROUTES = {
    "qwen2_vl": replace(_PATCHES, tower_entries=_patch_size),
    "qwen3_vl": _PATCHES,
    "qwen3_vl_moe": _PATCHES,
    "qwen2_5_vl": replace(_PATCHES, loader_fault=_TRUNCATES, tower_entries=_patch_size),
    "exaone4_5": replace(_PATCHES, loader_fault=_TRUNCATES),
    "qwen3_5": replace(_DELTA, tower_options=_patch_tower, image_tokens=_PATCHES.image_tokens),
    "qwen3_5_text": _DELTA,
    "gemma3": replace(_NESTED, only_chunk=lambda architecture: TowerConfig(architecture).count("mm_tokens_per_image")),
    "gemma4": replace(
        _NESTED,
        tower_options=_pooled_tower,
        image_tokens=lambda architecture: TowerConfig(architecture).count("default_output_length"),
        unsupported_cache=_FLOAT_CACHE,
        causal_full_layers=True,
        reason=_causal_images,
        guard_key="n_embd",  # this class counts its layers itself
    ),
    "gemma4_text": Route(
        loader_fault=_FAILS,
        decoder_options=lambda chunk: _causal_text(128),
        unsupported_cache=_FLOAT_CACHE,
        guard_key="n_embd",
        guard_gap="it is given neither `quantization` nor `use_inputs_embeds`",
    ),
    "idefics3": replace(_NESTED, decoder_key="text_model"),
    "llava": _NESTED,
    "llava_next": _NESTED,
    "paligemma": replace(_NESTED, prefills_at_once=True, tower_entries=_patch_count),
    "gpt_oss": Route(takes_mask=False),  # the masked operators have no sinks
    "phi": Route(loader_fault=_ONLY_QKV),
    "opt": Route(loader_fault=_ONLY_QKV),
}
_ROUTES = NEW_ROUTES | {"gemma3_text": Route(decoder_options=_causal_text, usual_chunk=256)}


def route_of(model_type: str) -> Route:
    return _ROUTES.get(model_type, Route())
