#!/usr/bin/env bash
# Install the package outside the checkout, from a wheel and from a git URL, and do the three main jobs with each.
#
#   check_install.sh PYTHON VENV      PYTHON has the `build` package. VENV is made afresh, and keeps the dependencies.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1" -m build --outdir "$work/dist" "$root" >/dev/null
"$1" -m venv --clear "$2"
ln -s "$(cd "$2" && pwd)" "$work/venv"
cd "$work"
tar -xf "$root/tests/fixtures/corpus.tar.xz" ct-fp8-block base-llama
venv/bin/pip install --quiet torch==2.13.0

for package in "$work"/dist/*.whl "git+file://$root"; do
    venv/bin/pip install --quiet torch==2.13.0 "$package"
    venv/bin/rbln-quant convert ct-fp8-block -o converted --overwrite
    venv/bin/rbln-quant calibrate converted -o calibrated --samples 2 --overwrite
    venv/bin/rbln-quant quantize base-llama -o quantized --weights int4 --samples 2 --overwrite
    venv/bin/rbln-quant compile quantized --npu RBLN-CA22 --dry-run
    venv/bin/rbln-quant report calibrated -o report.html
    venv/bin/pip uninstall --quiet --yes rbln-quant
done >log 2>&1 || { cat log; exit 1; }
echo "The wheel and the git URL both install and run."
