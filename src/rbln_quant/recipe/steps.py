"""Run a recipe's steps, skipping those whose inputs and output are as they were.

A model that has gates to pass is written to a hidden folder, and takes the output's place only once it has passed them.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from ..declaration import command
from ..errors import RblnQuantError
from ..evaluation.saving import check_keeps_failure, save_result
from ..formats.files import local_path, write_whole
from ..options.commands import RunOptions
from ..output.checksums import checksummed_json, read_checksummed_json
from ..output.manifest import local_manifest
from ..output.staging import Staging, check_output
from ..progress import log
from ..reporting.public import comparison_without_own_text, without_own_text
from ..reporting.report import check_report_place
from ..results import Comparison, Evaluation, RunResult, Settings, StepResult
from .file import FUNCTIONS, PRESETS, SCORING, RecipeStep, read_recipe
from .stamps import fingerprint, holds, read_stamp, write_stamp

_PENDING, _PENDING_STAMP = "pending", ".stamp.json"


def _moved(result: Settings, places: Mapping[str, str]) -> Settings:
    """A result as it would be, were these outputs no longer waiting at those places."""
    text = json.dumps(result)
    for output, place in places.items():
        text = text.replace(json.dumps(place)[1:-1], json.dumps(output)[1:-1])
    return json.loads(text)


def _evaluations(step: RecipeStep, result: Settings) -> dict[str, Settings]:
    """Of the recipe's own models, and not of those that they are compared with."""
    return dict(zip(step.own_models, result["candidates"] if step.name == "compare" else [result], strict=False))


def _save(step: RecipeStep, result: Settings, places: Mapping[str, str]) -> None:
    """In the models that `places` names, each at its place."""
    owns = {places[model]: own for model, own in _evaluations(step, result).items() if model in places}
    for place, own in owns.items():
        if local_manifest(Path(place)) is None:
            raise RblnQuantError(f"save writes only into a local folder that rbln-quant wrote, which {place} is not.")
        own["saved"] = True
    for place, own in owns.items():
        evaluation = {key: own[key] for key in Evaluation.__annotations__}
        comparison = cast(Comparison, result) if step.name == "compare" else None
        save_result(Path(place), cast(Evaluation, evaluation), comparison, is_judged=step.is_gate)


def _clear(place: Path) -> None:
    """Once the model that waited there is published. What the user has put beside it stays."""
    place.with_name(_PENDING_STAMP).unlink()
    for folder in (place, place.parent):
        with suppress(OSError):
            folder.rmdir()


@dataclass(frozen=True)
class _Taken:
    step: RecipeStep
    fingerprint: str
    done: StepResult

    def stamp(self) -> None:
        write_stamp(self.step, {"fingerprint": self.fingerprint, "result": self.done["result"]})


