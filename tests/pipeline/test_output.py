"""The output appears whole or not at all, survives interruptions, and costs no memory for depth."""

import errno
import os
import resource
import shutil
import signal
import stat
import sys
from pathlib import Path

import pytest
import warm
from support import CORPUS, SMALL, TEXT, contents, edited, family_model, process, random_model, read_json

import rbln_quant
from rbln_quant.calibrate import calibration
from rbln_quant.output.staging import Staging
from rbln_quant.pipeline import run
from rbln_quant.runtime.states import Store

MODEL = CORPUS / "ct-fp8-kv"
JOBS = {
    "rounding": {"weights": "int8"},
    "observing": {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8", **SMALL},
    "fitting": {"weights": "int4", **SMALL},
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=5)


@pytest.fixture
def layers_read(monkeypatch):
    """The layers that the pipeline reads. It is interrupted on reaching `stop`, once."""

    class Reads(list):
        stop, error = None, KeyboardInterrupt()

    reads, read_block = Reads(), run.read_planned_block

    def watched(plan, index):
        if index == reads.stop:
            reads.stop = None
            reads.clear()
            raise reads.error
        reads.append(index)
        return read_block(plan, index)

    for module in (run, calibration):
        monkeypatch.setattr(module, "read_planned_block", watched)
    return reads


def test_permissions_follow_the_umask(out):
    before = os.umask(0o027)
    try:
        rbln_quant.convert(MODEL, out)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o640}
    assert stat.S_IMODE(out.stat().st_mode) == 0o750
    assert list(out.parent.iterdir()) == [out]


def test_overwrite_replaces_our_output_only_once_the_new_one_is_complete(cli, source, out):
    rbln_quant.convert(MODEL, out)
    first = contents(out)
    assert "--overwrite" in cli("convert", CORPUS / "ct-w8a8", "-o", out).stderr
    edited("ct-w8a8", source, lambda stored: stored["lm_head.weight"].fill_(float("nan")))
    assert cli("convert", source, "-o", out, "--overwrite").exit_code == 1
    assert contents(out) == first
    assert cli("convert", CORPUS / "ct-w8a8", "-o", out, "--overwrite").exit_code == 0
    assert read_json(out / "rbln_quant.json")["quantization"]["weights"] == "int8"


def test_overwrite_spares_other_folders_and_the_source(cli, out, tmp_path):
    out.mkdir()
    (out / "thesis.tex").write_text("mine")
    assert cli("convert", MODEL, "-o", out, "--overwrite").exit_code == 1
    assert contents(out) == {"thesis.tex": b"mine"}
    ours, link = tmp_path / "ours", tmp_path / "link"
    rbln_quant.convert(MODEL, ours)
    link.symlink_to(ours)
    for target in (ours, ours / "inside", link, tmp_path):
        assert "the source" in cli("convert", ours, "-o", target, "--overwrite").stderr


def test_a_kill_between_the_two_renames_loses_nothing(cli, out):
    rbln_quant.convert(MODEL, out)
    before = contents(out)
    Staging(out).root.mkdir()
    out.rename(Staging(out).root / "previous")
    assert "already exists" in cli("convert", CORPUS / "ct-w8a8", "-o", out).stderr
    assert contents(out) == before


def test_a_second_run_on_one_output_is_refused(cli, out):
    with Staging(out).held(overwrite=False):
        assert "Another run" in cli("convert", MODEL, "-o", out).stderr
        assert Staging(out).root.exists()


def test_a_small_disk_is_refused_before_any_work(cli, out, monkeypatch, layers_read):
    usage = shutil.disk_usage(out.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    result = cli("convert", MODEL, "-o", out)
    assert (result.exit_code, layers_read, list(out.parent.iterdir())) == (1, [], [])
    assert "1.0 kB is free" in result.stderr


def test_a_write_that_the_system_refuses(out):
    rbln_quant.convert(MODEL, out.with_name("unbroken"))
    result = process(
        "convert", MODEL, "-o", out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2)
    )
    assert result.returncode == 1 and "disk is full" in result.stderr and "Traceback" not in result.stderr
    assert not out.exists()
    rbln_quant.convert(MODEL, out)
    assert contents(out) == contents(out.with_name("unbroken"))


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_resuming_gives_the_bytes_of_an_unbroken_run(job, error, deep, out, layers_read):
    rbln_quant.quantize(deep, out.with_name("unbroken"), **JOBS[job])
    layers_read.stop, layers_read.error = 3, error
    with pytest.raises((KeyboardInterrupt, rbln_quant.RblnQuantError)):
        rbln_quant.quantize(deep, out, **JOBS[job])
    assert not out.exists()
    rbln_quant.quantize(deep, out, **JOBS[job])
    assert layers_read == [3, 4]
    assert contents(out) == contents(out.with_name("unbroken"))


KILLED = """
import os, signal, sys, rbln_quant
from rbln_quant.output.writer import ShardWriter
put = ShardWriter.put
ShardWriter.put = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if "layers.3.mlp" in a[1] else put(*a)
rbln_quant.quantize(sys.argv[1], sys.argv[2], weights="int4", samples=4, seq_len=64)
"""


def test_resuming_after_a_kill_in_mid_write(deep, out, layers_read):
    assert warm.run("-c", KILLED, deep, out).returncode == -signal.SIGKILL
    assert not out.exists()
    rbln_quant.quantize(deep, out, **JOBS["fitting"])
    assert layers_read == [3, 4]
    rbln_quant.quantize(deep, out.with_name("unbroken"), **JOBS["fitting"])
    assert contents(out) == contents(out.with_name("unbroken"))


