"""`python -m rbln_quant` and `torchrun -m rbln_quant`."""

from .cli import main

main(prog_name="rbln-quant")
