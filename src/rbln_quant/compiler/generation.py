"""Text from the simulator."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..errors import RblnQuantError
from ..runtime.loading import Runnable, load_tokenizer
from ..target import CHUNK_MULTIPLE
from .simulator import Simulator


def _prompt_ids(tokenizer: Any, prompt: str, chat: bool, name: str) -> list[int]:
    if chat and not tokenizer.chat_template:
        raise RblnQuantError(f"{name} has no chat template: drop --chat.")
    if chat:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, add_special_tokens=not chat, verbose=False).input_ids
    if not ids:
        raise RblnQuantError("The prompt is empty: give some text to continue.")
    return ids


def generate_text(
    runnable: Runnable,
    prompt: str,
    max_new_tokens: int,
    chat: bool,
    temperature: float,
    seed: int,
    device: torch.device,
    stream: Callable[[str], object] | None,
) -> dict[str, Any]:
    checkpoint, context = runnable.source.checkpoint, runnable.source.architecture.context
    tokenizer = load_tokenizer(checkpoint)
    ids = _prompt_ids(tokenizer, prompt, chat, checkpoint.folder.name)
    if len(ids) >= context:
        raise RblnQuantError(f"The prompt has {len(ids)} tokens, and the model only {context} positions. Shorten it.")
    steps = min(max_new_tokens, context - len(ids))
    length = math.ceil((len(ids) + steps) / CHUNK_MULTIPLE) * CHUNK_MULTIPLE
    simulator = Simulator(runnable, length, CHUNK_MULTIPLE, device=device)
    ends = simulator.model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]

    random, tokens, shown, stopped = torch.Generator().manual_seed(seed), list[int](), "", False
    # The last prompt token is decoded too, since some tokenizers drop the space that opens a text.
    lead = len(tokenizer.decode(ids[-1:], skip_special_tokens=True))
    while len(tokens) < steps and not stopped:
        logits = (simulator.decode(tokens[-1:]) if tokens else simulator.prefill(ids))[0]
        drawn = (
            torch.multinomial((logits / temperature).softmax(0), 1, generator=random)
            if temperature
            else logits.argmax()
        )
        tokens.append(int(drawn))
        stopped = tokens[-1] in ends
        text = tokenizer.decode(ids[-1:] + tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)[lead:]
        if stopped or len(tokens) == steps or not text.endswith("\N{REPLACEMENT CHARACTER}"):  # else half a character
            if stream:
                stream(text[len(shown) :])
            shown = text
    return {"text": shown, "tokens": tokens, "prompt_tokens": len(ids), "stopped_by": "eos" if stopped else "length"}
