"""Images as records name them, and their pixels. Only decoding needs Pillow, and nothing is ever fetched."""

import base64
import binascii
import importlib.util
import io
import re
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ..errors import RblnQuantError
from ..formats.files import local_path
from .chats import UnusableChat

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
