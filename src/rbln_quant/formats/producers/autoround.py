"""auto-round's own format: GPTQ's or AWQ's tensors, as `packing_format` says."""

import re
from dataclasses import dataclass

from ..checkpoint import Checkpoint
from ..storage import Module, Storage
from .awq import awq_storage
from .base import AUTOROUND_FILE, Producer, Settings
from .gptq import gptq_storage
from .settings import PACKED_INTEGERS, Keys, lower

# Each packing, without its "auto_round:", as the checkpoint_format or AWQ version that stores the same.
_PACKINGS = {
    **dict.fromkeys(("auto", "auto_gptq", "gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "gptqmodel", "exllamav2", "triton"), "gptq_v2"),
    **dict.fromkeys(("auto_awq", "awq"), "gemm"),
}
_DEFAULTS = {"bits": 4, "group_size": 128, "sym": False, "desc_act": False, "data_type": "int"}
# The gptqmodel packing subtracts 1 from zero points in 0.5.1 and not in 0.15.1. The releases between were not read.
_LAST_WITH_OFFSET, _FIRST_WITHOUT_OFFSET = (0, 5, 1), (0, 15, 1)


def _in_a_block(name: str) -> bool:
    return bool(re.search(r"\.\d+\.", name))


def _is_pattern(key: str) -> bool:
    try:
        re.compile(key)
    except re.error:  # auto-round passes over such a key
        return False
    return True


@dataclass(frozen=True)
class AutoRound(Producer):
    modules: frozenset[str] = frozenset()  # the checkpoint's: such a key in extra_config is a name, not a pattern

    format = "auto-round"
    name = "auto-round"
    methods = ("auto-round", "auto_round", "intel/auto-round")
    settings_files = (AUTOROUND_FILE,)
    keys = PACKED_INTEGERS | Keys(
        read=("packing_format", "backend", "autoround_version"),
        inert=("zero_point",),  # zero points are stored either way
        only={"dynamic": (), "version": ("gemm",), "format": (), "checkpoint_format": ("gptq",)},
    )

    @classmethod
    def from_config(cls, settings: Settings, checkpoint: Checkpoint) -> Producer | None:
        found = super().from_config(settings, checkpoint)
        if found is None:
            return None
        modules = frozenset(name.rpartition(".")[0] for name in checkpoint.tensors)
        return cls(found.settings, found.files, modules=modules)

    def _matches(self, pattern: str, module: Module) -> bool:
        if pattern in self.modules or not _is_pattern(pattern) or not module.matches(pattern, re.search):
            return False
        # A pattern reaches the head only if it matches nothing in the blocks.
        in_blocks = filter(_in_a_block, self.modules)
        return _in_a_block(module.name) or not any(re.search(pattern, other) for other in in_blocks)

    def _settings_for(self, module: Module) -> Settings:
        """The top level, overridden by one entry of extra_config: the module's own, or else the first pattern's."""
        rules = self.rules("extra_config")

        def outcome(rule: Settings) -> Settings:
            given = {
                key: value for source in (self.settings, rule) for key, value in source.items() if value is not None
            }
            return {key: given.get(key, default) for key, default in _DEFAULTS.items()}

        if name := module.rule_in(rules):
            return outcome(rules[name] or {})
        outcomes = {key: outcome(rule) for key, rule in rules.items() if rule and self._matches(key, module)}
        first = self.first_match("extra_config", module, outcomes)
        return outcome({}) if first is None else outcomes[first]

    def _layout(self, *, symmetric: bool) -> str:
        packing = self.agreed("packing_format")
        backend = str(lower(self.settings.get("backend")))
        if packing is None and backend.startswith(("auto_round", "auto_gptq", "auto_awq", "gptq", "awq")):
            # Before 0.5 the packing is in `backend`, and a word anywhere in it decides.
            packing = next((word for word in ("gptq", "awq") if word in backend), backend)
        packing = (packing or "auto").removeprefix("auto_round:")
        if packing not in _PACKINGS:
            raise self.refused("packing_format", "backend")
        version = tuple(map(int, re.findall(r"\d+", str(self.settings.get("autoround_version")))[:3]))
        if packing == "gptqmodel" and version and version < _FIRST_WITHOUT_OFFSET:
            if version <= _LAST_WITH_OFFSET and symmetric:
                return "gptq"
            if not symmetric:  # symmetric zero points are known, so decoding would notice a wrong offset
                reason = f"whose zero points auto-round {self.settings['autoround_version']} may have stored less 1"
                raise self.refused("packing_format", reason=reason)
        return _PACKINGS[packing]

    def storage(self, module: Module) -> Storage:
        settings = self._settings_for(module)
        if not settings["data_type"].startswith("int"):
            raise self.unsupported(f"the data_type {settings['data_type']!r} for {module.name}")
        layout = self._layout(symmetric=settings["sym"])
        if layout == "gemm":
            return awq_storage(self, module, settings)
        return gptq_storage(self, module, settings, minus_one=layout == "gptq")
