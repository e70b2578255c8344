"""Read and validate a recipe file. A step's keys are its function's options, so the two cannot drift apart."""

import difflib
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from .. import api
from ..declaration import OPTIONS_OF, TYPE_NAMES, Declared, Option, Options, as_tuple, declared
from ..errors import RblnQuantError
from ..formats.checkpoint import open_model
from ..formats.describe import describe
from ..formats.files import local_path
from ..options.commands import CalibrateOptions, CompileOptions, WriteOptions
from ..options.data import BUILTIN
from ..options.groups import AdapterOptions, HubOptions, JobOptions
from ..options.scoring import ScoringOptions
from ..planning import CALIBRATE, CONVERT, QUANTIZE, Plan, make_plan
from ..results import Settings
from ..targets import DEFAULT_LAYOUT, SDKS
from ..targets.compile_rules import check_fits, resolve
from ..targets.graph import GraphOptions

T = TypeVar("T")

VERSION = 1
# In the order in which they run.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "convert": api.convert,
    "quantize": api.quantize,
    "calibrate": api.calibrate_scales,
    "evaluate": api.evaluate,
    "compare": api.compare,
    "report": api.report,
    "compile": api.compile,
}
PRESETS = {preset.command: preset for preset in (CONVERT, QUANTIZE, CALIBRATE)}
SCORING = ("evaluate", "compare")
_SHARED = ("npu", "sdk", "device", "cache_dir", "local_files_only")  # given once, for every step that has them


def _is_data_name(value: str) -> bool:
    return value.startswith("hf:") or value == BUILTIN


@dataclass(frozen=True)
class RecipeStep:
    name: str
    model: str  # the source, or the output of the step before; of several, the first until one is chosen
    arguments: Settings
    chooses: bool = False  # among the outputs of several [[quantize]] tables

    @property
    def others(self) -> tuple[str, ...]:
        """The checkpoints that the model is compared with."""
        return as_tuple(self.arguments.get("checkpoints"))

    @property
    def own_models(self) -> tuple[str, ...]:
        """Those that it scores or is given, and that are the recipe's to save in and publish."""
        return (self.model, *self.others) if self.chooses else (self.model,)

    def at(self, places: Mapping[str, str]) -> "RecipeStep":
        """With its models where they are for now."""
        others = {"checkpoints": [places.get(name, name) for name in self.others]} if self.others else {}
        return replace(self, model=places.get(self.model, self.model), arguments=self.arguments | others)

    @property
    def data_files(self) -> list[str]:
        return [data for data in as_tuple(self.arguments.get("data")) if not _is_data_name(data)]

    def call(self, function: Callable[..., T], **more: Any) -> T:
        arguments = {name: value for name, value in self.arguments.items() if name != "checkpoints"}
        return function([self.model, *self.others] if self.name == "compare" else self.model, **arguments, **more)

    @property
    def is_gate(self) -> bool:
        options = self.options()
        return isinstance(options, ScoringOptions) and options.has_gate

    def options(self) -> Options:
        """Making them validates them."""
        return self.call(OPTIONS_OF[FUNCTIONS[self.name]])


def _top_level_keys() -> dict[str, Declared]:
    keys = {name: declared(CalibrateOptions)[name] for name in ("source", "revision", *_SHARED)}
    for name, kind in {"version": int, **dict.fromkeys(FUNCTIONS, dict)}.items():
        keys[name] = Declared(name=name, option=Option(repeatable=name == "quantize"), annotation=kind, default=MISSING)
    return keys


def _from_recipes_folder(value: str, option: Option, base: Path) -> str:
    if not option.path or _is_data_name(value):
        return value
    path = base / local_path(value)
    is_name = option.path == "path or name" and not path.exists() and not value.startswith(".")
    return value if is_name else str(path)


def _checked_value(value: Any, field: Declared, *, subject: str, base: Path) -> Any:
    types, option = field.types, field.option
    if option.choices and isinstance(value, float):  # as in sdk = 0.12
        value = str(value)
    if type(value) not in types and not (type(value) is int and float in types):
        raise RblnQuantError(f"{subject} must be {TYPE_NAMES[types[0]]}, not {value!r}.")
    return _from_recipes_folder(value, option, base) if isinstance(value, str) else value


