"""What `verify` asks a server, and its answers: saved and read again without torch. The prompts are model-written."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from ..data.chats import UnusableChat, text_of, usual_role
from ..data.columns import Record
from ..data.sources import load_records, locate
from ..errors import RblnQuantError
from ..families import Architecture
from ..formats.companions import has_chat_template
from ..formats.repository import Folder
from ..options.commands import VerifyOptions
from ..options.groups import HubOptions
from ..output.manifest import validation_error
from ..progress import log
from ..results import Answer, Recording, Settings
from ..targets import ATOM, REBEL
from .server import NEW_TOKENS, Server

Prompt = tuple[str, Settings]  # its kind, and its part of a request

MOST_PROMPTS = 16
_MOST_CHARACTERS = 400  # of a text, whose start is the prompt
_TEXTS = (
    "The ferry was two hours late, and by the time it reached the island",
    "A heat pump warms a house by",
    'def merge_intervals(intervals):\n    """Join those that overlap."""\n',
    "Question: A tank holds 240 litres and loses 15 a minute. When is it a quarter full?\nAnswer:",
    "장마가 끝나자 마을 사람들은",
    "Dear Sir or Madam,\n\nI am writing about the invoice of",
    '{"order": 1042, "items": [{"name":',
    "Les abeilles communiquent entre elles",
)
_CHATS = (
    [("user", "Why is the sea salty?")],
    [("user", "Write a short poem about a lighthouse.")],
    [("user", "How do I undo my last git commit?")],
    [("user", "김치찌개 끓이는 법을 알려 주세요.")],
    [("user", "Name a river in Africa."), ("assistant", "The Niger."), ("user", "Where does it rise, and where end?")],
    [("user", "Plan a rainy Sunday for two children.")],
)
TIMED = "Three things matter most when you first learn to sail. The first is"


def built_in_prompts(*, with_chats: bool) -> list[Prompt]:
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in _CHATS] if with_chats else []
    return [*(("text", {"prompt": text}) for text in _TEXTS), *(("chat", {"messages": chat}) for chat in chats)]


def _as_vllm_renders(tool: Any) -> Any:
    """It gives a template each tool's fields in its own order, with null for those that are missing."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return tool
    fields = {key: function.get(key) for key in ("name", "description", "parameters")}
    switches = {key: function[key] for key in ("strict", "defer_loading") if function.get(key) is not None}
    return {"type": "function", "function": fields | switches}


def _prompt(record: Record) -> Prompt:
    """A chat is cut before its first answer."""
    if record.kind != "messages":
        return "text", {"prompt": record.value[:_MOST_CHARACTERS]}
    opening = itertools.takewhile(lambda message: usual_role(message) != "assistant", record.value.messages)
    try:
        messages = [{"role": usual_role(each), "content": text_of(each["content"])} for each in opening]
    except UnusableChat:
        messages = []
    if not messages or record.images:
        raise RblnQuantError(f"{record.where} does not open with a message of text alone. Leave it out of --data.")
    tools = list(map(_as_vllm_renders, record.value.tools or ()))
    request = {"messages": messages, "tools": tools, "chat_template_kwargs": record.value.settings}
    return "chat", {key: value for key, value in request.items() if value}