@dataclass
class _Run:
    steps: list[RecipeStep]
    overwrite: bool
    done: list[StepResult] = field(default_factory=list)
    pending: dict[str, str] = field(default_factory=dict)  # by output: where the model waits for its gates
    unpublished: list[_Taken] = field(default_factory=list)  # the steps on those
    rejected: set[str] = field(default_factory=set)  # the models that have failed a gate
    chosen: str | None = None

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
            each.is_gate and step.arguments["output"] in each.own_models for each in self.steps
        )

    def _write_pending(self, step: RecipeStep, inputs: str) -> tuple[Settings, bool]:
        """One that failed a gate is kept, so that another gate costs no second quantization. Also whether it was."""
        output = Path(step.arguments["output"])
        place = Staging(output).root / _PENDING / output.resolve().name
        self.pending[step.arguments["output"]], note = str(place), place.with_name(_PENDING_STAMP)
        earlier = read_checksummed_json(note)
        if earlier and earlier["fingerprint"] == inputs and holds(step, earlier["result"], str(place)):
            return earlier["result"], True
        moved = replace(step, arguments=step.arguments | {"output": str(place)})
        result = moved.call(FUNCTIONS[step.name], overwrite=True)
        write_whole(note, checksummed_json({"fingerprint": inputs, "result": result}))
        return result, False

    def _score(self, step: RecipeStep) -> Settings:
        """The result goes into a stamp, so it has no more of the user's text than is saved."""
        if step.name == "evaluate" and step.arguments["save"] and not step.is_gate and step.model not in self.pending:
            check_keeps_failure(Path(step.model))
        result = replace(step, arguments=step.arguments | {"save": False}).at(self.pending).call(FUNCTIONS[step.name])
        result = dict(comparison_without_own_text(result) if step.name == "compare" else without_own_text(result))
        if step.arguments["save"]:
            _save(step, result, {model: model for model in step.own_models if model not in self.pending})
        return result

    def _left_at(self, step: RecipeStep, result: Settings) -> list[str]:
        if step.name not in SCORING:
            return [step.arguments.get("output", "")]
        models = [model for model, own in _evaluations(step, result).items() if own["passed"]] or [step.model]
        return [self.pending.get(model, model) for model in models]

    def _result(self, step: RecipeStep, inputs: str) -> tuple[Settings, bool]:
        """Also whether it is an earlier run's."""
        earlier = read_stamp(step)
        is_same = earlier.get("fingerprint") == inputs
        if is_same and all(holds(step, earlier["result"], place) for place in self._left_at(step, earlier["result"])):
            log.info("[%s] is up to date", step.name)
            return earlier["result"], True
        log.info("[%s] starts", step.name)
        if self._is_gated(step):
            return self._write_pending(step, inputs)
        if step.name in SCORING:
            return self._score(step), False
        return step.call(FUNCTIONS[step.name], overwrite=self.may_replace(step)), False

    def take(self, step: RecipeStep) -> bool:
        """Whether it passed."""
        step = replace(step, model=self.chosen or step.model)
        inputs = fingerprint(step, self.pending)
        result, skipped = self._result(step, inputs)
        self.done.append({"step": step.name, "skipped": skipped, "result": result})
        taken = _Taken(step, inputs, self.done[-1])
        if self.pending.keys() & {*step.own_models, step.arguments.get("output")}:
            self.unpublished.append(taken)
        elif not skipped:
            taken.stamp()
        if step.name in SCORING:
            self.rejected |= {model for model, own in _evaluations(step, result).items() if not own["passed"]}
        if step.chooses:
            self.chosen = _moved(result, self.pending)["chosen"]
        return result.get("passed", True)

    def publish(self) -> None:
        """The models that have passed, with their results. Other candidates go on waiting."""
        passed = {output: place for output, place in self.pending.items() if output not in self.rejected}
        settled = [each for each in self.unpublished if each.step.arguments.get("output") not in self.rejected]
        for each in settled:
            step, result = each.step, _moved(each.done["result"], passed)
            each.done["result"] = result
            if step.arguments.get("save") and not each.done["skipped"]:
                published = {model: model for model in step.own_models if model not in self.pending}
                _save(step, result, published | passed)
        for step in (each.step for each in settled if each.step.name in PRESETS):
            staging, place = Staging(Path(step.arguments["output"])), Path(passed[step.arguments["output"]])
            with staging.held(overwrite=self.may_replace(step)):
                staging.publish(place, self.may_replace(step))
                _clear(place)
        for each in settled:
            each.stamp()
        for output in self.pending.keys() - passed.keys():
            log.info("%s failed a gate, and was not published. It is in %s.", output, self.pending[output])
        self.pending, self.unpublished = {}, []

    def stop(self, gate: RecipeStep) -> None:
        """After a failed gate. If a published model has failed, its report must not go on saying otherwise."""
        if self.pending:
            log.warning("Nothing was published. What failed is in %s.", " and ".join(self.pending.values()))
        published = [model for model in gate.own_models if model not in self.pending]
        for step in self.steps:
            if published and step.name == "report" and Path(step.arguments["output"]).exists():
                replace(step, model=published[0]).call(FUNCTIONS[step.name], overwrite=self.overwrite)


@command(RunOptions)
def run(options: RunOptions) -> RunResult:
    """Validate a recipe file, then run its steps. A failed gate ends the run, with `passed` false.

    An output that an earlier run of a recipe wrote is replaced when it is out of date; any other needs `overwrite`.
    """
    progress = _Run(read_recipe(local_path(options.recipe)), options.overwrite)
    progress.check_places()
    for step in progress.steps:
        try:
            if step.name not in (*PRESETS, *SCORING):
                progress.publish()
            if not progress.take(step):
                progress.stop(step)
                return {"passed": False, "chosen": None, "steps": progress.done}
        except RblnQuantError as error:
            raise type(error)(f"[{step.name}] {error}") from None
    progress.publish()
    return {"passed": True, "chosen": progress.chosen, "steps": progress.done}
