"""Intervals, percentiles and positions, against transformers' logits and scipy."""

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
import warm
from support import TEXT, family_model, float_logits

import rbln_quant
from rbln_quant.evaluation.intervals import kl_interval, mean_interval

SOURCE, LENGTH = family_model("llama"), 64


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intervals") / "int4"
    rbln_quant.quantize(SOURCE, folder, weights="int4", effort="fast")
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("intervals") / "text.txt"
    path.write_text(TEXT.read_text()[:18_000])
    return path


@pytest.fixture(scope="module")
def token_kls(int4, text):
    """[windows, positions], for the whole text."""
    ids = transformers.AutoTokenizer.from_pretrained(SOURCE)(text.read_text(), add_special_tokens=False).input_ids
    windows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)
    theirs, ours = (float_logits(folder, windows)[:, :-1].log_softmax(-1) for folder in (SOURCE, int4))
    return (theirs.exp() * (theirs - ours)).sum(-1).double()


def test_the_figures_of_a_run_of_several_passes(int4, text, token_kls):
    result = rbln_quant.evaluate(int4, reference=SOURCE, data=text, seq_len=LENGTH, samples=10_000)
    assert result["windows"] == len(token_kls) and result["tokens"] > 2 * 8192
    assert result["kl"] == pytest.approx(float(token_kls.mean()), rel=1e-3)
    by_window = token_kls.mean(1).numpy()
    expected = scipy.stats.t.interval(0.95, len(by_window) - 1, by_window.mean(), scipy.stats.sem(by_window))
    assert result["kl_interval"] == pytest.approx(expected, abs=0.05 * (expected[1] - expected[0]))
    for name, share in {"maximum": 1, "99.9": 0.999, "90": 0.9, "median": 0.5, "5": 0.05}.items():
        assert result["kl_percentiles"][name] == pytest.approx(float(token_kls.quantile(share)), rel=0.01)
    stretches = result["by_position"]
    assert [each["start"] for each in stretches] + [LENGTH - 1] == [0] + [each["stop"] for each in stretches]
    for each in stretches:
        assert each["kl"] == pytest.approx(float(token_kls[:, each["start"] : each["stop"]].mean()), rel=1e-3)


def coverage(by_window, windows):
    random, hits = np.random.default_rng(0), 0
    for _ in range(1000):
        low, high = kl_interval(by_window[random.integers(len(by_window), size=windows)], torch.ones(windows))
        hits += low <= by_window.mean() <= high
    return int(hits) / 1000


@pytest.mark.parametrize("windows", [8, 16, 64])
def test_the_interval_covers_a_long_run(token_kls, windows):
    assert 0.92 <= coverage(token_kls.mean(1), windows) <= 0.975


@pytest.mark.parametrize("spread", [0.5, 1.0])  # at 1, the hardest of 20 windows has about 40 times the easiest's KL
def test_the_interval_covers_a_skewed_run(spread):
    skewed = torch.from_numpy(np.random.default_rng(1).lognormal(-3, spread, 10_000))
    assert 0.915 <= coverage(skewed, 16) <= 0.975


def test_longer_windows_count_for_more():
    low, high = mean_interval(torch.tensor([1.0, 90.0, 110.0]), torch.tensor([10, 100, 100]))
    assert (low + high) / 2 == pytest.approx(201 / 210)


def test_one_window_has_no_interval_and_an_exact_model_a_point(int4):
    assert rbln_quant.evaluate(int4, reference=SOURCE, data=TEXT, samples=1)["kl_interval"] is None
    result = rbln_quant.evaluate(SOURCE, reference=SOURCE, samples=2, seq_len=LENGTH)
    assert (result["data"], result["kl"], result["kl_interval"]) == ("built-in", 0, [0, 0])


def test_the_cache_shows_by_position(out):
    rbln_quant.quantize(SOURCE, out, weights="int8", kv_cache="fp8", samples=4, seq_len=LENGTH)
    result = rbln_quant.evaluate(out, reference=SOURCE, samples=4, seq_len=LENGTH + 1)
    added = [each["kl_by_source"]["kv_cache"] for each in result["by_position"]]
    assert np.mean(added) == pytest.approx(result["kl_by_source"]["kv_cache"], rel=0.01) and min(added) > 0


def test_memory_does_not_grow_with_the_windows(int4, tmp_path):
    (tmp_path / "long.txt").write_text(TEXT.read_text() * 3)
    script = f"""
import resource, rbln_quant
from rbln_quant.evaluation import scores
run = scores.run_streams
scores.run_streams = lambda *args: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024) or run(*args)
text = {str(tmp_path / "long.txt")!r}
rbln_quant.evaluate({str(int4)!r}, reference={str(SOURCE)!r}, data=text, samples=768, seq_len=128)
"""
    peaks = list(map(int, warm.output("-c", script).split()))[3:]  # once the allocator has settled
    states_of_a_pass = 2 * 8192 * 4 * transformers.AutoConfig.from_pretrained(SOURCE).hidden_size
    assert len(peaks) == 9 and peaks[-1] - peaks[0] < 4 * states_of_a_pass
