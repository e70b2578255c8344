"""A server's answers: asked for, saved and read again, without torch."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import cast

from ..errors import RblnQuantError
from ..families import Architecture
from ..formats.companions import has_chat_template
from ..formats.manifest import validation_error
from ..formats.repository import Folder
from ..options.groups import HubOptions
from ..options.verifying import VerifyOptions
from ..progress import log
from ..results import Answer, Recording
from ..targets import ATOM, REBEL
from .prompts import TIMED, Prompt, built_in_prompts, long_prompt, own_prompts
from .server import NEW_TOKENS, Server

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
