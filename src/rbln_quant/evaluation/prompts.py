"""What `verify` asks a server. The built-in prompts are model-written. Nothing here needs a tokenizer."""

import itertools
import random

from ..data.chats import UnusableChat, text_of, usual_role
from ..data.columns import Record
from ..data.locating import locate
from ..data.records import held_records
from ..errors import RblnQuantError
from ..options.groups import HubOptions
from ..results import Answer, Settings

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
    request = {"messages": messages, "tools": record.value.tools, "chat_template_kwargs": record.value.settings}
    return "chat", {key: value for key, value in request.items() if value}


def own_prompts(data: str, column: str | None, hub: HubOptions) -> list[Prompt]:
    """Evenly spaced records. Each line of a plain text is one."""
    records = held_records(locate(data, column, hub), length=_MOST_CHARACTERS, count=MOST_PROMPTS).records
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
