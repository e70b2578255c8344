"""The vision-language families: a text decoder behind a tower and a projector, which stay in float."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .blocks import attention, gated_mlp, switched_biases
from .config import DecoderConfig
from .dense import EXAONE4, GEMMA, GEMMA2, GEMMA3_TEXT, LLAMA, MISTRAL, QWEN2, QWEN3, sizes
from .gemma4 import GEMMA4_TEXT, per_layer_tensors
from .qwen3_5 import QWEN3_5_TEXT
from .sample_image import (
    gemma3_image,
    gemma4_image,
    idefics3_image,
    llava_image,
    llava_next_image,
    paligemma_image,
    patches_image,
    qwen_image,
)
from .spec import BlockSpec, ModelSpec, Names, TowerSpec

_DECODER = "model.language_model"
# Index buffers that old releases of transformers saved, and the draft layers for speculative decoding.
_UNUSED = ("*.embeddings.position_ids", "mtp.*")
# As the decoder's own class names its modules, and as vLLM and transformers before 4.52 do.
_ALIASES = (
    (r"^model\.(language|text)_model\.", "model."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head$", "language_model.lm_head"),
    (r"^model\.(?!language_model\.)", ""),
    (r"^model\.vision_tower\.", "vision_tower.vision_model."),
    (r"^model\.vision_tower\.", "model.vision_tower.vision_model."),
)


_SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224, "patch_size": 16}
_CLIP_LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "image_size": 336,
    "patch_size": 14,
}
_MERGED = {"spatial_merge_size": 2, "depth": 32, "patch_size": 14}
_WINDOWED = _MERGED | {"hidden_size": 3584, "intermediate_size": 3420, "window_size": 112}
_QWEN_TOWER = TowerSpec(
    defaults=_MERGED | {"embed_dim": 1280, "mlp_ratio": 4},
    sample=qwen_image,
    placeholder="<|vision_start|>{}<|vision_end|>",
)
_QWEN3_TOWER = replace(
    _QWEN_TOWER, defaults=_MERGED | {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "patch_size": 16}
)


def _behind_a_tower(decoder: ModelSpec, *, model_type: str, class_name: str, **settings: Any) -> ModelSpec:
    shared: dict[str, Any] = {"names": Names(decoder=_DECODER), "unused": _UNUSED, "aliases": _ALIASES}
    outer = ModelSpec(
        model_type=model_type,
        class_name=f"{class_name}ForConditionalGeneration",
        defaults={},
        block=decoder.block,
        config_key="text_config",
        auto_class="AutoModelForImageTextToText",
        **shared | settings,
    )
    return outer.around(decoder)


def _with_visual(decoder: ModelSpec, *writers: str, **settings: Any) -> ModelSpec:
    """The Qwen-VL layout. `writers` are the modules of the tower whose output joins the residual stream."""
    return _behind_a_tower(
        decoder,
        renames=(
            # Some releases of transformers 5 add the decoder's prefix again on saving, to the tower too.
            (r"^model\.(language_model\.)+", f"{_DECODER}."),
            (r"^model\.language_model\.visual\.", "model.visual."),
            (r"^language_model\.lm_head\.", "lm_head."),
            (r"^language_model\.model\.", f"{_DECODER}."),
            (r"^(visual|language_model)\.", r"model.\1."),
            (r"^model\.(?=(embed_tokens|layers|norm)\.)", f"{_DECODER}."),
        ),
        passes_through=("model.visual.*",),
        stream_writers=tuple(f"model.visual.{name}.*" for name in writers),
        **settings,
    )


_QWEN2_VL_TEXT = replace(
    QWEN2,
    defaults=sizes(vocabulary=152064, hidden=8192, intermediate=29568, layers=80, heads=64, context=32768)
    | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"sliding_window": 4096, "max_window_layers": 80},
)
QWEN2_VL = _with_visual(
    _QWEN2_VL_TEXT, "merger.mlp.2", model_type="qwen2_vl", class_name="Qwen2VL", may_be_flat=True, tower=_QWEN_TOWER
)
QWEN2_5_VL = replace(
    QWEN2_VL,
    model_type="qwen2_5_vl",
    class_name="Qwen2_5_VLForConditionalGeneration",
    tower=replace(_QWEN_TOWER, defaults=_WINDOWED, gated=True),
)


def _qwen3_vl_block(config: DecoderConfig, index: int) -> BlockSpec:
    return attention(config, biased=switched_biases(config), head_norms=True) + gated_mlp(config)


_QWEN3_VL_TEXT = replace(
    QWEN3,
    defaults=sizes(vocabulary=151936, hidden=4096, intermediate=22016, layers=32, heads=32, context=128000)
    | {"num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5},
    block=_qwen3_vl_block,
)
QWEN3_VL = _with_visual(
    _QWEN3_VL_TEXT,
    "merger.linear_fc2",
    "deepstack_merger_list.*.linear_fc2",
    model_type="qwen3_vl",
    class_name="Qwen3VL",
    tower=_QWEN3_TOWER,
)
QWEN3_5 = _with_visual(
    QWEN3_5_TEXT, "merger.linear_fc2", model_type="qwen3_5", class_name="Qwen3_5", tower=_QWEN3_TOWER
)


def _without_draft_layer(config: DecoderConfig) -> dict[str, Any]:
    """The first published configs list the draft layer for speculative decoding after the model's own."""
    kinds = config.get("layer_types")
    return {"layer_types": kinds[:-1]} if isinstance(kinds, list) and len(kinds) == config.layers + 1 else {}