@pytest.mark.parametrize("changed", ["source", "recipe", "data"])
def test_a_changed_job_starts_afresh_and_says_so(changed, deep, source, out, layers_read, caplog):
    shutil.copytree(deep, source)
    data = Path(shutil.copy(TEXT, source.parent))
    layers_read.stop = 3
    with pytest.raises(KeyboardInterrupt):
        rbln_quant.quantize(source, out, data=data, **JOBS["fitting"])
    if changed == "source":
        (source / "model.safetensors").touch()
    if changed == "data":
        data.write_text(data.read_text("utf-8")[1000:], "utf-8")
    rbln_quant.quantize(source, out, data=data, seed=int(changed == "recipe"), **JOBS["fitting"])
    assert layers_read == [0, 1, 2, 3, 4]
    assert f"the {changed} changed" in caplog.text


def test_spilling_changes_no_byte(deep, out, monkeypatch):
    rbln_quant.quantize(deep, out.with_name("in-memory"), **JOBS["fitting"])
    kept, keep = [], Store.keep
    monkeypatch.setattr(Store, "keep", lambda *args: kept.append(keep(*args)) or kept[-1])
    rbln_quant.quantize(deep, out, max_memory="1MB", **JOBS["fitting"])
    assert kept and all(hasattr(batch, "path") for batch in kept)
    assert contents(out) == contents(out.with_name("in-memory"))


PEAK = """
import sys, rbln_quant
rbln_quant.quantize(sys.argv[1], sys.argv[2], weights="fp8")
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_follow_depth(tmp_path):
    def peak(layers):
        folder = random_model(
            tmp_path / str(layers), "llama", num_hidden_layers=layers, hidden_size=512, intermediate_size=2048
        )
        return 1024 * int(warm.output("-c", PEAK, folder, f"{folder}-out"))

    extra_output = 28 * 3 * 512 * 2048
    rbln_quant.quantize(family_model("llama"), tmp_path / "warm", weights="fp8")  # compiling would add to a peak
    assert peak(32) - peak(4) < extra_output / 2


def test_a_newer_manifest_is_refused_clearly(cli, out):
    rbln_quant.convert(MODEL, out)
    manifest = out / "rbln_quant.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert "Upgrade rbln-quant" in cli("inspect", out).stderr


def zero_the_end(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


DAMAGE = {"truncated": lambda path: os.truncate(path, path.stat().st_size // 2), "zeroed": zero_the_end}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("job", "pattern", "redone"),
    [
        ("rounding", "output/{shard}", [1, 3, 4]),
        ("rounding", "records/1.json", [1, 3, 4]),
        ("rounding", "job.json", [0, 1, 2, 3, 4]),
        ("observing", "states/after-2-rank-0", [2, 3, 4]),
        ("observing", "states/after-2-rank-0.json", [2, 3, 4]),
        ("observing", "output/{shard}", [0, 1, 2, 3, 4]),
    ],
)
def test_damaged_work_is_redone(job, pattern, redone, damage, deep, out, layers_read, caplog):
    rbln_quant.quantize(deep, out.with_name("unbroken"), **JOBS[job])
    layers_read.stop = 3
    with pytest.raises(KeyboardInterrupt):
        rbln_quant.quantize(deep, out, **JOBS[job])
    shard = read_json(out.with_name("unbroken") / "model.safetensors.index.json")["weight_map"]
    [file] = Staging(out).root.glob("*/" + pattern.format(shard=shard["model.layers.1.input_layernorm.weight"]))
    DAMAGE[damage](file)
    rbln_quant.quantize(deep, out, **JOBS[job])
    assert layers_read == redone
    assert "Redoing damaged work" in caplog.text
    assert contents(out) == contents(out.with_name("unbroken"))


def replace_unnoticeably(path):
    """With a file of the same size and time."""
    Path(shutil.copy2(path, path.with_name("twin"))).replace(path)


def on_calling(monkeypatch, name, action):
    """Do `action` the first time that the pipeline calls its function `name`."""
    function, waiting = getattr(run, name), [action]

    def call(*args, **kwargs):
        if waiting:
            waiting.pop()()
        return function(*args, **kwargs)

    monkeypatch.setattr(run, name, call)


@pytest.mark.parametrize("moment", ["resolve_device", "read_planned_block", "finish"])
@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_source_that_changes_during_the_run_is_refused(file, moment, cli, source, out, monkeypatch):
    shutil.copytree(family_model("llama"), source)
    on_calling(monkeypatch, moment, lambda: replace_unnoticeably(source / file))
    result = cli("quantize", source, "-o", out, "--weights", "int8")
    assert (result.exit_code, out.exists()) == (1, False)
    assert f"{file} changed during the run" in result.stderr
    assert cli("quantize", source, "-o", out, "--weights", "int8").exit_code == 0


def test_a_source_that_was_replaced_between_runs_starts_afresh(deep, source, out, layers_read):
    shutil.copytree(deep, source)
    layers_read.stop = 3
    with pytest.raises(KeyboardInterrupt):
        rbln_quant.quantize(source, out, weights="int8")
    replace_unnoticeably(source / "model.safetensors")
    rbln_quant.quantize(source, out, weights="int8")
    assert layers_read == [0, 1, 2, 3, 4]


def test_a_refusal_at_publishing_keeps_the_work(cli, out, monkeypatch, layers_read):
    out.mkdir()
    on_calling(monkeypatch, "finish", (out / "notes.txt").touch)
    result = cli("convert", MODEL, "-o", out)
    assert result.exit_code == 1 and "notes.txt" in result.stderr and "work is kept" in result.stderr
    assert cli("convert", MODEL, "-o", out).exit_code == 1
    (out / "notes.txt").unlink()
    layers_read.clear()
    assert cli("convert", MODEL, "-o", out).exit_code == 0
    assert (layers_read, list(out.parent.iterdir())) == ([], [out])
