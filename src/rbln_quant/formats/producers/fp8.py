"""`quant_method: fp8` (AutoFP8, GPTQModel, and the block fp8 of DeepSeek, transformers and auto-round) and fbgemm."""

from dataclasses import replace

from ..checkpoint import Checkpoint
from ..storage import Inputs, Module, Storage
from .base import AUTOROUND_FILE, GPTQMODEL_FILE, Producer, Settings, byte_storage, square_block
from .gptq import with_dynamic
from .settings import AUTOROUND, GPTQMODEL, GPTQMODEL_RULE, Keys, lower

# A weight's dtype says which of these it has.
_FORMATS = ("fp8", "e4m3", "e5m2", "e4m3fn", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_GPTQMODEL_SCALES = Keys(
    read=("weight_block_size",),
    only={
        **dict.fromkeys(("format", "checkpoint_format", "fmt"), _FORMATS),
        "weight_scale_method": ("tensor", "row", "block"),
        "weight_scale_semantics": ("inverse",),
    },
)


class Fp8(Producer):
    name = "fp8"
    methods = ("fp8",)
    settings_files = (GPTQMODEL_FILE, AUTOROUND_FILE)
    keys = AUTOROUND | Keys(
        read=("quant_method", "weight_block_size", "kv_cache_scheme", "static_kv_dtype"),
        inert=("dequantize", "modules_to_convert", "act_bits", "weight_per_tensor", "act_per_tensor"),
        only={
            "activation_scheme": ("static", "dynamic", "none"),
            "fmt": _FORMATS,
            "scale_fmt": ("float", "ue8m0"),
            "expert_dtype": ("fp8",),
        },
    )
    unused = ("q_scale", "prob_scale")

    @classmethod
    def from_config(cls, settings: Settings, checkpoint: Checkpoint) -> Producer | None:
        found = super().from_config(settings, checkpoint)
        if found is None:
            return None
        marked = found.settings.keys() & {"weight_scale_semantics", "weight_scale_method"}
        if marked or found.settings.get("method") == "fp8" or "gptqmodel" in str(found.settings.get("meta")):
            return GptqModelFp8(found.settings, found.files)
        return found

    def storage(self, module: Module) -> Storage:
        size = self.agreed("weight_block_size")
        # weight_scale_inv multiplies, despite its name.
        return byte_storage(module, "fp8", square_block(size) if size else None, "weight_scale_inv")

    def inputs(self, module: Module) -> Inputs | None:
        scheme = self.agreed("activation_scheme")
        return Inputs("fp8", dynamic=scheme == "dynamic") if scheme in ("static", "dynamic") else None

    def kv_dtype(self) -> str | None:
        if declared := self.agreed("static_kv_dtype"):
            return "fp8" if declared.endswith("float8_e4m3fn") else declared
        return "fp8" if self.settings.get("kv_cache_scheme") else None

    def kv_before_rope(self) -> bool:
        return not self.agreed("weight_block_size")  # AutoFP8, which has no blocks, observes the output of k_proj


class GptqModelFp8(Fp8):
    """GPTQModel 7's weight-only fp8, where weight_scale_inv divides."""

    name = "GPTQModel fp8"
    keys = (
        Fp8.keys
        | GPTQMODEL
        | _GPTQMODEL_SCALES
        | Keys(nested={"dynamic": Keys(each=GPTQMODEL_RULE | _GPTQMODEL_SCALES | Keys(weights=True))})
    )

    def storage(self, module: Module) -> Storage:
        settings = with_dynamic(self, module, {"weight_scale_method": None, "weight_block_size": None})
        method, size = lower(settings["weight_scale_method"]), settings["weight_block_size"]
        if method == "block" or (method is None and size):
            block = square_block(size)
        elif method == "tensor":
            block = module.shape
        else:
            block = (1, module.shape[1])
        if not module.peek("weight_scale_inv"):  # nothing says that a scale of another name would divide
            module.need("weight_scale_inv")
        return replace(byte_storage(module, "fp8", block, "weight_scale_inv"), scale_divides=True)


class Fbgemm(Producer):
    name = "fbgemm"
    methods = ("fbgemm_fp8",)
    keys = Keys(read=("quant_method",), inert=("modules_to_not_convert",), dropped={"activation_scale_ub": (1200,)})
    unused = ("input_scale_ub",)

    def storage(self, module: Module) -> Storage:
        return byte_storage(module, "fp8", (1, module.shape[1]))

    def inputs(self, module: Module) -> Inputs | None:
        return Inputs("fp8", dynamic=True)
