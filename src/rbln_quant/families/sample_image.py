"""A random image as a family's processor would hand it over, made from the config alone. This imports torch."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from .architecture import Architecture

_SIDES = (3, 4)  # in tokens, where the family lets an image have any size


@dataclass(frozen=True)
class SampleImage:
    tokens: list[int]  # that stand for it in a prompt
    tensors: dict[str, Tensor]  # those of several sequences join along the first dimension
    types: str | None = None  # the input that gives each token's type
    marked: int | None = None  # the token whose type is 1
    reserved: frozenset[int] = frozenset()  # tokens that text must not hold

    def inputs(self, ids: Sequence[int]) -> dict[str, Tensor]:
        """The processor's outputs, other than the ids and their mask, for one sequence."""
        if self.types is None:
            return dict(self.tensors)
        return self.tensors | {self.types: torch.tensor([[int(token == self.marked) for token in ids]])}


def _pixels(*shape: int) -> Tensor:
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


def _square(tower: Any, *leading: int) -> Tensor:
    return _pixels(*leading, tower.num_channels, tower.image_size, tower.image_size)


def _side(tower: Any) -> int:
    """In patches."""
    return int(tower.image_size // tower.patch_size)


def _patches(config: Any, most: int) -> SampleImage:
    tower = config.vision_config
    rows, columns = _SIDES if most >= 16 else (1, 1)
    grid = torch.tensor([[1, rows * tower.spatial_merge_size, columns * tower.spatial_merge_size]])
    pixels = _pixels(int(grid.prod()), tower.in_channels * tower.temporal_patch_size * tower.patch_size**2)
    return SampleImage([config.image_token_id] * rows * columns, {"pixel_values": pixels, "image_grid_thw": grid})


def _qwen(config: Any, most: int) -> SampleImage:
    image = _patches(config, most)
    tokens = [config.vision_start_token_id, *image.tokens, config.vision_end_token_id]
    return replace(image, tokens=tokens, types="mm_token_type_ids", marked=config.image_token_id)


def _gemma3(config: Any, most: int) -> SampleImage:
    tokens = [config.boi_token_id, *[config.image_token_id] * config.mm_tokens_per_image, config.eoi_token_id]
    tensors = {"pixel_values": _square(config.vision_config, 1)}
    return SampleImage(tokens, tensors, types="token_type_ids", marked=config.image_token_id)


def _gemma4(config: Any, most: int) -> SampleImage:
    """Patches are padded to the most that the tower takes, at position -1."""
    tower = config.vision_config
    (rows, columns), pool = _SIDES if most >= 16 else (1, 1), tower.pooling_kernel_size
    places = torch.cartesian_prod(torch.arange(rows * pool), torch.arange(columns * pool)).flip(1)
    padding = (0, 0, 0, most * pool**2 - len(places))
    tensors = {
        "pixel_values": torch.nn.functional.pad(_pixels(1, len(places), 3 * tower.patch_size**2), padding),
        "image_position_ids": torch.nn.functional.pad(places[None], padding, value=-1),
    }
    tokens = [config.boi_token_id, *[config.image_token_id] * rows * columns, config.eoi_token_id]
    return SampleImage(tokens, tensors, types="mm_token_type_ids", marked=config.image_token_id)


def _idefics3(config: Any, most: int) -> SampleImage:
    count = _side(config.vision_config) ** 2 // config.scale_factor**2
    return SampleImage([config.image_token_id] * count, {"pixel_values": _square(config.vision_config, 1, 1)})


def _llava(config: Any, most: int) -> SampleImage:
    tower = config.vision_config
    if tower.model_type == "pixtral":
        rows, columns = (min(side, _side(tower)) for side in _SIDES)
        size = [rows * tower.patch_size, columns * tower.patch_size]
        tensors = {"pixel_values": _pixels(1, tower.num_channels, *size), "image_sizes": torch.tensor([size])}
        return SampleImage([config.image_token_id] * rows * columns, tensors)
    return SampleImage([config.image_token_id] * _tile_tokens(config), {"pixel_values": _square(tower, 1)})


def _tile_tokens(config: Any) -> int:
    count = _side(config.vision_config) ** 2
    if config.vision_config.model_type == "clip_vision_model":  # which has a class token
        count += 1
    if config.vision_feature_select_strategy == "default":  # which drops the first token
        count -= 1
    return count


def _llava_next(config: Any, most: int) -> SampleImage:
    """The whole image, then the tiles of the smallest grid, with a token at the end of each row of patches."""
    tower = config.vision_config
    height, width = min(config.image_grid_pinpoints, key=lambda size: (size[0] * size[1], size[0]))
    rows, columns = height // tower.image_size, width // tower.image_size
    count = _tile_tokens(config) + rows * _side(tower) * (columns * _side(tower) + 1)
    tensors = {"pixel_values": _square(tower, 1, 1 + rows * columns), "image_sizes": torch.tensor([[height, width]])}
    return SampleImage([config.image_token_id] * count, tensors)


def _paligemma(config: Any, most: int) -> SampleImage:
    """The whole prompt is the prefix, whose type is 0."""
    tokens = [config.image_token_id] * _side(config.vision_config) ** 2
    return SampleImage(tokens, {"pixel_values": _square(config.vision_config, 1)}, types="token_type_ids")


_MAKERS: dict[str, Callable[[Any, int], SampleImage]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"), _qwen),
    "exaone4_5": _patches,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "idefics3": _idefics3,
    "llava": _llava,
    "llava_next": _llava_next,
    "paligemma": _paligemma,
}


def sample_image(architecture: Architecture, most_tokens: int | None) -> SampleImage:
    """`most_tokens` is what the tower is compiled for, in a family whose images vary in size."""
    config = AutoConfig.for_model(**copy.deepcopy(architecture.float_config()))
    reserved = [value for key, value in config.to_dict().items() if key.endswith(("_token_id", "_token_index"))]
    image = _MAKERS[architecture.model_type](config, most_tokens or 0)
    return replace(image, reserved=frozenset(token for token in reserved if isinstance(token, int)))
