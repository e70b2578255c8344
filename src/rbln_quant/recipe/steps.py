"""Run a recipe's steps, skipping those whose inputs and output are as they were.

A model that has gates to pass is written to a hidden folder, and takes the output's place only once it has passed them.
"""

import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from ..declaration import command
from ..errors import RblnQuantError
from ..evaluation.evaluate import save_result
from ..formats.files import local_path, write_whole
from ..options.commands import RunOptions
from ..output.checksums import checksummed_json, read_checksummed_json
from ..output.manifest import local_manifest
from ..output.staging import Staging, check_output
from ..progress import log
from ..reporting.report import check_report_place
from ..results import Comparison, Evaluation, RunResult, Settings, StepResult
from .file import FUNCTIONS, PRESETS, SCORING, RecipeStep, read_recipe
from .stamps import fingerprint, holds, read_stamp, write_stamp

_PENDING, _PENDING_STAMP = "pending", ".stamp.json"


def _moved(result: Settings, old: str, new: str) -> Settings:
    """A result as it would be, had the model been at its new place."""
    old, new = (json.dumps(name)[1:-1] for name in (old, new))
    return json.loads(json.dumps(result).replace(old, new))


def _save(step: RecipeStep, result: Settings, place: str) -> None:
    """Only in the recipe's own model, and not in those that it is compared with."""
    if local_manifest(Path(place)) is None:
        raise RblnQuantError(f"save writes only into a local folder that rbln-quant wrote, which {place} is not.")
    own = result["candidates"][0] if step.name == "compare" else result
    own["saved"] = True
    evaluation = {key: own[key] for key in Evaluation.__annotations__}
    save_result(Path(place), cast(Evaluation, evaluation), cast(Comparison, result) if step.name == "compare" else None)


@dataclass
class _Run:
    steps: list[RecipeStep]
    overwrite: bool
    done: list[StepResult] = field(default_factory=list)
    pending: Path | None = None  # where the model waits for its gates
    unpublished: list[tuple[RecipeStep, Settings]] = field(default_factory=list)  # the steps on it, with their stamps

    def may_replace(self, step: RecipeStep) -> bool:
        return self.overwrite or (step.name != "report" and bool(read_stamp(step)))

    def check_places(self) -> None:
        for step in self.steps:
            if step.name == "report":
                check_report_place(Path(step.arguments["output"]), self.overwrite)
            elif step.name not in SCORING and not step.arguments.get("dry_run"):
                source = local_path(step.model)
                check_output(
                    Path(step.arguments["output"]), source if source.is_dir() else None, self.may_replace(step)
                )

    def _is_gated(self, step: RecipeStep) -> bool:
        return step.name in PRESETS and any(
            each.is_gate and each.model == step.arguments["output"] for each in self.steps
        )

    def _write_pending(self, step: RecipeStep, inputs: str) -> Settings:
        """One that failed a gate is kept, so that another gate costs no second quantization."""
        output = Path(step.arguments["output"])
        self.pending = Staging(output).root / _PENDING / output.resolve().name
        note = self.pending.with_name(_PENDING_STAMP)
        earlier = read_checksummed_json(note)
        if earlier and earlier["fingerprint"] == inputs and holds(step, earlier["result"], str(self.pending)):
            return earlier["result"]
        result = replace(step, arguments=step.arguments | {"output": str(self.pending)}).call(
            FUNCTIONS[step.name], overwrite=True
        )
        write_whole(note, checksummed_json({"fingerprint": inputs, "result": result}))
        return result

    def _call(self, step: RecipeStep, place: str, inputs: str) -> Settings:
        if self._is_gated(step):
            return self._write_pending(step, inputs)
        if step.name not in SCORING:
            return step.call(FUNCTIONS[step.name], overwrite=self.may_replace(step))
        result = replace(step, model=place, arguments=step.arguments | {"save": False}).call(FUNCTIONS[step.name])
        if step.arguments["save"] and not self.pending:
            _save(step, result, place)
        return result

    def take(self, step: RecipeStep) -> bool:
        """Whether it passed."""
        place = str(self.pending or step.model)
        earlier, inputs = {} if self.pending else read_stamp(step), fingerprint(step, place)
        left_at = place if step.name in SCORING else step.arguments.get("output", "")
        skipped = earlier.get("fingerprint") == inputs and holds(step, earlier["result"], left_at)
        log.info("[%s] %s", step.name, "is up to date" if skipped else "starts")
        result = earlier["result"] if skipped else self._call(step, place, inputs)
        self.done.append({"step": step.name, "skipped": skipped, "result": result})
        if self.pending:
            self.unpublished.append((step, {"fingerprint": inputs, "result": result}))
        elif not skipped:
            write_stamp(step, {"fingerprint": inputs, "result": result})
        return result.get("passed", True)

    def publish(self) -> None:
        if not self.pending:
            return
        writing = self.unpublished[0][0]
        output, old = writing.arguments["output"], str(self.pending)
        for (step, stamped), done in zip(self.unpublished, self.done[-len(self.unpublished) :], strict=True):
            stamped["result"] = done["result"] = _moved(stamped["result"], old, output)
            if step.arguments.get("save"):
                _save(step, stamped["result"], old)
        staging = Staging(Path(output))
        with staging.held(overwrite=self.may_replace(writing)):
            staging.publish(self.pending, self.may_replace(writing))
            shutil.rmtree(self.pending.parent)
        for step, stamped in self.unpublished:
            write_stamp(step, stamped)
        self.pending = None

    def stop(self) -> None:
        """After a failed gate. If the published model has failed, its report must not go on saying otherwise."""
        if self.pending:
            log.warning("Nothing was published. The model that failed is in %s.", self.pending)
            return
        for step in self.steps:
            if step.name == "report" and Path(step.arguments["output"]).exists():
                step.call(FUNCTIONS[step.name], overwrite=self.overwrite)


@command(RunOptions)
def run(options: RunOptions) -> RunResult:
    """Validate a recipe file, then run its steps. A failed gate ends the run, with `passed` false.

    An output that an earlier run of a recipe wrote is replaced when it is out of date; any other needs `overwrite`.
    """
    progress = _Run(read_recipe(local_path(options.recipe)), options.overwrite)
    progress.check_places()
    for step in progress.steps:
        try:
            if step.name not in SCORING:
                progress.publish()
            if not progress.take(step):
                progress.stop()
                return {"passed": False, "steps": progress.done}
        except RblnQuantError as error:
            raise type(error)(f"[{step.name}] {error}") from None
    progress.publish()
    return {"passed": True, "steps": progress.done}
