"""Chats as trainers keep them, as the messages that transformers' chat templates take."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from ..errors import RblnQuantError

CHAT_COLUMNS = ("conversations", "conversation")  # ShareGPT's
PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response"))
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # to their field
_TEMPLATE_SETTINGS = ("enable_thinking", "reasoning_effort", "documents")
IMAGE_PARTS = ("image", "image_url", "input_image")

Message = dict[str, Any]


class UnusableChat(Exception):
    """A well-formed chat that gives no tokens for this model. It is skipped and counted."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the template's variables, such as enable_thinking


def plain(key: str) -> str:
    return key.strip().lower()


def decoded(value: Any) -> Any:
    """The list or object that a string spells in JSON, as tables and OpenAI's arguments hold them; else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _fields(item: dict[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in item.items() if value is not None}


def _listed(value: Any) -> list[Any]:
    value = decoded(value)
    return [decoded(item) for item in value] if isinstance(value, list) else [value]


def _tool_call(call: Any) -> Any:
    """Templates take the arguments as an object, where OpenAI's format has a string."""
    if not isinstance(call, dict):
        return call
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = call["function"]
    if isinstance(function, dict) and "arguments" in function:
        return call | {"function": function | {"arguments": decoded(function["arguments"] or {})}}
    return call


def _message(item: Any) -> Message | None:
    if not isinstance(item, dict):
        return None
    message = _fields(item)
    if "role" not in message and isinstance(message.get("from"), str):
        speaker, value = plain(message.pop("from")), message.pop("value", "")
        if speaker == "function_call":
            message |= {"role": "assistant", "tool_calls": value}
        else:
            message |= {"role": _ROLES.get(speaker, speaker), "content": value}
    elif not {"content", "tool_calls", "function_call", "refusal"} & set(map(plain, item)):
        return None
    if not isinstance(message.get("role"), str):
        return None
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = [_tool_call(call) for call in _listed(calls)]
    return message | {"role": plain(message["role"]), "content": message.get("content", message.get("refusal", ""))}


def messages_of(value: Any) -> list[Message] | None:
    """None if the value is not a list of messages."""
    if not isinstance(value, list):
        return None
    messages = [message for item in value if (message := _message(decoded(item)))]
    return messages if len(messages) == len(value) else None


def _template_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """As vLLM and TRL take them, or in columns of their own. A table holds a switch as a word."""
    nested = decoded(fields.get("chat_template_kwargs"))
    settings = {key: decoded(fields[key]) for key in _TEMPLATE_SETTINGS if fields.get(key, "") != ""}
    if isinstance(switch := settings.get("enable_thinking"), str):
        settings["enable_thinking"] = plain(switch) not in ("false", "0", "no")
    return settings | (nested if isinstance(nested, dict) else {})


def chat_of(messages: list[Message], row: dict[str, Any], *, with_system: bool) -> Chat:
    """With the tools and the system prompt that the row keeps beside its messages."""
    fields = _fields(row)
    system = fields.get("system") or fields.get("system_prompt")
    if with_system and system and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": system}, *messages]
    tools = decoded(fields.get("tools"))
    if not tools and (functions := decoded(fields.get("functions"))):
        tools = [{"type": "function", "function": function} for function in _listed(functions)]
    return Chat(messages, _listed(tools) if tools else None, _template_settings(fields))


def paired_messages(row: dict[str, Any], pair: tuple[str, str], where: str) -> list[Message]:
    """An Alpaca row, joined as fine-tuning tools join it, or a prompt and its completion."""
    fields = _fields(row)
    question, answer = fields.get(pair[0], ""), fields.get(pair[1], "")
    if pair[0] == "instruction" and isinstance(question, str):
        parts = (question, fields.get("input") or fields.get("context"))
        question = "\n".join(str(part) for part in parts if part)
    history = decoded(fields.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise RblnQuantError(f"{where}: history must be a list of [question, answer] pairs. Fix or remove it.")
    messages = []
    for turn in [*history, [question, answer]]:
        for role, value in zip(("user", "assistant"), turn, strict=True):
            if listed := messages_of(decoded(value)):
                messages += listed
            elif value not in ("", []):
                messages.append({"role": role, "content": value})
    return messages


def usual_role(message: Message) -> str:
    role: str = message["role"]
    return _ROLES.get(role, role)


def parts_of(message: Message) -> list[Any]:
    return message["content"] if isinstance(message["content"], list) else [message["content"]]


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float):
        return str(content)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            kind = str(part.get("type") or "text")
            if kind in IMAGE_PARTS:
                raise UnusableChat(f"it has a part of type {kind}, and the model cannot see images")
            if kind not in _TEXT_PARTS:
                raise UnusableChat(f"it has a part of type {kind}, which is not text")
            part = part.get(_TEXT_PARTS[kind])
        if not isinstance(part, str):
            raise UnusableChat("it has content that is not text")
        texts.append(part)
    return "".join(texts)


