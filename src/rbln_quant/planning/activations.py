"""Choose the activation and KV-cache formats: what was asked for, else what the source has and the target can run."""

from dataclasses import dataclass, replace

from ..errors import RblnQuantError, some
from ..families import layer_prefix
from ..formats import scales
from ..formats.describe import Source
from ..recipe import Recipe
from ..scheme import QuantizationConfig, eight_bit_activations
from ..target import SDKS, npu_named

_CALIBRATE = "`rbln-quant calibrate`"


@dataclass(frozen=True)
class Chooser:
    source: Source
    recipe: Recipe
    weights: str
    multiplied: bool  # some pre-scale went into a weight, so the source's input scales describe other inputs
    refitted: bool  # the weights are transformed, so none of the source's scales apply
    notes: list[str]

    @property
    def can_measure(self) -> bool:
        return self.recipe.command != "convert"

    def activations(self) -> QuantizationConfig:
        asked, plain = self.recipe.activations, QuantizationConfig(weights=self.weights)
        if self.recipe.layout == "vllm" and asked not in (None, "fp16"):
            raise RblnQuantError("--layout vllm quantizes weights and the KV cache only: drop --activations.")
        if asked:
            replace(plain, activations=asked)  # refuses a mismatched pair
        kinds = {linear.inputs for _, linear in self.source.projections() if linear.inputs}
        found = " and ".join(sorted(f"{'dynamic' if k.dynamic else 'static'} {k.dtype}" for k in kinds))
        dtype = eight_bit_activations(self.weights)

        if asked == "fp16" or self.recipe.layout == "vllm":
            why = "as asked" if asked else "the vllm layout does not quantize them"
            self._note(bool(kinds), f"The source's {found} activations become fp16 ({why}); their scales are dropped.")
            return plain
        had = any(kind.dtype == dtype for kind in kinds)
        wanted = bool(asked) or had or (self.recipe.command == "calibrate" and (dtype == "fp8" or self.recipe.static))
        static = replace(plain, activations=dtype)
        dynamic = replace(static, dynamic=True) if dtype == "int8" else static
        if not wanted or (not asked and SDKS[self.recipe.sdk].objection(static)):
            self._note(bool(kinds), f"The source's {found} activations do not suit this target: they become fp16.")
            return plain

        biased = bool(self.source.architecture.biased)
        runs_dynamic = dtype == "int8" and not biased and not self.recipe.static
        if self.recipe.command == "calibrate" or (self.can_measure and (asked or self.refitted)):
            return dynamic if runs_dynamic else static
        obstacle = self._static_obstacle(dtype)
        if obstacle is None:
            return static
        if runs_dynamic and (asked or all(kind.dynamic for kind in kinds)):
            return dynamic
        if dtype == "int8" and biased:
            obstacle += ", and the SDK gets biases wrong with dynamic int8"
        if asked:
            raise RblnQuantError(
                f"{asked} activations need a static input scale for every projection, but {obstacle}. "
                f"Measure them with {_CALIBRATE}, or pass --activations fp16."
            )
        self.notes.append(f"Activations become fp16: {obstacle}. {_CALIBRATE} measures static {dtype} scales.")
        return plain

    def _static_obstacle(self, dtype: str) -> str | None:
        linears, checkpoint = dict(self.source.projections()), self.source.checkpoint
        if not any(linear.input_scale for linear in linears.values()):
            dynamic = any(linear.inputs and linear.inputs.dynamic for linear in linears.values())
            return f"the source's activations are dynamic {dtype}" if dynamic else "the source has none"
        usable = {
            name
            for name, linear in linears.items()
            if linear.input_scale and linear.inputs and linear.inputs.dtype == dtype and not linear.inputs.dynamic
        }
        if missing := [name for name in linears if name not in usable]:
            return f"the source has no static {dtype} input scale for {some(missing)}"
        if self.multiplied:
            return "a pre_quant_scale had to go into the weights, so the source's input scales no longer apply"
        if checkpoint.local and any(scales.has_input_offset(checkpoint, linear) for linear in linears.values()):
            return "the source's inputs have zero points, which the NPU lacks"
        return None

    def kv_cache(self, scheme: QuantizationConfig) -> QuantizationConfig:
        asked, source, fp8 = self.recipe.kv_cache, self.source, replace(scheme, kv_caches="fp8")
        declared = source.producer.kv_dtype()
        had = bool(declared) or any(layer.kv for layer in source.layers)
        if asked == "fp16" or not (asked or had or self.recipe.command == "calibrate"):
            self._note(had, "The KV cache becomes fp16, as asked; the source's KV scales are dropped.")
            return scheme

        obstacle, way_out = self._kv_target_obstacle(fp8), "Pass --kv-cache fp16."
        if not obstacle and not (self.recipe.command == "calibrate" or (self.can_measure and (asked or self.refitted))):
            obstacle, way_out = self._kv_source_obstacle(declared), f"{_CALIBRATE} measures fp8 KV scales."
        if obstacle and asked:
            raise RblnQuantError(f"An fp8 KV cache is not possible: {obstacle}. {way_out}")
        if obstacle:
            self.notes.append(f"The KV cache is left in fp16: {obstacle}." + f" {way_out}" * (_CALIBRATE in way_out))
        return scheme if obstacle else fp8

    def _kv_target_obstacle(self, scheme: QuantizationConfig) -> str | None:
        if self.recipe.npu and not npu_named(self.recipe.npu).fp8:
            return f"{self.recipe.npu} is an ATOM NPU, which has no fp8"
        if any(self.source.architecture.windows):
            return "the model has a sliding window, with which the SDK cannot keep an fp8 cache"
        if SDKS[self.recipe.sdk].legacy and scheme.weights != "fp8":
            return f"SDK {self.recipe.sdk} drops KV scales unless the weights are fp8 (--sdk 0.12 keeps them)"
        return None

    def _kv_source_obstacle(self, declared: str | None) -> str | None:
        layers = range(len(self.source.layers))
        if missing := [layer_prefix(i).rstrip(".") for i in layers if not scales.has_kv_scales(self.source, i)]:
            return f"the source has no K and V scales for {some(missing)}"
        if declared not in (None, "fp8"):
            return f"the source's KV scales are for {declared}"
        stored = [linear.storage for _, linear in self.source.projections() if linear.quantized]
        if declared is None and not all(storage.is_fp8 for storage in stored):
            return "no config says which number format the source's KV scales are for"
        return None

    def _note(self, condition: bool, text: str) -> None:
        if condition:
            self.notes.append(text)
