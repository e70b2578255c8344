"""An image as each family's processor would hand it over, worked out from the config alone."""

import math
from dataclasses import dataclass, replace
from typing import Any

_SIDES = (3, 4)  # in tokens, where the family lets an image have any size


@dataclass(frozen=True)
class Pixels:
    """Stands for random values."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class SampleImage:
    tokens: list[int]  # that stand for it in a prompt
    tensors: dict[str, Any]  # Pixels, or nested lists; those of several sequences join along the first dimension
    types: str | None = None  # the input that gives each token's type
    marked: int | None = None  # the token whose type is 1
    reserved: frozenset[int] = frozenset()  # tokens that text must not hold


def _pixels(*shape: int) -> Pixels:
    return Pixels(shape)


def _square(tower: Any, *leading: int) -> Pixels:
    return _pixels(*leading, tower.num_channels, tower.image_size, tower.image_size)


def _side(tower: Any) -> int:
    """In patches."""
    return int(tower.image_size // tower.patch_size)


def patches_image(config: Any, most: int) -> SampleImage:
    tower = config.vision_config
    rows, columns = _SIDES if most >= 16 else (1, 1)
    grid = [[1, rows * tower.spatial_merge_size, columns * tower.spatial_merge_size]]
    pixels = _pixels(math.prod(grid[0]), tower.in_channels * tower.temporal_patch_size * tower.patch_size**2)
    return SampleImage([config.image_token_id] * rows * columns, {"pixel_values": pixels, "image_grid_thw": grid})


def qwen_image(config: Any, most: int) -> SampleImage:
    image = patches_image(config, most)
    tokens = [config.vision_start_token_id, *image.tokens, config.vision_end_token_id]
    return replace(image, tokens=tokens, types="mm_token_type_ids", marked=config.image_token_id)


def gemma3_image(config: Any, most: int) -> SampleImage:
    tokens = [config.boi_token_id, *[config.image_token_id] * config.mm_tokens_per_image, config.eoi_token_id]
    tensors = {"pixel_values": _square(config.vision_config, 1)}
    return SampleImage(tokens, tensors, types="token_type_ids", marked=config.image_token_id)


def gemma4_image(config: Any, most: int) -> SampleImage:
    """Patches are padded to the most that the tower takes, at position -1."""
    tower = config.vision_config
    (rows, columns), pool = _SIDES if most >= 16 else (1, 1), tower.pooling_kernel_size
    places = [[x, y] for y in range(rows * pool) for x in range(columns * pool)]
    places += [[-1, -1]] * (most * pool**2 - len(places))
    tensors = {"pixel_values": _pixels(1, len(places), 3 * tower.patch_size**2), "image_position_ids": [places]}
    tokens = [config.boi_token_id, *[config.image_token_id] * rows * columns, config.eoi_token_id]
    return SampleImage(tokens, tensors, types="mm_token_type_ids", marked=config.image_token_id)


def idefics3_image(config: Any, most: int) -> SampleImage:
    count = _side(config.vision_config) ** 2 // config.scale_factor**2
    return SampleImage([config.image_token_id] * count, {"pixel_values": _square(config.vision_config, 1, 1)})


def llava_image(config: Any, most: int) -> SampleImage:
    tower = config.vision_config
    if tower.model_type == "pixtral":
        rows, columns = (min(side, _side(tower)) for side in _SIDES)
        size = [rows * tower.patch_size, columns * tower.patch_size]
        tensors = {"pixel_values": _pixels(1, tower.num_channels, *size), "image_sizes": [size]}
        return SampleImage([config.image_token_id] * rows * columns, tensors)
    return SampleImage([config.image_token_id] * _tile_tokens(config), {"pixel_values": _square(tower, 1)})


def _tile_tokens(config: Any) -> int:
    count = _side(config.vision_config) ** 2
    if config.vision_config.model_type == "clip_vision_model":  # which has a class token
        count += 1
    if config.vision_feature_select_strategy == "default":  # which drops the first token
        count -= 1
    return count


def llava_next_image(config: Any, most: int) -> SampleImage:
    """The whole image, then the tiles of the smallest grid, with a token at the end of each row of patches."""
    tower = config.vision_config
    height, width = min(config.image_grid_pinpoints, key=lambda size: (size[0] * size[1], size[0]))
    rows, columns = height // tower.image_size, width // tower.image_size
    count = _tile_tokens(config) + rows * _side(tower) * (columns * _side(tower) + 1)
    tensors = {"pixel_values": _square(tower, 1, 1 + rows * columns), "image_sizes": [[height, width]]}
    return SampleImage([config.image_token_id] * count, tensors)


def paligemma_image(config: Any, most: int) -> SampleImage:
    """The whole prompt is the prefix, whose type is 0."""
    tokens = [config.image_token_id] * _side(config.vision_config) ** 2
    return SampleImage(tokens, {"pixel_values": _square(config.vision_config, 1)}, types="token_type_ids")
