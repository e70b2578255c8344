"""Text from the simulator."""

import math
import re
from typing import Any

import torch

from ..data.tokenizer import load_tokenizer
from ..errors import RblnQuantError
from ..options.commands import GenerateOptions
from ..results import Generation
from ..runtime.device import resolve_device
from ..runtime.loading import Runnable
from ..targets.npus import CHUNK_MULTIPLE
from .simulator import Simulator


def _prompt_ids(tokenizer: Any, options: GenerateOptions) -> list[int]:
    prompt = options.prompt
    if re.search(r"[\ud800-\udfff]", prompt):
        raise RblnQuantError("The prompt has bytes that are not UTF-8. Type it again, in a UTF-8 terminal.")
    if options.chat:
        if not tokenizer.chat_template:
            raise RblnQuantError(f"{options.checkpoint} has no chat template: drop --chat.")
        messages = [{"role": "user", "content": prompt}]
        try:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise RblnQuantError(
                f"The chat template of {options.checkpoint} rejects a single user message ({error}). Drop --chat."
            ) from None
    ids = tokenizer(prompt, add_special_tokens=not options.chat, verbose=False).input_ids
    if not ids:
        raise RblnQuantError("The prompt is empty: give some text to continue.")
    return ids


def generate_text(runnable: Runnable, options: GenerateOptions) -> Generation:
    architecture = runnable.source.architecture
    if architecture.headless:
        raise RblnQuantError(
            f"{options.checkpoint} is a {architecture.class_name}, an embedding model with no head to generate from. "
            "`rbln-quant evaluate` with --reference compares its embeddings with its source's."
        )
    tokenizer = load_tokenizer(runnable.source)
    ids, context = _prompt_ids(tokenizer, options), architecture.context
    if len(ids) >= context:
        raise RblnQuantError(f"The prompt has {len(ids)} tokens, and the model only {context} positions. Shorten it.")
    steps = min(options.max_new_tokens, context - len(ids))
    length = math.ceil((len(ids) + steps) / CHUNK_MULTIPLE) * CHUNK_MULTIPLE
    simulator = Simulator(runnable, length=length, chunk=CHUNK_MULTIPLE, device=resolve_device(options.device))
    ends = simulator.model.generation_config.eos_token_id
    if not isinstance(ends, list):
        ends = [ends]

    random = torch.Generator().manual_seed(options.seed)
    tokens: list[int] = []
    shown, stopped = "", False
    # The last prompt token is decoded too, since some tokenizers drop the space that opens a text.
    lead = len(tokenizer.decode(ids[-1:], skip_special_tokens=True))
    while len(tokens) < steps and not stopped:
        logits = (simulator.decode(tokens[-1:]) if tokens else simulator.prefill(ids))[0]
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
