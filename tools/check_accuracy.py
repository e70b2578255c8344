"""Quantize the real 135M model to int4, and fail if its KL is a tenth above what the method is known to reach.

Tiny models cannot show most of the method's steps at work. Rounding alone moves this figure by about 3% from one
processor to another. Lower KNOWN_KL when the method improves.
"""

import sys
import tempfile
from pathlib import Path

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, WINDOWS = 16, 8  # of the built-in texts; a third of the default, to save time
KNOWN_KL = 0.0853


def main():
    model = open_checkpoint(MODEL).download().folder.path
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "int4"
        rbln_quant.quantize(model, folder, weights="int4", samples=SAMPLES)
        kl = rbln_quant.evaluate(folder, reference=model, samples=WINDOWS)["kl"]
    print(f"KL is {kl:.4f}, which is {kl / KNOWN_KL:.2f} of the known {KNOWN_KL}.")
    return not kl <= 1.1 * KNOWN_KL


if __name__ == "__main__":
    sys.exit(main())
