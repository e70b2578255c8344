"""Chats that await an answer: from the built-in prompts or the user's chats, with the chat options applied."""

import itertools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import RblnQuantError
from ..formats.files import local_path
from ..notes import Note
from ..options.groups import DEFAULT_SEQ_LEN, ChatOptions
from .builtin import prompt_records, takes_tools
from .chats import Chat, UnusableChat, rendered, usual_role
from .columns import Record
from .sources import DataSource, load_records
from .tokenizer import opened, opening

_SWITCHES = ("enable_thinking", "thinking")  # as templates name it


def asking(text: str) -> Chat:
    return Chat([{"role": "user", "content": text}])


def thinking_settings(options: ChatOptions) -> dict[str, bool]:
    return {} if options.thinking is None else dict.fromkeys(_SWITCHES, options.thinking)


def _read_tools(given: Any) -> list[Any]:
    name = "tools" if isinstance(given, list) else f"--tools {given}"
    try:
        tools = given if isinstance(given, list) else json.loads(local_path(given).read_bytes())
    except (OSError, ValueError) as error:
        raise RblnQuantError(f"{name} cannot be read ({error}). Give a JSON file that lists the tools.") from None
    if isinstance(tools, dict):
        tools = tools.get("tools", [tools])
    if not isinstance(tools, list) or not tools or len(tool_names(tools)) < len(tools):
        raise RblnQuantError(f'{name} must list tools, each like {{"type": "function", "function": {{"name": ...}}}}.')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def tool_names(tools: Sequence[Any] | None) -> list[str]:
    functions = (tool.get("function", tool) for tool in tools or () if isinstance(tool, dict))
    return [each["name"] for each in functions if isinstance(each, dict) and isinstance(each.get("name"), str)]


class Prompter:
    """Applies the chat options, and refuses one that the model's template would ignore."""

    def __init__(self, tokenizer: Any, options: ChatOptions, *, model: str, flag: str) -> None:
        """`flag` is what asked for the template."""
        if tokenizer is None or not tokenizer.chat_template:
            raise RblnQuantError(f"{model} has no chat template: drop {flag}.")
        self.tokenizer, self._options = tokenizer, options
        self._tools = None if options.tools is None else _read_tools(options.tools)
        probe = self.completed(asking("Which way?"))
        try:
            ignored = self._ignored(probe)
        except UnusableChat as error:
            flags = " and ".join(options.chat_flags) or flag
            raise RblnQuantError(f"A prompt cannot be sent to {model}: {error}. Drop {flags}.") from None
        if ignored:
            raise RblnQuantError(f"The chat template of {model} ignores {ignored}: drop it.")

    def _ignored(self, probe: Chat) -> str | None:
        others = {
            "--system": replace(probe, messages=probe.messages[-1:]),
            "--tools": replace(probe, tools=None),
            "--thinking": replace(probe, settings={name: not on for name, on in probe.settings.items()}),
        }
        text = self._text(probe)
        return next((flag for flag in self._options.chat_flags if self._text(others[flag]) == text), None)

    def _text(self, chat: Chat) -> str:
        return rendered(chat, self.tokenizer, prompting=True)

    def completed(self, chat: Chat) -> Chat:
        messages, system = chat.messages, self._options.system
        if system is not None and not any(usual_role(message) == "system" for message in messages):
            messages = [{"role": "system", "content": system}, *messages]
        return Chat(messages, chat.tools or self._tools, chat.settings | thinking_settings(self._options))

    def ids(self, chat: Chat) -> list[int]:
        ids = self.tokenizer(self._text(chat), add_special_tokens=False, verbose=False).input_ids
        return opened(ids, opening(self.tokenizer))


@dataclass(frozen=True)
class Prompt:
    chat: Chat
    ids: list[int]
    built_in: bool  # all of it, with no system message or tool of the user's


def _before_answer(chat: Chat) -> Chat:
    """Up to its first call of a tool, or else its last answer."""
    answers = [index for index, message in enumerate(chat.messages) if usual_role(message) == "assistant"]
    calls = [index for index in answers if chat.messages[index].get("tool_calls")]
    if calls:
        return replace(chat, messages=chat.messages[: calls[0]])
    return replace(chat, messages=chat.messages[:-1]) if answers[-1:] == [len(chat.messages) - 1] else chat


def _prompt(record: Record, prompter: Prompter, *, room: int, built_in: bool) -> Prompt:
    asked = _before_answer(record.value)
    chat = prompter.completed(asked)
    if record.images or not chat.messages:
        raise UnusableChat("it has images" if record.images else "it has no question")
    ids = prompter.ids(chat)
    if len(ids) > room:
        raise UnusableChat(f"its {len(ids)} tokens leave the model's positions no room for --max-new-tokens")
    return Prompt(chat, ids, built_in and (chat.messages, chat.tools or None) == (asked.messages, asked.tools or None))


def _builtin_chats(tokenizer: Any) -> list[Record]:
    return [each for each in prompt_records() if not each.value.tools or takes_tools(each.value, tokenizer)]


def choose_prompts(
    data: Sequence[DataSource | None], prompter: Prompter, *, count: int, room: int
) -> tuple[list[Prompt], list[Note]]:
    """From each source that has chats, in turn. None stands for the built-in ones, which also serve if none has."""
    held = (load_records(each, length=DEFAULT_SEQ_LEN, count=count).records for each in data if each)
    own = [chats for records in held if (chats := [record for record in records if record.kind == "messages"])]
    queues = [[(record, False) for record in random.Random(0).sample(chats, len(chats))] for chats in own]
    if None in data or not own:
        queues.append([(record, True) for record in _builtin_chats(prompter.tokenizer)])
    prompts, skipped = list[Prompt](), []
    for record, built_in in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues))):
        if len(prompts) == count:
            break
        try:
            prompts.append(_prompt(record, prompter, room=room, built_in=built_in))
        except UnusableChat as error:
            skipped.append(f"The first is {record.where}: {error}.")
    if not prompts:
        raise RblnQuantError(f"No chat can be answered. {skipped[0]} Give others, or lower --max-new-tokens.")
    notes = []
    if skipped:
        shared = f"Skipped {len(skipped)} prompts."
        notes.append(Note("prompts_skipped", f"{shared} {skipped[0]}", shared=shared))
    if len(prompts) < count:
        notes.append(Note("few_prompts", f"There are only {len(prompts)} prompts to answer. Chats in --data add more."))
    return prompts, notes
