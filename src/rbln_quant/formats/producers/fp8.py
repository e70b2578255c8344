"""`quant_method: fp8` (AutoFP8, and the block fp8 of DeepSeek, transformers and auto-round) and fbgemm."""

from ..stored import Inputs, Module, Storage, byte_storage, square_block
from .base import Producer


class Fp8(Producer):
    name = "fp8"
    methods = ("fp8",)
    unused = ("q_scale", "prob_scale")

    def storage(self, module: Module) -> Storage:
        size = self.settings.get("weight_block_size")
        # weight_scale_inv multiplies, despite its name.
        return byte_storage(module, "fp8", square_block(size) if size else None, "weight_scale_inv")

    def inputs(self, module: Module) -> Inputs | None:
        scheme = self.settings.get("activation_scheme")
        return Inputs("fp8", dynamic=scheme == "dynamic") if scheme else None

    def kv_dtype(self) -> str | None:
        return "fp8" if self.settings.get("kv_cache_scheme") else None

    def kv_before_rope(self) -> bool:
        return True  # AutoFP8 observes the output of k_proj


class Fbgemm(Producer):
    name = "fbgemm"
    methods = ("fbgemm_fp8",)
    unused = ("input_scale_ub",)

    def storage(self, module: Module) -> Storage:
        return byte_storage(module, "fp8", (1, module.shape[1]))

    def inputs(self, module: Module) -> Inputs | None:
        return Inputs("fp8", dynamic=True)
