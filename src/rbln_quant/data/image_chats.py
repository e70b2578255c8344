"""Chats with images, however they were saved, as messages whose parts hold each image in its place."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from .chats import IMAGE_PARTS, Chat, UnusableChat, decoded, parts_of, plain, usual_role
from .image_files import image_source, named_image

_COLUMNS = ("images", "image", "image_path", "image_paths", "image_file", "image_url", "image_urls")
_FILE_NAME = re.compile(r".*\.(jpe?g|png|webp|gif|bmp|tiff?|avif)", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\n?<image>\n?")  # data sets often have it on a line of its own


def column_images(row: dict[str, Any]) -> tuple[Any, ...]:
    """What the row keeps beside its text. Where it has both pixels and their address, the first column counts."""
    fields = {plain(name): decoded(value) for name, value in row.items() if plain(name) in (*_COLUMNS, "file_name")}
    if not _FILE_NAME.fullmatch(str(fields.get("file_name"))):  # the metadata of an image folder has one
        fields.pop("file_name", None)
    for name in (*_COLUMNS, "file_name"):
        items = fields[name] if isinstance(fields.get(name), list) else [fields.get(name)]
        if images := tuple(image for item in items if (image := named_image(item))):
            return images
    return ()


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and str(part.get("type")) in IMAGE_PARTS


def image_parts(chat: Chat) -> list[dict[str, Any]]:
    return [part for message in chat.messages for part in parts_of(message) if _is_image(part)]


def _split_at_placeholders(part: Any) -> list[Any]:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str) or not _PLACEHOLDER.search(text):
        return [part]
    first, *others = _PLACEHOLDER.split(text)
    return [piece for piece in (first, *(p for other in others for p in ({"type": "image"}, other))) if piece]


def _with_places(chat: Chat, count: int) -> Chat:
    """Where no part stands for the column's images, `<image>` does. Without that they open the first question."""
    if not count or image_parts(chat):
        return chat
    contents = [[p for part in parts_of(message) for p in _split_at_placeholders(part)] for message in chat.messages]
    if not any(_is_image(part) for content in contents for part in content):
        first = next((index for index, message in enumerate(chat.messages) if usual_role(message) == "user"), 0)
        contents[first] = [{"type": "image"}] * count + contents[first]
    messages = [
        message | {"content": content} if any(map(_is_image, content)) else message
        for message, content in zip(chat.messages, contents, strict=True)
    ]
    return replace(chat, messages=messages)


def placed(chat: Chat, column: tuple[Any, ...], folder: Path | None) -> Chat:
    """Each image part has a file or bytes under `image`."""
    chat = _with_places(chat, len(column))
    parts = image_parts(chat)
    empty = sum(not named_image(part) for part in parts)
    repeats_parts = not empty and len(column) == len(parts)  # as when `datasets` has embedded the files that they name
    if empty != len(column) and not repeats_parts:
        raise UnusableChat(f"it has {empty} places for images, and {len(column)} images in its image column")
    waiting = iter(column)

    def filled(part: Any) -> Any:
        if not _is_image(part):
            return part
        name = next(waiting) if repeats_parts else named_image(part) or next(waiting)
        return {"type": "image", "image": image_source(name, folder)}

    messages = [
        message | {"content": [filled(part) for part in parts_of(message)]}
        if any(map(_is_image, parts_of(message)))
        else message
        for message in chat.messages
    ]
    return replace(chat, messages=messages)
