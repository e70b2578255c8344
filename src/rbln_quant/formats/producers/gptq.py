"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it."""

import re
from typing import Any

from ..checkpoint import Checkpoint
from ..stored import Field, Module, Storage, expect, group_block
from .base import Producer

_SETTINGS = "quantize_config.json"


class Gptq(Producer):
    format = "gptq"
    name = "GPTQ"
    methods = ("gptq",)
    settings_files = (_SETTINGS,)

    @classmethod
    def from_config(cls, settings: dict[str, Any], checkpoint: Checkpoint) -> Producer | None:
        if settings.get("quant_method", "gptq") == "gptq" and checkpoint.folder.exists(_SETTINGS):
            side = checkpoint.folder.json(_SETTINGS)
            producer = cls({"quant_method": "gptq"} | side | settings)
            if len({_dialect(source) for source in (side, settings)} - {None}) > 1:
                raise producer.unsupported(f"one checkpoint_format in config.json and another in {_SETTINGS}")
            settings = producer.settings
        return super().from_config(settings, checkpoint)

    def _for(self, module: Module) -> dict[str, Any]:
        """The settings with GPTQModel's first matching `dynamic` override."""
        for pattern, override in (self.settings.get("dynamic") or {}).items():
            if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), module.name):
                return self.settings | override
        return self.settings

    def storage(self, module: Module) -> Storage:
        settings, (rows, columns) = self._for(module), module.shape
        bits, dialect = settings.get("bits"), _dialect(settings) or "gptq"
        if bits not in (2, 4, 8):
            raise self.unsupported(f"{bits}-bit weights")
        if dialect not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            raise self.unsupported(f"the checkpoint_format {'marlin' if dialect == 'gptq' else dialect}")
        block, per_word = group_block(settings.get("group_size"), module.shape), 32 // bits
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
            Field(zeros, transposed=True, packed_along="out", unsigned=True, minus_one=dialect == "gptq"),
            symmetric=bool(settings.get("sym")),
            group_index=index and expect(index, (columns,), ["I32", "I64"]),
            reordered=reordered,
        )


def _dialect(settings: dict[str, Any]) -> str | None:
    return settings.get("checkpoint_format") or settings.get("format")
