"""Progress where stderr is not a terminal, on a clock that the tests move."""

import logging
from types import SimpleNamespace

import pytest

from rbln_quant import progress
from rbln_quant.progress import track


@pytest.fixture
def clock(monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)
    monkeypatch.setattr(progress, "_running", progress._Running())
    monkeypatch.setattr("sys.stderr.isatty", lambda: False)
    caplog.set_level(logging.INFO, "rbln_quant")
    return clock


def work(clock, items, seconds, label="Fitting", **options):
    done = []
    for item in track(items, label, **options):
        clock.now += seconds
        done.append(item)
    return done


def test_long_work_gives_the_time_left_twice_a_minute(clock, caplog, capsys):
    assert work(clock, range(24), 5) == list(range(24))
    assert caplog.messages == [
        "Fitting: 2 of 24 layers, about 2 min left.",
        "Fitting: 8 of 24 layers, about 80 s left.",
        "Fitting: 14 of 24 layers, about 50 s left.",
        "Fitting: 20 of 24 layers, about 20 s left.",
        "Fitting: done in 2 min.",
    ]
    assert not capsys.readouterr().out


def test_hours(clock, caplog):
    work(clock, range(80), 3000)
    assert caplog.messages[0] == "Fitting: 1 of 80 layers, about 65 h 50 min left."


@pytest.mark.parametrize(("count", "seconds", "options"), [(900, 0.01, {}), (0, 1, {}), (9, 60, {"show": False})])
def test_short_or_hidden_work_says_nothing(count, seconds, options, clock, caplog):
    assert len(work(clock, range(count), seconds, **options)) == count
    assert not caplog.messages


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_library_is_quiet_until_logging_is_enabled(on_terminal, clock, caplog, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: on_terminal)
    caplog.set_level(logging.WARNING, "rbln_quant")
    work(clock, range(9), 60)
    assert not caplog.messages and capsys.readouterr() == ("", "")


def test_nested_loops_share_a_line_and_a_rate(clock, caplog):
    for _ in track(range(10), "Comparing", unit="model"):
        work(clock, range(60), 1)
    assert len(caplog.messages) == 600 // 30 + 1
    assert caplog.messages[0] == "Comparing: 0 of 10 models. Fitting: 10 of 60 layers, about 50 s left."
    assert caplog.messages[-2:] == [
        "Comparing: 9 of 10 models, about 20 s left. Fitting: 40 of 60 layers, about 20 s left.",
        "Comparing: done in 10 min.",
    ]


def test_work_of_unknown_length_is_counted(clock, caplog):
    work(clock, iter("ab"), 20)
    assert caplog.messages == ["Fitting: layer 1 is done.", "Fitting: done in 40 s."]


def test_a_loop_that_is_left_early_is_forgotten(clock, caplog):
    for _ in track(range(5), "Reading"):
        break
    work(clock, range(2), 20)
    assert caplog.messages == ["Fitting: 1 of 2 layers, about 20 s left.", "Fitting: done in 40 s."]
