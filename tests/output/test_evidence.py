"""A result belongs to the bytes that it was taken on, and a user's files are never ours to replace."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest
from support import ATOM, CORPUS, ROOT, TEXT, change_json, contents, edited

import rbln_quant
from rbln_quant.evaluation import scores

SHARD = "model-00001-of-00004.safetensors"


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(CORPUS / "base-llama", "model")
    shutil.copy(TEXT, "text.txt")
    for weights in ("int4", "int8"):
        rbln_quant.quantize("model", weights, weights=weights, effort="fast")
    save("int8")


def save(name, **options):
    return rbln_quant.evaluate(name, reference="model", data="text.txt", samples=2, seq_len=64, save=True, **options)


@pytest.fixture
def standing(cli, bare_python):
    """Whether the report and the card give a verdict, and whether `compile` takes the folder."""

    def check(name):
        verdict = rbln_quant.report(name, "page.html")["verdict"]
        assert ("Simulated, on" in Path(name, "README.md").read_text()) == ("KL" in verdict)
        compiled = cli("compile", name, "--npu", ATOM, "--dry-run", "--sdk-python", bare_python)
        return "KL" in verdict, compiled.exit_code == 0

    return check


def damage(path):
    before = Path(path).stat()
    with Path(path).open("r+b") as file:
        file.seek(-50_000, os.SEEK_END)
        file.write(bytes(40_000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_result_moves_with_its_folder(standing, tmp_path):
    shutil.copytree("int8", "elsewhere", copy_function=shutil.copy)
    shutil.rmtree("model")
    (tmp_path / "elsewhere" / "notes.txt").write_text("mine")
    assert standing("elsewhere") == (True, True)


def test_damaged_weights(standing, cli):
    damage(f"int8/{SHARD}")
    assert standing("int8") == (False, False)
    assert not save("int8", max_kl=100)["passed"]
    assert rbln_quant.convert("int8", "again")["source"]["edited"]
    assert "damaged" in cli("verify", "int8", "--recording", "answers.json").stderr


def test_another_models_files_copied_over(standing):
    shutil.copytree("int4", "int8", dirs_exist_ok=True)
    assert standing("int8") == (False, False)


@pytest.mark.parametrize(
    "edit",
    [
        lambda path: change_json(path / "int8/config.json", rms_norm_eps=0.1),
        lambda path: (path / "int8/chat_template.jinja").write_text("{{ messages }}"),
        lambda path: change_json(path / "model/config.json", rms_norm_eps=0.1),
        lambda path: damage(path / "model/model.safetensors"),
        lambda path: (path / "text.txt").write_text("other"),
    ],
)
def test_an_edit_drops_the_verdict_and_blocks_nothing(edit, standing, tmp_path):
    save("int8", max_kl=0)
    assert standing("int8") == (True, False)
    edit(tmp_path)
    assert standing("int8") == (False, True)


def test_a_failed_comparison_blocks_only_the_first(standing):
    rbln_quant.compare(["int4", "int8"], reference="model", seq_len=64, no_worse=True, save=True)
    assert (standing("int4"), standing("int8")) == ((True, False), (True, True))
    assert rbln_quant.report("int8", "page.html")["comparison"]
    rbln_quant.quantize("model", "int4", weights="int8", overwrite=True)
    assert not rbln_quant.report("int8", "page.html")["comparison"]


def test_a_folder_that_changes_during_the_scoring(monkeypatch, tmp_path):
    run = scores.run_streams
    monkeypatch.setattr(scores, "run_streams", lambda *args: damage(f"int4/{SHARD}") or run(*args))
    with pytest.raises(rbln_quant.RblnQuantError, match="changed during"):
        save("int4")
    assert not (tmp_path / "int4" / "rbln_quant_evaluation.json").exists()


def test_an_older_folder_works_and_says_so(cli, bare_python):
    with tarfile.open(ROOT / "tests" / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall("old", filter="data")
    report = cli("report", "old/fp8", "-o", "page.html")
    assert "KL" in report.stdout and "without checksums" in report.stderr
    compiled = cli("compile", "old/fp8", "--npu", "RBLN-CR03", "--dry-run", "--sdk-python", bare_python)
    assert compiled.exit_code == 0 and "without checksums" in compiled.stderr
    rbln_quant.quantize("model", "old/fp8", weights="int8", overwrite=True)
    assert contents(Path("old/fp8")).keys() == contents(Path("int4")).keys()


def test_overwriting_keeps_what_the_user_added_or_edited(tmp_path):
    folder = tmp_path / "int8"
    (folder / "logs").mkdir()
    mine = {"notes.txt": "a", "logs/run.log": "b", "README.md": "c", "chat_template.jinja": "d", "config.json": "{}"}
    for name, text in mine.items():
        (folder / name).write_text(text)
    for _ in range(2):
        rbln_quant.quantize("model", "int8", weights="int4", effort="fast", overwrite=True)
    for name, text in mine.items():
        assert (folder / (name if name.endswith((".txt", ".log")) else f"{name}.kept")).read_text() == text
    assert contents(folder, "*.json") == contents(tmp_path / "int4", "*.json")


def test_an_edited_card_or_report_is_left_alone(tmp_path, cli):
    card, page = tmp_path / "int4" / "README.md", tmp_path / "page.html"
    rbln_quant.report("int8", page)
    for file in (card, page):
        file.write_text(file.read_text().replace("int", "my int", 1))
    before = card.read_text(), page.read_text()
    rbln_quant.compare(["int8", "int4"], reference="model", samples=2, seq_len=64, save=True)
    assert cli("report", "int8", "-o", page).exit_code == 1 and (card.read_text(), page.read_text()) == before


def test_finished_layers_survive_a_refusal(tmp_path, cli):
    name = "model.layers.1.mlp.up_proj.weight"
    edited("base-llama", tmp_path / "bad", lambda stored: stored[name].fill_(float("nan")))
    assert cli("quantize", "bad", "-o", "out", "--weights", "int8").exit_code == 1
    (kept,) = tmp_path.glob(f".out.partial/*/output/{SHARD}")
    assert kept.read_bytes() == (tmp_path / "int8" / SHARD).read_bytes()


def test_a_result_with_no_gate_does_not_take_a_failure_back(standing):
    assert not save("int4", max_kl=0)["passed"]
    with pytest.raises(rbln_quant.RblnQuantError, match="a gate that you accept"):
        save("int4")
    rbln_quant.compare(["int8", "int4"], reference="model", data="text.txt", samples=2, seq_len=64, save=True)
    assert not standing("int4")[1] and rbln_quant.report("int4", "page.html")["comparison"]
    assert save("int4", max_kl=100)["passed"] and standing("int4")[1]


def test_a_data_folder_that_has_other_files_now(standing):
    Path("texts").mkdir()
    shutil.copy(TEXT, "texts/a.txt")
    rbln_quant.evaluate("int8", reference="model", data="texts", samples=2, seq_len=64, save=True)
    assert standing("int8") == (True, True)
    Path("texts/a.txt").rename("texts/b.txt")
    assert standing("int8") == (False, True)
