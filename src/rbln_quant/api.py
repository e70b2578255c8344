"""The public functions, one for each command. Heavy imports wait until a function needs them."""

from typing import Any

from .compiler.selftest import check_claims
from .declaration import as_flags, command
from .evaluation.evaluate import compare_checkpoints, evaluate_checkpoint
from .evaluation.verify import verify_server
from .formats.checkpoint import open_model
from .options.commands import (
    CalibrateOptions,
    CompileOptions,
    ConvertOptions,
    GenerateOptions,
    InspectOptions,
    LoadOptions,
    PlanOptions,
    QuantizeOptions,
    ReportOptions,
    SelftestOptions,
    VerifyOptions,
)
from .options.groups import AdapterOptions, HubOptions, JobOptions
from .options.scoring import CompareOptions, EvaluateOptions
from .pipeline.job import write_model
from .planning import CALIBRATE, CONVERT, QUANTIZE
from .planning.inspection import overview
from .reporting.report import write_report
from .results import (
    Comparison,
    Compilation,
    Evaluation,
    Generation,
    Inspection,
    Recorded,
    Report,
    Selftest,
    SizingResult,
    Verification,
    Written,
)
from .sizing.candidates import choose
from .sizing.outline import read_outline
from .targets.scheme import QuantizationConfig


@command(InspectOptions)
def inspect(options: InspectOptions) -> Inspection:
    """A checkpoint's format, scheme, scales and size, and what `convert` would do with these options."""
    result = overview(open_model(options.source, options), options.part(JobOptions))
    which_model = as_flags(options.part(AdapterOptions).changed() | options.part(HubOptions).changed())
    result["options"] += which_model
    if result["quantize_options"]:
        result["quantize_options"] += which_model
    return result


@command(LoadOptions)
def load(options: LoadOptions) -> Any:
    """A float32 transformers model with quantized linears and KV scales in place, or only its first `layers`.

    A producer's checkpoint is loaded as `convert` would write it: by default, or for `quantization`.
    """
    checkpoint, scheme = open_model(options.source, options), options.quantization

    from .runtime.loading import ModelLoader

    if scheme is None:
        return ModelLoader.as_stored(checkpoint).load(options.layers)
    if not isinstance(scheme, QuantizationConfig):
        scheme = QuantizationConfig.from_dict(scheme)
    return ModelLoader.as_scheme(checkpoint, scheme).load(options.layers)


@command(GenerateOptions)
def generate(options: GenerateOptions) -> Generation:
    """Continue a prompt in the simulator, greedily at temperature 0. `stream` is called with each new piece of text."""
    checkpoint = open_model(options.checkpoint, options)

    from .runtime.device import resolve_device
    from .runtime.loading import ModelLoader
    from .simulator.generation import generate_text

    resolve_device(options.device)
    return generate_text(ModelLoader.as_stored(checkpoint), options)


@command(PlanOptions)
def plan(options: PlanOptions) -> SizingResult:
    """From config.json alone: each scheme that the NPU takes, the devices that it needs, and which one to use."""
    return choose(read_outline(options.source, options), options)


@command(ConvertOptions)
def convert(options: ConvertOptions) -> Written:
    """Make a third-party quantized checkpoint RBLN-ready."""
    return write_model(CONVERT, options)


@command(QuantizeOptions)
def quantize(options: QuantizeOptions) -> Written:
    """Quantize a float model, or requantize a quantized one."""
    return write_model(QUANTIZE, options)


@command(CalibrateOptions)
def calibrate_scales(options: CalibrateOptions) -> Written:
    """Measure a quantized checkpoint's activation and KV scales. Codes that fit stay as they are."""
    return write_model(CALIBRATE, options)


@command(CompileOptions)
def compile(options: CompileOptions) -> Compilation:
    """Check the options, then have the SDK compile into `output`. A dry run writes nothing and needs no compiler."""
    from .compiler.compile import compile_checkpoint

    return compile_checkpoint(open_model(options.checkpoint, options), options)


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Evaluation:
    """Perplexity, KL with its interval, top-1 agreement and tasks, or the embeddings' cosine, as the NPU would round.

    `passed` is false if a gate is set and any measure fails it, and `advice` then says what would help.
    """
    return evaluate_checkpoint(options)


@command(CompareOptions)
def compare(options: CompareOptions) -> Comparison:
    """Score several checkpoints against one reference, which runs once, and say which of them can be told apart.

    `passed` is false if any fails a gate, or with `no_worse` unless the first is shown to be within a tenth of each
    other's loss. With `choose`, it is false only if all fail, and `chosen` is the smallest that passes.
    """
    return compare_checkpoints(options)


@command(VerifyOptions)
def verify(options: VerifyOptions) -> Verification | Recorded:
    """Whether a running server, or a recording of one, computes this folder's model. With `record`, only ask it."""
    return verify_server(options)


@command(SelftestOptions)
def selftest(options: SelftestOptions) -> Selftest:
    """Compile and run tiny models on this machine's NPU. `passed` is false if a claim that is relied on fails."""
    return check_claims(options)


@command(ReportOptions)
def report(options: ReportOptions) -> Report:
    """Write one self-contained HTML page on a folder that rbln-quant wrote, with its evaluation and comparison."""
    return write_report(options)
