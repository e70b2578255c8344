"""Images as records name them, in their places in a chat. Only decoding needs Pillow, and nothing is fetched."""

import base64
import binascii
import importlib.util
import io
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ..errors import RblnQuantError
from ..formats.files import local_path
from .chats import IMAGE_PARTS, Chat, UnusableChat, decoded, parts_of, plain, usual_role

INSTALL_PILLOW = "pip install 'rbln-quant[images]'"
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # not EPS, for which Pillow runs a program
_FIELDS = ("bytes", "image", "path", "url", "image_url", "base64")  # of a part, or of an image as `datasets` saves it
_BARE_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGgo|UklGR|R0lGOD)[A-Za-z0-9+/\s]{40,}={0,2}\s*")  # JPEG, PNG, WebP, GIF

ImageSource = Path | bytes


def has_pillow() -> bool:
    return importlib.util.find_spec("PIL") is not None


def named_image(value: Any) -> Any:
    """What a part or a column's item holds for its image. None for a placeholder."""
    while isinstance(value, dict):
        value = next((value[key] for key in _FIELDS if value.get(key)), None)
    return value


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(unquote(text))
    except (binascii.Error, ValueError):
        raise UnusableChat("its image is not valid base64") from None


def image_source(name: Any, folder: Path | None) -> ImageSource:
    """`folder` is the data file's. A Hub data set has none, and may not name this machine's files."""
    if isinstance(name, bytes):
        return name
    if not isinstance(name, str):
        raise UnusableChat("its image is neither a path, a data: URL nor bytes")
    if name.startswith("data:"):
        return _from_base64(name.partition(",")[2])
    if _BARE_BASE64.fullmatch(name):
        return _from_base64(name)
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://").removeprefix("localhost"))
    elif re.match(r"[A-Za-z][\w+.-]+://", name):
        scheme = urlsplit(name.partition("//")[0]).scheme  # the rest of a URL may hold a key
        raise UnusableChat(f"its image is a remote {scheme} URL, which is never fetched (save it, and name the file)")
    if folder is None:
        raise UnusableChat(f"its image {name[:200]} is not stored in the data set (download both, and give the file)")
    return local_path(name) if name.startswith("~/") else folder / name


def _as_rgb(image: Any) -> Any:
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or (image.mode == "I" and image.getextrema()[1] > 65535):
        raise ValueError("its pixels are floats or 32-bit numbers, whose range is not known; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:  # as a page shows it: the colour under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decoded_image(source: ImageSource, where: str) -> Any:
    """Upright, and in RGB."""
    from PIL import Image, UnidentifiedImageError

    subject = f"{where}: its embedded image" if isinstance(source, bytes) else f"{where}: the image {str(source)[:300]}"
    try:
        if isinstance(source, Path) and not source.is_file():
            raise RblnQuantError(f"{subject} is not a file. Correct the path, or put the image there.")
        Image.init()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with Image.open(file, formats=formats) as image:
                return _as_rgb(image)
    except Image.DecompressionBombError:
        raise RblnQuantError(f"{subject} has too many pixels to decode safely. Scale it down.") from None
    except UnidentifiedImageError:
        raise RblnQuantError(f"{subject} is in no known format. Save it as one of {', '.join(formats)}.") from None
    except (OSError, ValueError, SyntaxError) as error:  # Pillow's word for a broken file
        raise RblnQuantError(f"{subject} cannot be read ({error}). Replace or remove it.") from None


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
