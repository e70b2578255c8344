"""transformers' own processors, loaded for text and images with Pillow alone.

`AutoProcessor` wants torchvision: for the video processor that it always loads, and for classes that only mention it.
So the classes come straight from their modules, and the parts for video and audio are left out.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from transformers.image_processing_base import ImageProcessingMixin
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES


def _module_name(model_type: str, kind: str) -> str:
    package = model_type_to_module_name(model_type)
    return f"transformers.models.{package}.{kind}_{package}"


def _imported(model_type: str, kind: str) -> Any:
    """A module that takes a helper from the torchvision image processor gets it from the Pillow one, its twin."""
    name = _module_name(model_type, kind)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != "torchvision":
            raise
    twin = _module_name(model_type, "image_processing")
    sys.modules[twin] = importlib.import_module(_module_name(model_type, "image_processing_pil"))
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[twin]


def _class(names: Iterable[Any], table: dict[str, Any], kind: str) -> Any:
    """The first of these that transformers has. `table` gives each model type's class."""
    for name in filter(None, names):
        for model_type in (key for key, value in table.items() if value == name):
            if importlib.util.find_spec(_module_name(model_type, kind)):
                module = _imported(model_type, kind)
                if hasattr(module, name):
                    return getattr(module, name)
    raise LookupError(f"transformers {transformers.__version__} has no class for it that works with Pillow alone")


def pillow_processor(folder: Path, model_type: str) -> Any:
    """The classes are those that the folder's files name, or else the model type's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    settings, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    image_settings, _ = ImageProcessingMixin.get_image_processor_dict(folder)

    table = {key: classes.get("pil") for key, classes in IMAGE_PROCESSOR_MAPPING_NAMES.items()}
    saved = image_settings.get("image_processor_type") or image_settings.get("feature_extractor_type") or ""
    saved = saved.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast").removesuffix("Pil")
    image_class = _class((f"{saved}Pil", table.get(model_type)), table, "image_processing_pil")
    parts = {"tokenizer": tokenizer, "image_processor": image_class.from_pretrained(folder)}

    named = [found.get("processor_class") for found in (settings, image_settings, tokenizer.init_kwargs)]
    whole = _class((*named, PROCESSOR_MAPPING_NAMES.get(model_type)), PROCESSOR_MAPPING_NAMES, "processing")
    partial: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return partial.from_args_and_dict([parts.get(name) for name in whole.get_attributes()], settings)
