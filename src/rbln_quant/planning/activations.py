"""Choose the activation and KV-cache formats: what was asked for, else what the source has and the target can run."""

from dataclasses import replace

from ..errors import RblnQuantError, some
from ..formats import scales
from ..notes import Note
from ..quant.formats import FORMATS, FP8, NumberFormat, turns_off
from ..targets.scheme import QuantizationConfig, eight_bit_activations
from .methods import fixed_inputs
from .plan import Request

_CALIBRATE = "`rbln-quant calibrate`"


class SchemeChooser:
    """Collects a note wherever the result is less than what the source has."""

    def __init__(self, request: Request, *, weights: NumberFormat, multiplied: bool, refitted: bool) -> None:
        self._request = request
        self._source = request.source
        self._weights = weights
        self._multiplied = multiplied  # a pre-scale went into a weight, so the input scales describe other inputs
        self._refitted = refitted  # the weights are transformed, so none of the source's scales apply
        self.notes: list[Note] = []

    def scheme(self) -> QuantizationConfig:
        return self._with_cache(self._foldable(self._with_activations()))

    def measures(self, asked: str | None) -> bool:
        """Whether scales are measured anew, for activations or a cache whose option is `asked`."""
        preset = self._request.preset
        return preset.measures_all or (preset.may_measure and (bool(asked) or self._refitted))

    def _with_activations(self) -> QuantizationConfig:
        request, target = self._request, self._request.target
        asked, plain = request.options.activations, QuantizationConfig(weights=self._weights.name)
        takes_inputs = target.quantizes_activations and not self._weights.for_experts
        if not target.quantizes_activations and asked in FORMATS:
            raise RblnQuantError(f"{target.name} quantizes weights and the KV cache only: drop --activations.")
        if asked:
            replace(plain, activations=asked)  # refuses a mismatched pair
        kinds = {linear.inputs for _, linear in self._source.projections() if linear.inputs}
        found = " and ".join(sorted(map(str, kinds)))

        if turns_off(asked) or not takes_inputs:
            if kinds:
                why = "as asked" if asked else f"{target.name} does not quantize them"
                self.notes.append(
                    Note(
                        "activations",
                        f"The source's {found} activations become fp16 ({why}); their scales are dropped.",
                    )
                )
            return plain
        format = FORMATS[eight_bit_activations(self._weights.name)]
        static = replace(plain, activations=format.name)
        had = any(kind.format == format for kind in kinds)
        by_default = request.preset.measures_all and (format.is_float or request.options.static)
        if not asked and (not (had or by_default) or target.unsupported_scheme(static)):
            if kinds:
                self.notes.append(
                    Note("activations", f"The source's {found} activations do not suit this target: they become fp16.")
                )
            return plain

        fault = target.unsupported_dynamic_inputs(self._source.architecture)
        runs_dynamic = not format.is_float and not fault and not request.options.static
        if self.measures(asked):
            return replace(static, dynamic=runs_dynamic)
        reason = self._unsupported_static_inputs(format)
        if reason is None:
            return static
        if runs_dynamic and (asked or all(kind.dynamic for kind in kinds)):
            return replace(static, dynamic=True)
        if fault and not format.is_float:
            reason += f", and {fault}"
        if asked:
            raise RblnQuantError(
                f"{asked} activations need a static input scale for every projection, but {reason}. "
                f"Measure them with {_CALIBRATE}, or pass --activations fp16."
            )
        self.notes.append(
            Note("activations", f"Activations become fp16: {reason}. {_CALIBRATE} measures static {format} scales.")
        )
        return plain

    def _foldable(self, scheme: QuantizationConfig) -> QuantizationConfig:
        options, target, architecture = self._request.options, self._request.target, self._source.architecture
        fold = target.fold(scheme, architecture) if scheme.static_activations else None
        if fold is None:
            return scheme
        fixed = fixed_inputs(feed for block in architecture.blocks for feed in block.folded_groups(fold.only_with_bias))
        if not fixed:
            return scheme
        reason = f"{fold.fault} unless it is folded away, and nothing before {fixed} can take one"
        if scheme.integer_inputs and not target.unsupported_dynamic_inputs(architecture):
            if options.static:
                raise RblnQuantError(f"--static is not possible: {reason}. Drop it, for dynamic scales.")
            self.notes.append(Note("activations", f"Activations become dynamic: {reason}."))
            return replace(scheme, dynamic=True)
        if options.activations or options.static:
            raise RblnQuantError(f"Activations cannot be quantized: {reason}. Pass --activations fp16.")
        self.notes.append(Note("activations", f"Activations stay in fp16: {reason}."))
        return replace(scheme, activations="fp16")

    def _unsupported_static_inputs(self, format: NumberFormat) -> str | None:
        checkpoint = self._source.checkpoint
        linears = {name: linear for name, linear in self._source.projections() if name not in self._request.kept}
        if not any(linear.input_scale for linear in linears.values()):
            dynamic = any(linear.inputs and linear.inputs.dynamic for linear in linears.values())
            return f"the source's activations are dynamic {format}" if dynamic else "the source has none"
        usable = {
            name
            for name, linear in linears.items()
            if linear.input_scale and linear.inputs and linear.inputs.format == format and not linear.inputs.dynamic
        }
        if missing := [name for name in linears if name not in usable]:
            return f"the source has no static {format} input scale for {some(missing)}"
        if self._multiplied:
            return "a pre_quant_scale had to go into the weights, so the source's input scales no longer apply"
        if checkpoint.local and any(scales.has_input_offset(checkpoint, linear) for linear in linears.values()):
            return "the source's inputs have zero points, which the NPU lacks"
        return None

    def _with_cache(self, scheme: QuantizationConfig) -> QuantizationConfig:
        request, source = self._request, self._source
        asked = request.options.kv_cache
        had = bool(source.producer.kv_dtype()) or any(block.kv for block in source.blocks)
        if turns_off(asked) or not (asked or had or request.preset.measures_all):
            if had:
                self.notes.append(
                    Note("cache", "The KV cache becomes fp16, as asked; the source's KV scales are dropped.")
                )
            return scheme

        reason = request.target.unsupported_cache(source.architecture, scheme.weights)
        if not request.npu_has_fp8:
            reason = f"{request.options.npu} is an ATOM NPU, which has no fp8"
        advice = ""
        if not reason and not self.measures(asked):
            reason = self._unsupported_cache_scales()
            advice = f"{_CALIBRATE} measures fp8 KV scales."
        if not reason:
            return replace(scheme, kv_caches="fp8")
        if asked:
            raise RblnQuantError(f"An fp8 KV cache is not possible: {reason}. {advice or 'Pass --kv-cache fp16.'}")
        self.notes.append(Note("cache", f"The KV cache is left in fp16: {reason}. {advice}".rstrip()))
        return scheme

    def _unsupported_cache_scales(self) -> str | None:
        source, declared = self._source, self._source.producer.kv_dtype()
        missing = [index for index in scales.cached_blocks(source) if not scales.has_kv_scales(source, index)]
        if missing:
            return f"the source has no K and V scales for {some(map(source.architecture.names.block, missing))}"
        if declared and FORMATS.get(declared) != FP8:
            return f"the source's KV scales are for {declared}"
        stored = [linear.storage for _, linear in source.projections() if linear.quantized]
        if declared is None and not all(storage.is_fp8 for storage in stored):
            return "no config says which number format the source's KV scales are for"
        return None