def _checked(table: Settings, keys: Mapping[str, Declared], *, where: str, base: Path) -> Settings:
    values = {}
    for written, value in table.items():
        name = written.replace("-", "_")
        if name not in keys:
            raise _unknown(where, written, keys)
        if name in values:
            raise RblnQuantError(f"{where}: {name} is given twice, once as {name.replace('_', '-')}. Keep one.")
        field, subject = keys[name], f"{where}: {written}"
        if field.option.commas and isinstance(value, str):
            value = [each.strip() for each in value.split(",")]
        if field.option.repeatable and isinstance(value, list):
            values[name] = [_checked_value(each, field, subject=subject, base=base) for each in value]
        else:
            values[name] = _checked_value(value, field, subject=subject, base=base)
    return values


def _unknown(where: str, key: str, known: Iterable[str]) -> RblnQuantError:
    close = difflib.get_close_matches(key.lower(), list(known), 1)
    hint = f"Did you mean {close[0]}?" if close else f"Known keys: {', '.join(known)}."
    return RblnQuantError(f"{where}: unknown key {key}. {hint}")


def _read_top_level(path: Path) -> Settings:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise RblnQuantError(f"{path} is not valid TOML in UTF-8: {error}. Fix it.") from None
    top = _checked(document, _top_level_keys(), where=str(path), base=path.parent)
    if top.get("version", VERSION) != VERSION:
        raise RblnQuantError(
            f"{path} has version {top['version']}, but this release reads {VERSION}. Upgrade rbln-quant."
        )
    if "source" not in top or not top.keys() & FUNCTIONS.keys():
        raise RblnQuantError(f"{path} needs a source and at least one step: {', '.join(f'[{n}]' for n in FUNCTIONS)}.")
    if "convert" in top and "quantize" in top:
        raise RblnQuantError(f"{path} has both [convert] and [quantize]. Keep one.")
    return top


def _step(name: str, table: Settings, top: Settings, earlier: list[RecipeStep], *, path: Path) -> RecipeStep:
    """`earlier` are the steps that write, and whose outputs are there before this one."""
    model = earlier[-1].arguments["output"] if earlier else top["source"]
    fields, where = declared(OPTIONS_OF[FUNCTIONS[name]]), f"{path} [{name}]"
    keys = {key: field for key, field in fields.items() if field.option.in_recipes}
    arguments = {key: top[key] for key in _SHARED if key in top and key in keys}
    if top.get("revision") and not earlier and "revision" in fields:
        arguments["revision"] = top["revision"]
    if name in PRESETS and "compile" in top:
        arguments["layout"] = DEFAULT_LAYOUT
    if name in SCORING:
        arguments["save"] = model != top["source"]
        if "reference" not in table:
            arguments |= {"reference": top["source"], "reference_revision": top.get("revision")}
            for step in earlier:  # the source is the reference only with its adapter
                names = step.arguments.keys() & declared(AdapterOptions).keys()
                arguments |= {key: step.arguments[key] for key in sorted(names)}
    arguments |= _checked(table, keys, where=where, base=path.parent)
    if missing := [key for key, field in keys.items() if field.required and key not in arguments]:
        raise RblnQuantError(f"{where} needs {missing[0]}.")
    return RecipeStep(name, model, arguments)


def _choosing_step(top: Settings, candidates: list[RecipeStep], *, path: Path) -> RecipeStep:
    """[evaluate] and [compare] are one step, since the choice must know every gate."""
    outputs, tables = [step.arguments["output"] for step in candidates], [top.get(name, {}) for name in SCORING]
    if differing := [key for key, value in tables[0].items() if tables[1].get(key, value) != value]:
        raise RblnQuantError(f"{path}: [evaluate] and [compare] give {differing[0]} different values. Keep one.")
    if "calibrate" in top:
        raise RblnQuantError(f"{path} has [calibrate] after several [[quantize]]. Move its keys into them.")
    if len({step.arguments.get("adapter") for step in candidates}) > 1:
        raise RblnQuantError(f"{path}: the [[quantize]] tables need the same adapter, to have the same reference.")
    step = _step(
        "compare", {"checkpoints": [], "choose": True, **tables[0], **tables[1]}, top, candidates[:1], path=path
    )
    if not step.arguments["choose"] or not set(step.others) <= set(outputs):
        raise RblnQuantError(
            f"{path} [compare] chooses among the [[quantize]] tables. Drop `checkpoints` and `choose`."
        )
    return replace(step, arguments=step.arguments | {"checkpoints": outputs[1:]}, chooses=True)


