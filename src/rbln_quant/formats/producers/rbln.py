"""Our own output for SDK 0.9 and 0.8, whose quantization_config is the vendor's `quantization` dict."""

from ...targets.optimum import OLD_QUANT_METHOD
from ..storage import WEIGHT_SCALES, Inputs, Module, Storage
from .base import Producer, byte_storage
from .settings import Keys


class Rbln(Producer):
    name = "rbln-quant"
    methods = (OLD_QUANT_METHOD,)
    keys = Keys(
        read=("quant_method", "weights", "activations", "kv_caches"), inert=("format",), dropped={"dynamic": ()}
    )

    def storage(self, module: Module) -> Storage:
        storage = byte_storage(module, self.settings["weights"], None)
        module.take(*WEIGHT_SCALES)  # the second copy that SDK 0.8 wants
        return storage

    def inputs(self, module: Module) -> Inputs | None:
        return None if self.settings["activations"] == "fp16" else Inputs(self.settings["activations"])

    def kv_dtype(self) -> str | None:
        return "fp8" if self.settings["kv_caches"] == "fp8" else None
