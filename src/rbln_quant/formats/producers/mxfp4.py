"""`quant_method: mxfp4`: stacks of MXFP4 experts, as OpenAI publishes them."""

from ..storage import Module, Storage
from .base import Producer, e2m1_storage
from .settings import Keys


class Mxfp4(Producer):
    name = "mxfp4"
    methods = ("mxfp4",)
    keys = Keys(read=("quant_method",), inert=("modules_to_not_convert", "dequantize"))

    def storage(self, module: Module) -> Storage:
        return e2m1_storage(module, module.need("weight"), outer=None)
