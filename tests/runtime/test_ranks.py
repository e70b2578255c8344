"""Two gloo ranks on loopback."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import warm
from support import CORPUS, TEXT, command, contents, random_model, read_json
from tiny_experts import large

import rbln_quant
from rbln_quant.runtime.ranks import LOST, local_device

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
MAIN = ("-m", "rbln_quant")
DYING = """
import os, signal
from rbln_quant.cli import main
from rbln_quant.calibrate import calibration
from rbln_quant.pipeline import run
read = run.read_planned_block
def dying(plan, index):
    return os.kill(os.getpid(), signal.SIGKILL) if index == 5 else read(plan, index)
run.read_planned_block = calibration.read_planned_block = dying
main()
"""
# Rank 1 is slow for longer than the limit on silence. Then it freezes, its sockets open, until it is killed.
FREEZING = """
import os, subprocess, time
import torch
from rbln_quant.runtime import ranks as beats
from rbln_quant.runtime.ranks import join_ranks
beats.BEAT, beats.SILENCE, beats.GRACE = 0.1, 3, 0.5
with join_ranks(torch.device("cpu")) as ranks:
    leader = int(ranks.broadcast(torch.tensor([os.getpid()])))
    time.sleep(4 * ranks.rank)
    ranks.wait()
    print("waited", flush=True)
    if ranks.rank:
        script = 'kill -STOP $1; for _ in $(seq 600); do kill -0 $0 && sleep 0.1; done; kill -KILL $1'
        subprocess.run(["sh", "-c", script, str(leader), str(os.getpid())])
    ranks.wait()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(*words):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words = [*launcher, f"--master-port={free_port()}", *command(*words)[1:]]
    return subprocess.run(words, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600, check=True)


def ranks(*words, first=MAIN, second=MAIN):
    """The results of two ranks that get torchrun's variables, but start warm. Each may run another program."""
    job = os.environ | LOOPBACK | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def run(rank, program):
        return warm.run(*program, *words, env=job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, rank=rank)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, (0, 1), (first, second)))


def together(*words):
    leader, other = ranks(*words)
    assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
    return leader


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("deep"), "qwen2", num_hidden_layers=7)


def test_conversion_gives_the_same_bytes(out):
    rbln_quant.convert(CORPUS / "gptqmodel-gptq-actorder", out.with_name("alone"))
    assert torchrun("convert", CORPUS / "gptqmodel-gptq-actorder", "-o", out).stdout.count("Wrote") == 1
    assert contents(out) == contents(out.with_name("alone"))


@pytest.mark.parametrize("options", [["int4"], ["fp8", "--activations", "fp8", "--kv-cache", "fp8"]])
def test_calibration_gives_the_same_quality(options, deep, out, cli):
    words = ["quantize", deep, "--weights", *options, "--samples", 31, "--seq-len", 256, "-o"]
    assert cli(*words, out.with_name("alone")).exit_code == 0
    together(*words, out)
    alone, shared = (
        rbln_quant.evaluate(folder, reference=deep, data=TEXT)["kl"] for folder in (out.with_name("alone"), out)
    )
    assert shared == pytest.approx(alone, rel=0.12)  # each rank draws its own gradients, as another seed does


def test_ranks_share_out_the_experts(out, cli):
    source = large("deepseek_v3")
    words = ["quantize", source, "--weights", "nvfp4", "--samples", 16, "--seq-len", 256, "-o"]
    assert cli(*words, out.with_name("alone")).exit_code == 0
    together(*words, out)
    folders = (out.with_name("alone"), out)
    alone, shared = (rbln_quant.evaluate(each, reference=source, data=TEXT)["kl_percentiles"] for each in folders)
    assert shared["median"] == pytest.approx(alone["median"], rel=0.2)  # a few changed routes decide the mean
    first, second = (read_json(folder / "rbln_quant.json")["layers"] for folder in folders)
    tokens = {name: record["tokens"] for name, record in first.items() if "tokens" in record}
    assert tokens and {name: second[name]["tokens"] for name in tokens} == pytest.approx(tokens, rel=0.1, abs=8)


@pytest.mark.parametrize("options", [["int8"], ["int4", "--samples", 4, "--seq-len", 64]])
def test_a_lost_rank_ends_the_job_cleanly_and_resumably(options, deep, out):
    words = ["quantize", deep, "--weights", *options, "-o"]
    survivor, _ = ranks(*words, out, second=("-c", DYING))
    assert survivor.returncode == 1 and "rank was lost" in survivor.stderr and "Traceback" not in survivor.stderr
    assert not out.exists()
    assert "Resuming" in together(*words, out).stderr
    together(*words, out.with_name("unbroken"))
    assert contents(out) == contents(out.with_name("unbroken"))


def test_a_slow_rank_is_waited_for_and_a_silent_one_is_not():
    survivor, _ = ranks(first=("-c", FREEZING), second=("-c", FREEZING))
    assert (survivor.returncode, survivor.stdout) == (1, "waited\n")
    assert LOST.format("") in survivor.stderr  # a closed socket would have its cause in the message


def test_a_rank_without_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert local_device(torch.device("cuda")) == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(rbln_quant.RblnQuantError, match=r"LOCAL_RANK is 2.* --nproc-per-node to 2"):
        local_device(torch.device("cuda"))
