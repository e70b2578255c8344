"""Where a model's thoughts end and its answer starts."""

from typing import Any

# Each end with its start, by family, and the most usual last.
_STARTS = {
    "</seed:think>": "<seed:think>",
    "[/THINK]": "[THINK]",
    "<channel|>": "<|channel>",
    "<|message|>": "<|channel|>analysis<|message|>",
    "</thought>": "<thought>",
    "</think>": "<think>",
}


def thought_end(tokenizer: Any) -> str:
    """What follows the last of these in an answer is meant for the user."""
    return next((end for end in _STARTS if end in str(tokenizer.chat_template)), "</think>")


def _closing(tokenizer: Any) -> str:
    """Where every message has a header, `thought_end` also opens a thought, and a call's arguments."""
    end = thought_end(tokenizer)
    return "<|end|>" if end == "<|message|>" else end


def is_still_thinking(prompt: str, said: str, tokenizer: Any) -> bool:
    """Then no answer was given. Some templates open the thought themselves."""
    start, (_, closed, rest) = _STARTS[thought_end(tokenizer)], said.rpartition(_closing(tokenizer))
    return start in rest or (not closed and prompt.rstrip().endswith(start))


def without_thoughts(prompt: str, said: str, tokenizer: Any) -> str:
    return "" if is_still_thinking(prompt, said, tokenizer) else said.rpartition(_closing(tokenizer))[2]
