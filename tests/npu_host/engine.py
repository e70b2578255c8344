"""Ask real vLLM and vllm-rbln about one `vllm serve` command, on the pretended NPU of rebel.py.

    python -m engine check ARGUMENTS...            parse and validate them, and print the worker that is chosen
    python -m engine logits IN OUT ARGUMENTS...    run the token ids in the JSON file IN, and save logits to OUT
    python -m engine serve ARGUMENTS...            the real server, on loopback

Real: the parser, validation, engine, scheduler, workers, weight loader, model classes, and the plug-in's patches and
linear kernels. Ours: `rebel`, `torch.rbln`, and the operators that only the closed compiler has.
"""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import native_operators
import torch
from safetensors.torch import save_file
from vllm import AsyncEngineArgs, LLMEngine, SamplingParams, triton_utils
from vllm.entrypoints.cli.main import main as vllm_main
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

_job = None


def _call_job():
    return _job()


def _in_a_fork(job):
    """vLLM looks at a model's class in a new interpreter, which would import everything again."""
    global _job
    _job = job
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_call_job).result()


def _on_this_host(words):
    """The NPU's sampler is an operator of the compiler, and the native path's cache would fill the NPU's memory."""
    cache = ["--num-gpu-blocks-override", "80"] if os.environ.get("NPU_HOST_PATH") == "native" else []
    return [*words, "--no-rbln-use-custom-sampler", *cache]


def _arguments(words):
    """What `vllm serve WORDS` would hand to its engine."""
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(["serve", *words])
    serve.validate(parsed)
    parsed.model = parsed.model_tag
    return AsyncEngineArgs.from_cli_args(parsed)


def check(*words):
    config = _arguments(words).create_engine_config(UsageContext.OPENAI_API_SERVER)
    print(
        json.dumps({"worker": config.parallel_config.worker_cls, "caching": config.cache_config.enable_prefix_caching})
    )


def logits(given, out, *words):
    """Those that follow the prompt and each forced token."""
    prompt, forced = json.loads(Path(given).read_text())

    def force(so_far, logits):
        chosen = forced[min(len(so_far), len(forced) - 1)]
        return torch.full_like(logits, -torch.inf).index_fill(0, torch.tensor(chosen), 0)

    class Teacher(AdapterLogitsProcessor):
        def is_argmax_invariant(self):
            return False

        def new_req_logits_processor(self, params):
            return force

    arguments = _arguments(_on_this_host(words))
    arguments.logits_processors, arguments.logprobs_mode, arguments.max_logprobs = [Teacher], "raw_logits", -1
    engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
    sampling = SamplingParams(temperature=0, max_tokens=len(forced) + 1, logprobs=-1, ignore_eos=True, detokenize=False)
    engine.add_request("0", {"prompt_token_ids": prompt}, sampling)
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    answer = outputs[-1].outputs[0]
    assert list(answer.token_ids[:-1]) == forced, "the engine did not follow the ids"
    found = torch.tensor([[step[token].logprob for token in sorted(step)] for step in answer.logprobs])
    save_file({"logits": found}, out)


def serve(*words):
    sys.argv = ["vllm", "serve", *_on_this_host(words), "--host", "127.0.0.1"]
    vllm_main()


def main():
    registry._run_in_subprocess = _in_a_fork
    if "--model-impl" in sys.argv:
        os.environ["NPU_HOST_PATH"] = "native"
        native_operators.define()
    if any(
        Path(word, "config.json").is_file() and "axk2" in Path(word, "config.json").read_text() for word in sys.argv
    ):
        # That model's file imports Triton, for kernels that only a GPU runs. vLLM has placeholders.
        sys.modules.update({"triton": triton_utils.triton, "triton.language": triton_utils.tl})
    {"check": check, "logits": logits, "serve": serve}[sys.argv[1]](*sys.argv[2:])


if __name__ == "__main__":
    main()