EXAONE4_5 = _with_visual(
    EXAONE4,
    model_type="exaone4_5",
    class_name="Exaone4_5_",
    repairs=_without_draft_layer,
    tower=TowerSpec(defaults=_WINDOWED, gated=True, sample=patches_image, placeholder="<vision>{}</vision>"),
)


def _switched_off_head(config: Mapping[str, Any]) -> tuple[str, ...]:
    """SigLIP's pooling head, which some checkpoints hold though their config leaves it out."""
    tower = config.get("vision_config")
    return ("model.vision_tower.head.*",) if isinstance(tower, dict) and tower.get("vision_use_head") is False else ()


def _with_projector(*decoders: ModelSpec, writers: tuple[str, ...] = (), **settings: Any) -> ModelSpec:
    """The LLaVA layout, whose published checkpoints have the language model with its head as a part."""
    return _behind_a_tower(
        decoders[0],
        decoders=decoders,
        unused_under=_switched_off_head,
        renames=(
            (r"^language_model\.lm_head\.", "lm_head."),
            (r"^(model\.)?language_model\.(model\.)?", f"{_DECODER}."),
            (r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower."),
            (r"^(multi_modal_projector\.|image_newline$)", r"model.\1"),
        ),
        passes_through=("model.vision_tower.*", "model.multi_modal_projector.*", "model.image_newline"),
        stream_writers=(*(f"model.multi_modal_projector.{name}.*" for name in writers), "model.image_newline"),
        **settings,
    )


_LLAMA_LIKE = (LLAMA, MISTRAL, QWEN2, QWEN3)
GEMMA3 = _with_projector(
    GEMMA3_TEXT,
    model_type="gemma3",
    class_name="Gemma3",
    tower=TowerSpec(
        defaults=_SIGLIP | {"mm_tokens_per_image": 256}, sample=gemma3_image, cheap={"do_pan_and_scan": False}
    ),
)
LLAVA = _with_projector(
    *_LLAMA_LIKE,
    writers=("linear_2",),
    model_type="llava",
    class_name="Llava",
    tower=TowerSpec(defaults=_SIGLIP, absent=_CLIP_LARGE, sample=llava_image),
)  # and Pixtral
LLAVA_NEXT = _with_projector(
    *_LLAMA_LIKE,
    writers=("linear_2",),
    model_type="llava_next",
    class_name="LlavaNext",
    tower=TowerSpec(defaults=_SIGLIP, absent=_CLIP_LARGE, sample=llava_next_image),
)
PALIGEMMA = _with_projector(
    GEMMA,
    GEMMA2,
    writers=("linear",),
    model_type="paligemma",
    class_name="PaliGemma",
    bidirectional=True,
    tower=TowerSpec(
        defaults=_SIGLIP,
        absent={"hidden_size": 1152, "intermediate_size": 4096, "num_hidden_layers": 27, "patch_size": 14},
        sample=paligemma_image,
        takes_suffix=True,
    ),
)

IDEFICS3 = _behind_a_tower(
    LLAMA,
    model_type="idefics3",
    class_name="Idefics3",
    tower=TowerSpec(
        defaults=_SIGLIP | {"hidden_size": 1152, "scale_factor": 2},
        sample=idefics3_image,
        cheap={"do_image_splitting": False},
    ),
    decoders=_LLAMA_LIKE,
    names=Names(decoder="model.text_model"),
    passes_through=("model.vision_model.*", "model.connector.*"),
    stream_writers=("model.connector.modality_projection.proj.*",),
)

GEMMA4 = _behind_a_tower(
    GEMMA4_TEXT,
    model_type="gemma4",
    class_name="Gemma4",
    tower=TowerSpec(
        defaults=_SIGLIP | {"num_hidden_layers": 16, "default_output_length": 280},
        gated=True,
        sample=gemma4_image,
        cheap={"max_soft_tokens": 70},
    ),
    bidirectional="vision",
    passes_through=(
        *(f"model.{part}.*" for part in ("vision_tower", "audio_tower", "embed_vision", "embed_audio")),
        *per_layer_tensors(_DECODER),
    ),
    token_tables=GEMMA4_TEXT.token_tables,
)

VISION_FAMILIES = (
    QWEN2_VL,
    QWEN2_5_VL,
    QWEN3_VL,
    EXAONE4_5,
    QWEN3_5,
    GEMMA3,
    GEMMA4,
    IDEFICS3,
    LLAVA,
    LLAVA_NEXT,
    PALIGEMMA,
)
