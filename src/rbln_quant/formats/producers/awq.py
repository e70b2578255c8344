"""The GEMM layout of AutoAWQ, which GPTQModel and auto-round also write, and Quark's variant of it."""

from ..checkpoint import Checkpoint
from ..storage import Field, Module, Storage, expect
from .base import AUTOAWQ_FILE, AUTOROUND_FILE, GPTQMODEL_FILE, Producer, Settings, group_block
from .gptq import with_dynamic
from .quark import EXPORT, pack_method
from .settings import PACKED_INTEGERS, Keys, lower

_LAYOUT = ("version", "format", "checkpoint_format")
_DEFAULTS = {"bits": 4, "group_size": 128}
_SAMPLED_BYTES = 4096


def awq_storage(
    producer: Producer, module: Module, settings: Settings, *, signed: bool = False, interleaved: bool = True
) -> Storage:
    """Codes and zero points packed along the output. Signed codes are symmetric."""
    if settings["bits"] != 4:
        raise producer.unsupported(f"{settings['bits']}-bit weights in AWQ's layout")
    rows, columns = module.shape
    block = group_block(settings["group_size"], module.shape)
    groups = -(-columns // block[1])

    def field(length: int, *names: str) -> Field:
        tensor = expect(module.need(*names), (length, rows // 8), ["I32"])
        return Field(tensor, transposed=True, packed_along="out", interleaved=interleaved, unsigned=not signed)

    # Under transformers 5.6 and later, Quark's names come out as qqzeros and qscales.
    codes, zero = field(columns, "qweight"), None
    if not signed or module.peek("qzeros", "qqzeros"):
        zero = field(groups, "qzeros", "qqzeros")
    scale = Field(expect(module.scale_of(codes.tensor, "qscales"), (groups, rows)), transposed=True)
    return Storage(module.shape, codes, "int4", scale, block, zero, symmetric=signed)


def _zero_points_are_zero(checkpoint: Checkpoint) -> bool:
    """Symmetric unsigned codes have zero points of 8, and signed ones of 0. Decoding checks the other tensors."""
    for name, tensor in checkpoint.tensors.items():
        if name.endswith((".qzeros", ".qqzeros")):
            return not any(checkpoint.folder.read(tensor.file, tensor.offset, min(tensor.size, _SAMPLED_BYTES)))
    return False


class Awq(Producer):
    format = "awq"
    name = "AWQ"
    methods = ("awq",)
    settings_files = (GPTQMODEL_FILE, AUTOAWQ_FILE, AUTOROUND_FILE)
    # transformers 5 writes GPTQConfig's defaults here too, so `sym: true` can stand beside zero points.
    keys = PACKED_INTEGERS | Keys(
        read=(*_LAYOUT, "zero_point", "backend"),
        inert=("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "sym", "desc_act"),
    )

    @classmethod
    def from_config(cls, settings: Settings, checkpoint: Checkpoint) -> Producer | None:
        found = super().from_config(settings, checkpoint)
        if found is None:
            return None
        if "pack_method" in found.settings or "export" in found.settings:
            return QuarkAwq(found.settings, found.files)
        # Saving again through transformers drops both of Quark's keys.
        if found.agreed("zero_point") is False and _zero_points_are_zero(checkpoint):
            remark = (
                "The config has zero_point: false and the stored zero points are 0, so the codes are read as Quark's "
                'signed ones. No pack_method is given, and Quark\'s default, "reorder", is assumed.'
            )
            return QuarkAwq(found.settings, found.files, (remark,))
        return found

    def _settings_for(self, module: Module) -> Settings:
        for key in _LAYOUT:
            if self.agreed(key) not in (None, "gemm"):
                raise self.refused(key)
        if lower(self.settings.get("backend")) == "llm-awq":  # another layout, whatever `version` says
            raise self.refused("backend")
        return with_dynamic(self, module, _DEFAULTS)

    def storage(self, module: Module) -> Storage:
        return awq_storage(self, module, self._settings_for(module))


class QuarkAwq(Awq):
    """Quark's `custom_mode="awq"`: its own int4 or uint4 tensors under AutoAWQ's names."""

    name = "Quark AWQ"
    keys = Awq.keys | Keys(only={"pack_method": ("order", "reorder")}, nested={"export": EXPORT})

    def storage(self, module: Module) -> Storage:
        signed = self.agreed("zero_point") is False
        interleaved = pack_method(self.settings) != "order"
        return awq_storage(self, module, self._settings_for(module), signed=signed, interleaved=interleaved)
