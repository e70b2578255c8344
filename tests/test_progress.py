"""Progress where stderr is not a terminal, on a clock that the tests move."""

import logging
import re
from types import SimpleNamespace

import pytest

from rbln_quant.progress import track


@pytest.fixture
def work(monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.now)
    monkeypatch.setattr("sys.stderr.isatty", lambda: False)
    caplog.set_level(logging.INFO, "rbln_quant")

    def run(count, seconds, **options):
        for _ in track(range(count), "Fitting", **options):
            clock.now += seconds
        assert clock.now == pytest.approx(count * seconds)

    return run


def test_long_work_gives_the_time_left_twice_a_minute(work, caplog, capsys):
    work(24, 5)
    assert [re.findall(r"[\d:]*\d", line) for line in caplog.messages[:2]] == [
        ["6", "24", "01:30"],
        ["12", "24", "01:00"],
    ]
    assert len(caplog.messages) == 4 and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("count", "seconds", "options"), [(900, 0.01, {}), (0, 1, {}), (9, 60, {"show": False})])
def test_short_or_hidden_work_says_nothing(count, seconds, options, work, caplog):
    work(count, seconds, **options)
    assert not caplog.messages


def test_a_library_is_quiet_until_logging_is_enabled(work, caplog, capsys):
    caplog.set_level(logging.WARNING, "rbln_quant")
    work(9, 60)
    assert not caplog.messages and capsys.readouterr() == ("", "")
