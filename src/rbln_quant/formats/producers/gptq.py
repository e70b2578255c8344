"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it."""

import re

from ...errors import RblnQuantError
from ..storage import Field, Module, Storage, expect
from .base import AUTOAWQ_FILE, AUTOROUND_FILE, GPTQMODEL_FILE, Producer, Settings, group_block
from .settings import PACKED_INTEGERS

_DEFAULTS = {"bits": 4, "group_size": 128, "sym": False, "desc_act": False}


def with_dynamic(producer: Producer, module: Module, defaults: Settings) -> Settings:
    """A quantized module's values for the keys of `defaults`, after GPTQModel's `dynamic` rules.

    A `-:` rule beats every other. Otherwise the first match overrides the top level, key by key.
    """
    rules = producer.rules("dynamic")
    general = {key: producer.settings.get(key, default) for key, default in defaults.items()}
    outcomes = {}
    for pattern, rule in rules.items():
        if not module.matches(re.sub(r"^[+-]:", "", pattern)):
            continue
        if pattern.startswith("-:"):
            raise RblnQuantError(
                f"{module.name} has no float weight, but the config's dynamic rule {pattern!r} leaves it in float. "
                "Restore the config that belongs to these weights, or export them again."
            )
        outcomes[pattern] = {key: (rule or {}).get(key, value) for key, value in general.items()}
    first = producer.first_match("dynamic", module, outcomes)
    return general if first is None else outcomes[first]


def gptq_storage(producer: Producer, module: Module, settings: Settings, *, minus_one: bool) -> Storage:
    """Codes packed along the input, and zero points along the output."""
    bits, (rows, columns) = settings["bits"], module.shape
    if bits not in (2, 4, 8):
        raise producer.unsupported(f"{bits}-bit weights")
    block, per_word = group_block(settings["group_size"], module.shape), 32 // bits
    groups = -(-columns // block[1])
    codes = expect(module.need("qweight"), (-(-columns // per_word), rows), ["I32"])
    zeros = expect(module.need("qzeros"), (groups, -(-rows // per_word)), ["I32"])
    reordered = bool(settings.get("desc_act")) and groups > 1
    index = module.need("g_idx") if reordered else module.take("g_idx")
    return Storage(
        module.shape,
        Field(codes, transposed=True, packed_along="in", unsigned=True),
        f"int{bits}",
        Field(expect(module.scale_of(codes), (groups, rows)), transposed=True),
        block,
        Field(zeros, transposed=True, packed_along="out", unsigned=True, minus_one=minus_one),
        symmetric=bool(settings["sym"]),
        group_index=index and expect(index, (columns,), ["I32", "I64"]),
        reordered=reordered,
    )


class Gptq(Producer):
    format = "gptq"
    name = "GPTQ"
    methods = ("gptq",)
    keys = PACKED_INTEGERS
    settings_files = (GPTQMODEL_FILE, AUTOAWQ_FILE, AUTOROUND_FILE)

    def storage(self, module: Module) -> Storage:
        # Where these two differ, GPTQModel follows one and transformers the other.
        dialect = self.agreed("checkpoint_format", "format") or "gptq"
        if dialect not in ("gptq", "gptq_v2"):
            raise self.refused("checkpoint_format", "format")
        return gptq_storage(self, module, with_dynamic(self, module, _DEFAULTS), minus_one=dialect == "gptq")
