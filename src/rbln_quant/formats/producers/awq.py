"""AutoAWQ's GEMM layout."""

from typing import Any

from ..checkpoint import Checkpoint
from ..stored import Field, Module, Storage, expect, group_block
from .base import Producer

_SETTINGS = "quant_config.json"


class Awq(Producer):
    format = "awq"
    name = "AWQ"
    methods = ("awq",)
    settings_files = (_SETTINGS,)

    @classmethod
    def from_config(cls, settings: dict[str, Any], checkpoint: Checkpoint) -> Producer | None:
        if not settings and checkpoint.folder.exists(_SETTINGS):
            side = checkpoint.folder.json(_SETTINGS)
            if "w_bit" in side:
                return cls(side | {"bits": side["w_bit"], "group_size": side.get("q_group_size")})
        return super().from_config(settings, checkpoint)

    def storage(self, module: Module) -> Storage:
        bits, version = self.settings.get("bits", 4), str(self.settings.get("version") or "gemm").lower()
        if (bits, version) != (4, "gemm"):
            raise self.unsupported(f"{bits}-bit weights in the {version} layout")
        rows, columns = module.shape
        block = group_block(self.settings.get("group_size", 128), module.shape)
        groups = -(-columns // block[1])

        def field(name: str, length: int) -> Field:
            tensor = expect(module.need(name), (length, rows // 8), ["I32"])
            return Field(tensor, transposed=True, packed_along="out", interleaved=True, unsigned=True)

        codes, zero = field("qweight", columns), field("qzeros", groups)
        scale = Field(expect(module.scale_of(codes.tensor), (groups, rows)), transposed=True)
        return Storage(module.shape, codes, "int4", scale, block, zero, symmetric=False)
