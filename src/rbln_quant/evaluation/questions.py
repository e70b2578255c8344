"""What a whole model is asked: the tasks, and the prompts to answer. Any fault in them shows before the long work."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..data.prompts import Prompt, Prompter, choose_prompts
from ..data.tokenizer import load_tokenizer
from ..declaration import as_tuple
from ..formats.describe import Source
from ..formats.files import local_path
from ..notes import Note
from ..options.scoring import ANSWER_TOKENS, ScoringOptions
from ..output.evidence import checksums_of
from ..runtime.loading import ModelLoader
from .answers import Reply, answer
from .samples import ScoredData

if TYPE_CHECKING:
    from .tasks import Outcome, Tasks


class Questions:
    def __init__(self, data: ScoredData, models: Sequence[Source], options: ScoringOptions) -> None:
        self.prompts: list[Prompt] = []
        self.notes: list[Note] = []
        self.new_tokens = options.max_new_tokens or ANSWER_TOKENS
        self._tasks: Tasks | None = None
        self._tokenizer = data.tokenizer
        if options.tasks or options.answers:
            self._tokenizer = data.tokenizer or load_tokenizer(models[-1])  # which says what is wrong
        if options.chat or options.answers:
            name, flag = models[0].checkpoint.folder.name, "--answers" if options.answers else "--chat"
            prompter = Prompter(self._tokenizer, options, model=name, flag=flag)
        if options.answers:
            room = min(model.architecture.context for model in models) - self.new_tokens
            self.prompts, self.notes = choose_prompts(data.located, prompter, count=options.answers, room=room)
        if options.tasks:
            self._load_tasks(options)
        named = [*as_tuple(options.tasks), *([options.tools] if isinstance(options.tools, str | Path) else [])]
        files = [*filter(Path.is_file, map(local_path, named)), *(self._tasks.files if self._tasks else ())]
        self.files = checksums_of(files)

    def _load_tasks(self, options: ScoringOptions) -> None:
        from .tasks import load_tasks

        self._tasks = load_tasks(options)
        if self._tasks.generates and self._tokenizer.chat_template and not options.chat:
            text = "The model has a chat template, and answered these tasks without it. Add --chat to ask as users do."
            self.notes.append(Note("no_chat", text))

    def ask(self, model: ModelLoader, device: torch.device) -> tuple[dict[str, "Outcome"], list[Reply]]:
        outcomes, replies = {}, []
        if self._tasks:
            from .tasks import run_tasks

            outcomes = run_tasks(self._tasks, model, self._tokenizer, device)
        if self.prompts:
            replies = answer(model, self.prompts, self._tokenizer, new_tokens=self.new_tokens, device=device)
        return outcomes, replies
