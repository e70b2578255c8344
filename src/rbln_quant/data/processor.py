"""Chats and prompts with images, through the model's own processor."""

import copy
import hashlib
import inspect
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..output.layout import float_config
from .chats import Chat, Message, UnusableChat, answer_spans, parts_of, rendered, text_of, usual_role
from .images import INSTALL_PILLOW, decoded_image, has_pillow, image_parts
from .tokenizer import added_tokens, opening, output_files


@dataclass(frozen=True)
class ImageSample:
    """One sequence with images, as the model's processor gives it."""

    ids: Tensor  # [1, T]
    image: dict[str, Tensor]  # the processor's other outputs that the model takes: pixels, grids, token types
    answers: Tensor  # [T] bool: the tokens of the assistant's answers, if there are any
    images: int = 1  # how many it has
    files: tuple[Path, ...] = ()  # of those that were not embedded in the data

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for name, values in [("ids", self.ids), *sorted(self.image.items())]:
            digest.update(f"{name} {values.dtype} {list(values.shape)}".encode())
            digest.update(values.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.digest()


_SETTINGS = ("preprocessor_config.json", "processor_config.json")


def load_processor(source: Source) -> Any:
    """As transformers would load it from the output folder, without the parts for video and audio."""
    folder = source.checkpoint.folder
    if not source.architecture.sees_images:
        raise RblnQuantError(f"{folder.name} is a text-only model: it cannot see images. Leave them out.")
    if not has_pillow():
        raise RblnQuantError(f"Images cannot be read without Pillow. Install it: {INSTALL_PILLOW}")
    cause = f"it has no {_SETTINGS[0]}"
    if any(map(folder.exists, _SETTINGS)):
        with output_files(source) as files:
            try:
                from .processor_classes import pillow_processor

                return pillow_processor(files, source.architecture.model_type)
            except ImportError as error:
                raise RblnQuantError(
                    f"The processor of {folder.name} needs a package that is missing ({' '.join(str(error).split())}). "
                    "Install it, or a newer transformers."
                ) from None
            except Exception as error:  # a processor's settings go unchecked into its code
                cause = f"its processor does not load ({error})".replace(str(files), folder.name)
    raise RblnQuantError(
        f"Images cannot be read for {folder.name}: {cause}. Copy the base model's processor and tokenizer files there."
    )


def _config(source: Source) -> Any:
    return transformers.AutoConfig.for_model(**copy.deepcopy(float_config(source)))


def placeholder_ids(source: Source) -> frozenset[int]:
    """The tokens in whose place the model puts an image, a video or a sound."""
    if not source.architecture.sees_images:
        return frozenset()
    config = _config(source)
    ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return frozenset(token for token in ids if token is not None)


class ImageEncoder:
    """Takes chats whose image parts hold a file, bytes or a Pillow image under `image`."""

    def __init__(self, source: Source, *, cheap: bool = False) -> None:
        self.processor = load_processor(source)
        self.tokenizer, self.architecture = self.processor.tokenizer, source.architecture
        assert source.architecture.spec.tower
        self.spec = source.architecture.spec.tower
        self.settings = dict(self.spec.cheap) if cheap else {}
        config = _config(source)
        self.image_id = config.image_token_id
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        self.inputs = set(inspect.signature(model_class.forward).parameters) - {"input_ids", "attention_mask", "labels"}
        spelled = self.tokenizer.convert_ids_to_tokens(sorted(placeholder_ids(source)))
        tokens = filter(None, [*spelled, *self.processor.all_special_multimodal_tokens])
        self.placeholders = re.compile("|".join(map(re.escape, tokens)))
        self.tokenizer.chat_template = self.processor.chat_template or self.tokenizer.chat_template

    def _without_placeholders(self, value: Any) -> Any:
        """One that text happens to spell would ask for an image that is not there."""
        if isinstance(value, list):
            return [self._without_placeholders(item) for item in value]
        if isinstance(value, dict):
            return {key: self._without_placeholders(item) for key, item in value.items()}
        while isinstance(value, str) and self.placeholders.search(value):
            value = self.placeholders.sub("", value)
        return value

    def _untemplated(self, chat: Chat) -> str:
        """The images, and then the messages, one to a line."""
        images = self.spec.placeholder.format(self.processor.image_token) * len(image_parts(chat))
        return images + "\n".join(map(_words, chat.messages))

    def _processed(self, text: str, chat: Chat, where: str, **more: Any) -> Any:
        images = [part["image"] for part in image_parts(chat)]
        images = [decoded_image(image, where) if isinstance(image, Path | bytes) else image for image in images]
        bos = self.tokenizer.bos_token
        if opening(self.tokenizer) and not added_tokens(self.tokenizer)[0] and not text.startswith(bos):
            text = bos + text
        if bos and text.startswith(bos):
            more["add_special_tokens"] = False
        try:
            output = self.processor(text=text, images=[images], return_tensors="pt", **self.settings, **more)
        except Exception as error:  # a processor may raise anything
            raise UnusableChat(f"the model's processor rejects it ({error})") from None
        if self.image_id not in output["input_ids"] or output["input_ids"].max() >= self.architecture.vocabulary:
            raise UnusableChat("the tokens that the processor gives it do not agree with the model's config.json")
        return output

    def _answers(self, chat: Chat, render: Callable[[Chat], str], ids: list[int]) -> Tensor:
        def tokens(chat: Chat) -> list[int]:
            return self.tokenizer(render(chat), add_special_tokens=False, verbose=False).input_ids

        own = tokens(chat)  # with one token for each image
        marked = torch.zeros(len(own), dtype=torch.bool)
        for start, end in answer_spans(chat, tokens):
            marked[start:end] = True
        answers = torch.zeros(len(ids), dtype=torch.bool)
        for start, place, size in SequenceMatcher(None, own, ids, autojunk=False).get_matching_blocks():
            answers[place : place + size] = marked[start : start + size]
        return answers & (torch.tensor(ids) != self.image_id)

    def _with_images(self, output: Any, answers: Tensor, chat: Chat) -> ImageSample:
        image = {name: values for name, values in output.items() if name in self.inputs}
        images = [part["image"] for part in image_parts(chat)]
        files = tuple(image for image in images if isinstance(image, Path))
        return ImageSample(output["input_ids"], image, answers, images=len(images), files=files)

    def _question_and_suffix(self, chat: Chat, where: str) -> ImageSample:
        """Such a model takes one exchange, so later ones are left out."""
        asked = list(itertools.takewhile(lambda message: usual_role(message) != "assistant", chat.messages))
        question, answer = Chat(asked), chat.messages[len(asked) : len(asked) + 1]
        if not image_parts(question):
            raise UnusableChat("its first question has no image, and the model takes only one question")
        suffix = {"suffix": _words(answer[0])} if answer else {}
        output = self._processed(self._untemplated(question), question, where, **suffix)
        return self._with_images(output, output["token_type_ids"][0].bool(), question)

    def _whole(self, chat: Chat, where: str, *, templated: bool, prompting: bool = False) -> ImageSample:
        chat = Chat(self._without_placeholders(chat.messages), self._without_placeholders(chat.tools), chat.settings)
        if self.spec.takes_suffix and not templated:
            return self._question_and_suffix(chat, where)

        def render(chat: Chat) -> str:
            if templated:
                return rendered(chat, self.tokenizer, with_images=True, prompting=prompting)
            return self._untemplated(chat)

        text, count = render(chat), len(image_parts(chat))
        if (places := text.count(self.processor.image_token)) != count:
            raise UnusableChat(f"the model's chat template makes {places} places for its {count} images")
        output = self._processed(text, chat, where)
        return self._with_images(output, self._answers(chat, render, output["input_ids"][0].tolist()), chat)

    def chat(self, chat: Chat, where: str, length: int) -> ImageSample:
        """Cut `length` tokens into the answer that follows the last image, or at the end of the model's context."""
        whole, context = (
            self._whole(chat, where, templated=bool(self.tokenizer.chat_template)),
            self.architecture.context,
        )
        after_images = int((whole.ids[0] == self.image_id).nonzero()[-1]) + 2  # a token may close an image
        if after_images > context:
            raise UnusableChat(f"its images end at token {after_images}, and the model has only {context} positions")
        later = whole.answers[after_images:].nonzero()
        stop = min(context, after_images + (int(later[0]) if len(later) else 0) + length)
        types = {name: values[:, :stop] for name, values in whole.image.items() if name.endswith("token_type_ids")}
        return replace(whole, ids=whole.ids[:, :stop], image=whole.image | types, answers=whole.answers[:stop])

    def prompt(self, chat: Chat, images: list[Path], *, templated: bool) -> ImageSample:
        *earlier, last = chat.messages
        pictures = [{"type": "image", "image": Path(image)} for image in images]
        last = last | {"content": [*pictures, {"type": "text", "text": last["content"]}]}
        return self._whole(replace(chat, messages=[*earlier, last]), "--image", templated=templated, prompting=True)


def _words(message: Message) -> str:
    return text_of([part for part in parts_of(message) if not (isinstance(part, dict) and part.get("type") == "image")])


def prompt_with_images(source: Source, prompt: Chat, images: list[Path], *, chat: bool) -> ImageSample:
    """The images and then the prompt: as a user's message that awaits its answer, or else as text to continue."""
    encoder, name = ImageEncoder(source), source.checkpoint.folder.name
    if chat and not encoder.tokenizer.chat_template:
        raise RblnQuantError(f"{name} has no chat template: drop --chat.")
    try:
        return encoder.prompt(prompt, images, templated=chat)
    except UnusableChat as error:
        raise RblnQuantError(
            f"The prompt cannot be used with {name}: {error}. Check the image, and the model's processor files."
        ) from None