def _as_parts(content: list[Any]) -> list[dict[str, str]]:
    return [
        {"type": "image"}
        if isinstance(part, dict) and part.get("type") == "image"
        else {"type": "text", "text": text_of(part)}
        for part in content
    ]


def _with_text(message: Message, *, with_images: bool) -> Message:
    """Its content is a string, or else parts among which is an image."""
    content, parts = message["content"], parts_of(message)
    if with_images and any(isinstance(part, dict) and part.get("type") == "image" for part in parts):
        return message | {"content": _as_parts(parts)}
    is_object = not all(isinstance(part, dict) and ("type" in part or "text" in part) for part in parts)
    if usual_role(message) == "tool" and isinstance(content, dict | list) and is_object:
        content = json.dumps(content, ensure_ascii=False, default=str)  # a tool's result, kept as an object
    return message | {"content": text_of(content)}


def _applied(messages: list[Message], tokenizer: Any, **settings: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **settings)
    except Exception as error:  # a template may raise anything
        raise UnusableChat(f"the model's chat template rejects it ({error})") from None


def _in_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": _as_parts(parts_of(message))} for message in messages]


@lru_cache(maxsize=2)
def _needs_parts(tokenizer: Any) -> bool:
    """Whether the template takes text only as parts. Given a string, many a processor's leaves it out in silence."""
    probe = [{"role": "user", "content": "Which way?"}, {"role": "assistant", "content": "To the north."}]

    def shows(messages: list[Message]) -> bool:
        try:
            text = _applied(messages, tokenizer)
        except UnusableChat:
            return False
        return all(message["content"] in text for message in probe)

    return not shows(probe) and shows(_in_parts(probe))


def rendered(chat: Chat, tokenizer: Any, *, with_images: bool = False, prompting: bool = False) -> str:
    """A role that the template rejects or leaves out, as many do `developer`, goes by its usual name."""
    messages = [_with_text(message, with_images=with_images) for message in chat.messages]
    unusual = [
        part.get("text", "").strip()
        for message in messages
        if message["role"] in _ROLES
        for part in _as_parts(parts_of(message))
    ]
    if _needs_parts(tokenizer):
        messages = _in_parts(messages)
    settings = {**chat.settings, "tools": chat.tools, "add_generation_prompt": prompting}
    if unusual:
        try:
            text = _applied(messages, tokenizer, **settings)
            if all(content in text for content in unusual):
                return text
        except UnusableChat:
            pass
        messages = [message | {"role": usual_role(message)} for message in messages]
    return _applied(messages, tokenizer, **settings)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of their common start."""
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


_MARK = "\x01"


def answer_spans(chat: Chat, render: Callable[[Chat], Sequence[Any]]) -> Iterator[tuple[int, int]]:
    """Few templates mark the answers, so each is found as what changes in the rendering when it is replaced."""
    own = render(chat)
    for index, message in enumerate(chat.messages):
        if usual_role(message) != "assistant":
            continue
        up_to_mark = [*chat.messages[:index], {"role": message["role"], "content": _MARK}]
        try:
            other = render(replace(chat, messages=up_to_mark + chat.messages[index + 1 :]))
            end = len(own) - shared_length(own[::-1], other[::-1])
        except UnusableChat:  # a tool's result needs the call before it
            other = render(replace(chat, messages=up_to_mark))
            end = shared_length(own, render(replace(chat, messages=chat.messages[: index + 1])))
        yield shared_length(own, other), end
