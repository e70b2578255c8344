"""Text from the simulator."""

import math
import re
from typing import Any

import torch

from ..data.processor import prompt_with_images
from ..data.prompts import Prompter, asking
from ..data.tokenizer import generation_settings, load_tokenizer, opened, opening
from ..declaration import as_tuple
from ..errors import RblnQuantError
from ..formats.describe import Source
from ..formats.files import local_path
from ..options.commands import GenerateOptions
from ..results import Generation
from ..runtime.device import resolve_device
from ..runtime.loading import ModelLoader
from ..targets.npus import CHUNK_MULTIPLE
from .simulator import Simulator


def _prompt(source: Source, tokenizer: Any, options: GenerateOptions) -> tuple[list[int], dict[str, torch.Tensor]]:
    """Its tokens, and what the processor makes of its images."""
    if re.search(r"[\ud800-\udfff]", options.prompt + (options.system or "")):
        raise RblnQuantError("The prompt has bytes that are not UTF-8. Type it again, in a UTF-8 terminal.")
    chat, prompter = asking(options.prompt), None
    if options.chat:
        prompter = Prompter(tokenizer, options, model=str(options.checkpoint), flag="--chat")
        chat = prompter.completed(chat)
    if options.image:
        files = [local_path(file) for file in as_tuple(options.image)]
        pictured = prompt_with_images(source, chat, files, chat=options.chat)
        return pictured.ids[0].tolist(), pictured.image
    if prompter:
        return prompter.ids(chat), {}
    ids = opened(tokenizer(options.prompt, add_special_tokens=False, verbose=False).input_ids, opening(tokenizer))
    if not ids:
        raise RblnQuantError("The prompt is empty: give some text to continue.")
    return ids, {}


def generate_text(runnable: ModelLoader, options: GenerateOptions) -> Generation:
    architecture = runnable.source.architecture
    if architecture.headless:
        raise RblnQuantError(
            f"{options.checkpoint} is a {architecture.class_name}, an embedding model with no head to generate from. "
            "`rbln-quant evaluate` with --reference compares its embeddings with its source's."
        )
    tokenizer = load_tokenizer(runnable.source)
    ids, image = _prompt(runnable.source, tokenizer, options)
    context = architecture.context
    if len(ids) >= context:
        way_out = "Shorten it, or give fewer or smaller images." if image else "Shorten it."
        raise RblnQuantError(f"The prompt has {len(ids)} tokens, and the model only {context} positions. {way_out}")
    steps = min(options.max_new_tokens, context - len(ids))
    length = math.ceil((len(ids) + steps) / CHUNK_MULTIPLE) * CHUNK_MULTIPLE
    simulator = Simulator(runnable, length=length, chunk=CHUNK_MULTIPLE, device=resolve_device(options.device))
    ends = generation_settings(runnable.source, tokenizer)["eos_token_id"]

    random = torch.Generator().manual_seed(options.seed)
    tokens: list[int] = []
    shown, stopped = "", False
    # The last prompt token is decoded too, since some tokenizers drop the space that opens a text.
    lead = len(tokenizer.decode(ids[-1:], skip_special_tokens=True))
    while len(tokens) < steps and not stopped:
        logits = (simulator.decode(tokens[-1:]) if tokens else simulator.prefill(ids, image=image))[0]
        if options.temperature:
            tokens.append(int(torch.multinomial((logits / options.temperature).softmax(0), 1, generator=random)))
        else:
            tokens.append(int(logits.argmax()))
        stopped = tokens[-1] in ends
        text = tokenizer.decode(ids[-1:] + tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)[lead:]
        if stopped or len(tokens) == steps or not text.endswith("\N{REPLACEMENT CHARACTER}"):  # else half a character
            if options.stream:
                options.stream(text[len(shown) :])
            shown = text
    return Generation(
        checkpoint=str(options.checkpoint),
        text=shown,
        tokens=tokens,
        prompt_tokens=len(ids),
        stopped_by="eos" if stopped else "length",
    )