def own_prompts(data: str, column: str | None, hub: HubOptions) -> list[Prompt]:
    """Evenly spaced records. Each line of a plain text is one."""
    records = load_records(locate(data, column, hub), length=_MOST_CHARACTERS, count=MOST_PROMPTS).records
    if len(records) == 1 and records[0].kind == "text":
        records = [Record("text", line, data) for line in records[0].value.splitlines() if line.strip()]
    if not records:
        raise RblnQuantError(f"{data} has no prompts. Give text or chats, or leave --data out.")
    count = min(MOST_PROMPTS, len(records))
    return [_prompt(records[number * len(records) // count]) for number in range(count)]


def long_prompt(answers: list[Answer], length: int) -> list[int]:
    """Made of what the server has read and said. It ends as it began, so the answer needs the first cache block."""
    first, *others = [(answer["prompt_ids"] or []) + answer["tokens"] for answer in answers]
    ending, chance, ids = first[: min(len(first), length) // 2], random.Random(0), list(first)
    while len(ids) < length:
        ids += chance.choice(others or [first])
    return ids[: length - len(ending)] + ending


_VERSION = 1
_AT_ONCE = 4


def prompts_for(folder: Folder, options: VerifyOptions) -> list[Prompt]:
    if options.data is None:
        return built_in_prompts(with_chats=has_chat_template(folder))
    prompts = own_prompts(str(options.data), options.data_column, options.part(HubOptions))
    if not has_chat_template(folder) and any(kind == "chat" for kind, _ in prompts):
        raise RblnQuantError(f"{options.data} holds chats, but {folder.name} has no chat template. Give it text.")
    return prompts


def _long_length(server: Server, architecture: Architecture, asked: int | None) -> int:
    """Blocks divide the length, so past its middle is past the first of several. A prefill chunk is added to that."""
    most = min(server.max_length or architecture.context, architecture.context)
    if asked and asked + NEW_TOKENS > most:
        raise RblnQuantError(f"--seq-len {asked} leaves no room to answer in {most} tokens: lower it.")
    block = min(most // 2, ATOM.limits.default_partition)
    return asked or max(2, min(block + REBEL.limits.default_chunk + 1, most - NEW_TOKENS))


def _check_vocabulary(answers: list[Answer], architecture: Architecture, name: str) -> None:
    for answer in answers:
        ids = [
            *answer["tokens"],
            *(answer["prompt_ids"] or []),
            *(int(each) for step in answer["top"] for each in step),
        ]
        if isinstance(prompt := answer["request"].get("prompt"), list):
            ids += prompt
        if not all(type(token) is int and 0 <= token < architecture.vocabulary for token in ids):
            raise RblnQuantError(
                f"The server has another model: it used tokens outside the {architecture.vocabulary} of {name}. "
                "Check --url and --model, or give the folder that it serves."
            )


def record(server: Server, prompts: list[Prompt], architecture: Architecture, options: VerifyOptions) -> Recording:
    """The first prompt goes alone, so that a server that refuses gets only one."""
    length = _long_length(server, architecture, options.seq_len)
    log.info("Asking %s: %d prompts, and one of %d tokens.", server.url, len(prompts), length)
    if architecture.spec.server_writes_chats:  # and fails on tokens past their end
        prompts = [(kind, request | {"ignore_eos": False} if kind == "chat" else request) for kind, request in prompts]
    answers = [server.answer(*prompts[0])]
    _check_vocabulary(answers, architecture, str(options.checkpoint))
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        answers += pool.map(lambda prompt: server.answer(*prompt), prompts[1:])
    finally:
        pool.shutdown(cancel_futures=True)
    _check_vocabulary(answers, architecture, str(options.checkpoint))
    answers.append(server.answer("long", {"prompt": long_prompt(answers, length)}))
    _check_vocabulary(answers[-1:], architecture, str(options.checkpoint))
    return Recording(
        rbln_quant_recording=_VERSION,
        time=datetime.now().astimezone().isoformat(timespec="seconds"),
        built_in=options.data is None,
        answers=answers,
        speed=server.speed(TIMED),
    )


def _fault(recording: Recording) -> str | None:
    if recording["rbln_quant_recording"] != _VERSION:
        return "a newer release wrote it"
    try:
        datetime.fromisoformat(recording["time"])
    except ValueError:
        return "its time is not one"
    for answer in recording["answers"]:
        asked = answer["request"].get("messages" if answer["kind"] == "chat" else "prompt")
        has_top = all(step and all(map(str.isdecimal, step)) for step in answer["top"])
        if not (
            asked and isinstance(asked, str | list) and has_top and len(answer["top"]) == len(answer["tokens"]) > 0
        ):
            return "an answer is incomplete"
    return None if recording["answers"] else "it has no answers"


def read_recording(path: Path, architecture: Architecture, name: str) -> Recording:
    recording = cast(Recording, Folder(path.parent, str(path.parent)).json(path.name))
    if fault := validation_error(recording, Recording) or _fault(recording):
        raise RblnQuantError(f"{path} is not what `rbln-quant verify --record` saves: {fault}. Record it again.")
    _check_vocabulary(recording["answers"], architecture, name)
    return recording
