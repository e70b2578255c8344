"""Outputs in awkward places, files that are not ours, and kills while publishing."""

import errno
import fcntl
import os
import resource
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import CORPUS, TEXT, contents, process

import rbln_quant
from rbln_quant.compiler import compile
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.files import write_whole
from rbln_quant.output import staging
from rbln_quant.output.staging import Staging
from rbln_quant.pipeline import run

MODEL, OTHER = CORPUS / "ct-fp8-kv", CORPUS / "ct-w8a8"


@pytest.fixture(scope="module")
def ready(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ready") / "ready"
    rbln_quant.convert(MODEL, folder)
    return folder


@pytest.fixture(params=["plain", "current", "mount", "read-only parent"])
def place(request, out, monkeypatch):
    """The name of `out`, an empty folder of mode 0700."""
    out.mkdir(0o700)
    if request.param == "mount":
        monkeypatch.setattr(os.path, "ismount", lambda path: path == out)
    if request.param == "read-only parent":
        monkeypatch.setattr(staging, "_is_writable", lambda path: path != out.parent)
    if request.param == "current":
        monkeypatch.chdir(out)
        return "."
    return out


def test_an_existing_folder_is_filled_and_keeps_its_mode(place, cli, ready, out):
    inode = out.stat().st_ino
    assert cli("convert", OTHER, "-o", place).exit_code == 0
    assert out.stat().st_ino == inode
    assert cli("convert", MODEL, "-o", place, "--overwrite").exit_code == 0
    assert contents(Path(place)) == contents(ready)
    assert (stat.S_IMODE(out.stat().st_mode), list(out.parent.iterdir())) == (0o700, [out])


def test_a_fresh_volume_keeps_its_lost_and_found(cli, out):
    (out / "lost+found").mkdir(parents=True)
    assert cli("convert", MODEL, "-o", out).exit_code == 0
    assert (out / "lost+found").is_dir()


def test_a_folder_that_cannot_be_filled_is_refused_before_the_work(cli, out, monkeypatch):
    out.mkdir()
    monkeypatch.setattr(staging, "_is_writable", lambda path: path != out)
    monkeypatch.delattr(run, "run_pipeline")
    assert "cannot be written to" in cli("convert", MODEL, "-o", out).stderr


def killed(words, cli, *, owner, name, when):
    """Run the command in a forked process that dies, with no clean-up, at a call of which `when` holds."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    torch.set_num_threads(1)  # the threads of OpenMP do not survive a fork
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: os._exit(9) if when(*args) else function(*args, **kwargs))
    try:
        cli(*words)
    finally:
        os._exit(0)


@pytest.mark.parametrize("file", ["config.json", "rbln_quant.json"])
def test_an_interrupted_fill_is_finished_by_the_same_command(file, place, cli, ready, out, monkeypatch):
    words = ["convert", MODEL, "-o", place]
    assert killed(words, cli, owner=Path, name="rename", when=lambda _, target: target == out / file)
    assert contents(out, "*.safetensors") == contents(ready, "*.safetensors")
    assert not (out / "rbln_quant.json").exists()
    monkeypatch.delattr(run, "read_planned_block")
    assert cli(*words).exit_code == 0
    assert contents(out) == contents(ready)


def test_an_interrupted_overwrite_in_place_loses_nothing(cli, ready, out, monkeypatch):
    shutil.copytree(ready, out)
    monkeypatch.chdir(out)
    words = ["convert", OTHER, "-o", "."]
    arrives = out / "config.json"
    assert killed([*words, "--overwrite"], cli, owner=Path, name="rename", when=lambda _, target: target == arrives)
    assert "already exists" in cli(*words).stderr
    assert contents(out) == contents(ready)


def test_the_remains_of_a_replaced_output_never_come_back(cli, ready, out):
    shutil.copytree(ready, out)
    words = ["convert", OTHER, "-o", out]
    assert killed([*words, "--overwrite"], cli, owner=os, name="unlink", when=lambda path: "-00002-" in str(path))
    shutil.rmtree(out)
    assert cli(*words).exit_code == 0
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("linked", [True, False])
def test_only_our_own_work_is_deleted(linked, cli, out, tmp_path):
    work = Staging(out).root
    folder = tmp_path / "elsewhere" if linked else work
    (folder / "my-data").mkdir(parents=True)
    (folder / "my-data" / "thesis.tex").write_text("mine")
    if linked:
        work.symlink_to(folder)
    result = cli("convert", MODEL, "-o", out)
    assert (result.exit_code, "is a link" in result.stderr) == (int(linked), linked)
    assert [path.name for path in folder.rglob("*")] == ["my-data", "thesis.tex"]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(code, cli, out, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    result = cli("convert", MODEL, "-o", out)
    assert result.exit_code == 0 and (
        "has no locks" in result.stderr or code == errno.ENOSYS
    )  # then a file is the lock


@pytest.mark.parametrize("damaged", [False, True])
def test_a_compiled_model_outlives_a_refusal_at_publishing(damaged, ready, out):
    exports = []

    def export(task, arguments, **_):
        folder = Path(arguments["output"])
        folder.mkdir()
        for file in ("config.json", "rbln_config.json", "prefill.rbln"):
            (folder / file).write_text("{}")
        if not exports:
            (out / "notes.txt").touch()
        exports.append(folder)

    def compile_():
        sdk = SimpleNamespace(python="python", version="0.12.0", run=export)
        compile._export(open_checkpoint(ready), out, interpreter=sdk, export={"options": {}}, overwrite=False)

    out.mkdir(0o700)
    with pytest.raises(rbln_quant.RblnQuantError, match="work is kept"):
        compile_()
    (out / "notes.txt").unlink()
    if damaged:
        (exports[0] / "prefill.rbln").write_text("\0\0")
    compile_()
    assert len(exports) == (2 if damaged else 1)
    assert (out / "prefill.rbln").read_text() == "{}"
    assert (stat.S_IMODE(out.stat().st_mode), list(out.parent.iterdir())) == (0o700, [out])


def test_a_full_disk_leaves_the_old_report_or_none(cli, ready, out):
    def on_a_full_disk():
        result = process(
            "report", ready, "-o", out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))
        )
        assert result.returncode == 1 and str(out) in result.stderr

    on_a_full_disk()
    assert not contents(out.parent)
    assert cli("report", ready, "-o", out).exit_code == 0
    first = contents(out.parent)
    on_a_full_disk()
    assert contents(out.parent) == first


def test_a_full_disk_leaves_the_old_evaluation_and_card(cli, ready, out, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copytree(ready, out)
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in cli("evaluate", out, "--data", TEXT, "--samples", 1, "--seq-len", 32, "--save").stderr
    assert contents(out) == contents(ready)


def test_a_replaced_file_keeps_its_mode_and_links(out):
    out.touch(0o600)
    link = out.with_name("link")
    link.symlink_to(out)
    write_whole(link, "new")
    assert (out.read_text(), stat.S_IMODE(out.stat().st_mode), link.is_symlink()) == ("new", 0o600, True)


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "./~x", "~nosuchuser", "loop", "./loop/below"])
def test_odd_names_work_or_are_refused_clearly(name, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    for words in (
        ["convert", MODEL, "-o", name],
        ["inspect", name],
        ["convert", name, "-o", "again"],
        ["evaluate", name, "--data", TEXT, "--samples", 1, "--seq-len", 32, "--save"],
        ["report", name, "-o", f"{name}/report.html"],
        ["run", f"{name}/recipe.toml"],
    ):
        result = cli(*words)
        assert result.exit_code == 0 or (result.exit_code == 1 and "Error: " in result.stderr), words
