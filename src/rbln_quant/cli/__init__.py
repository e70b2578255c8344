"""The command line. Each command calls one public function."""

import atexit
import gc

import click

from ..version import __version__
from . import commands
from .terminal import Commands


@click.group(
    cls=Commands,
    commands=[
        commands.plan,
        commands.inspect,
        commands.convert,
        commands.quantize,
        commands.calibrate,
        commands.evaluate,
        commands.compare,
        commands.generate,
        commands.compile,
        commands.verify,
        commands.selftest,
        commands.report,
        commands.run,
        commands.completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="rbln-quant")
def main() -> None:
    """Get language models onto Rebellions NPUs, quantized and checked.

    A SOURCE or CHECKPOINT is a folder, a .safetensors file beside its config, or a Hub id.

    \b
    Examples:
      rbln-quant plan someone/model-70B --npu RBLN-CA22
      rbln-quant convert someone/model-FP8 -o ready
      rbln-quant quantize HuggingFaceTB/SmolLM2-135M-Instruct -o ready --weights int4
      rbln-quant compile ready -o compiled --npu RBLN-CA22

    Exit status: 0 done, 1 refused input or a failed check, 2 usage, 3 the SDK is missing or failed.
    """
    # Full collections would spend seconds on torch's and transformers' objects, as they are imported and at the exit.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(gc.freeze)
