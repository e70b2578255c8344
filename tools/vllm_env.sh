#!/bin/sh
# Build an environment in which real vLLM, vllm-rbln and optimum-rbln run on a CPU, over tests/npu_host. It takes 2.3 GB.
#
#     vllm_env.sh DIR VLLM_RBLN VLLM OPTIMUM_RBLN
#
# The plug-in asks for vLLM's "+cpu" build, which PyPI lacks. PyPI's wheel has the same Python, and the plug-in loads
# none of its kernels. So all three go in without their dependencies, which would bring CUDA and the closed compiler.
set -eu
if [ $# -ne 4 ]; then
    echo "usage: $0 DIR VLLM_RBLN VLLM OPTIMUM_RBLN" >&2
    exit 2
fi
dir=$1 plugin=$2 vllm=$3 optimum=$4 torch=torch==2.13.0

"${PYTHON:-python3}" -m venv "$dir"
install() { "$dir/bin/pip" install --quiet --no-compile --only-binary :all: "$@"; }

install $torch # first and alone, so that a CPU build is taken where the package index offers one
install $torch transformers==5.15.1 compressed-tensors==0.17.0 numba==0.65.0 diffusers==0.38.0 'fastapi<0.137' \
    'llguidance<1.8' 'model-hosting-container-standards<1' accelerate aiohttp blake3 cachetools cbor2 cloudpickle \
    einops ijson jsonschema mistral_common msgspec openai openai-harmony partial-json-parser pillow \
    prometheus-fastapi-instrumentator prometheus_client protobuf psutil py-cpuinfo pybase64 python-json-logger \
    python-multipart pyzmq regex requests sentencepiece setproctitle tiktoken uvicorn uvloop watchfiles
install --no-deps "vllm==$vllm" "vllm-rbln==$plugin" "optimum-rbln==$optimum" xgrammar==0.2.9 apache-tvm-ffi==0.1.11 \
    anthropic torchvision==0.28.0