def read_recipe(path: Path) -> list[RecipeStep]:
    """Relative paths in the file start from the file's folder."""
    top = _read_top_level(path)
    steps: list[RecipeStep] = []
    for name in (name for name in FUNCTIONS if name in top):
        if name in SCORING and any(step.chooses for step in steps):
            continue
        earlier = [step for step in steps if step.name in PRESETS]
        added = [_step(name, table, top, earlier, path=path) for table in as_tuple(top[name])]
        steps += added if len(added) < 2 else [*added, _choosing_step(top, added, path=path)]
    _validate(steps, path)
    return steps


def _validate(steps: list[RecipeStep], path: Path) -> None:
    """Everything that can be known from the recipe and the source's headers, whichever candidate is chosen."""
    outputs = [Path(step.arguments["output"]).resolve() for step in steps if "output" in step.arguments]
    if len(set(outputs)) < len(outputs):
        raise RblnQuantError(f"{path}: two steps have the same output. Give each its own.")
    candidates = [step for step in steps if step.name == "quantize"]
    for candidate in candidates or steps[:1]:
        plan = None
        for step in (step for step in steps if step is candidate or step not in candidates):
            try:
                plan = _validate_step(step, plan)
            except RblnQuantError as error:
                which = f" for {candidate.arguments['output']}" if len(candidates) > 1 and not step.chooses else ""
                raise RblnQuantError(f"{path} [{step.name}]{which}: {error}") from None


def _validate_step(step: RecipeStep, plan: Plan | None) -> Plan | None:
    """`plan` is that of the model which the step is given, and so is the result for the next one."""
    options = step.options()
    for data in step.data_files:
        if not Path(data).exists():
            raise RblnQuantError(f"data {data} does not exist. Paths start from the recipe's folder.")
    if isinstance(options, WriteOptions) and plan is None:
        return make_plan(describe(open_model(step.model, options)), PRESETS[step.name], options.part(JobOptions))
    if isinstance(options, WriteOptions) and plan:
        return _replanned(plan, step, options.part(JobOptions))
    if step.is_gate and step.arguments["reference"] == step.model:
        raise RblnQuantError(
            f"{step.model} would be its own reference. Add `reference`, the float model that it was made from."
        )
    if isinstance(options, ScoringOptions) and options.reference:
        open_model(options.reference, replace(options.part(ScoringOptions), revision=options.reference_revision))
    if step.name == "compare" and step.arguments.get("choose") and not step.chooses:
        raise RblnQuantError("a recipe chooses only among its own models. List them as [[quantize]] tables.")
    for other in () if step.chooses else step.others:
        describe(open_model(other, options.part(HubOptions)))
    if isinstance(options, CompileOptions) and plan:
        target = plan.output.target
        if target.compiles_itself:
            raise RblnQuantError(f"the {target.layout} layout cannot be compiled here: drop the layout, or this step.")
        architecture = plan.source.architecture
        graph, _ = resolve(options.part(GraphOptions), architecture, scheme=plan.scheme, sdk=SDKS[target.sdk])
        if options.dry_run:
            check_fits(graph, architecture, plan.scheme)
    return plan


def _replanned(earlier: Plan, step: RecipeStep, job: JobOptions) -> Plan | None:
    """A step on an output that does not exist yet, judged by that output's source. None if it cannot be."""
    try:
        return make_plan(
            earlier.source, PRESETS[step.name], replace(job, weights=job.weights or earlier.scheme.weights)
        )
    except RblnQuantError:
        return None
