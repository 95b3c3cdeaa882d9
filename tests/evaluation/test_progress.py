from types import SimpleNamespace

from valid_ext.evaluation.runs import progress


def test_a_redirected_run_prints_a_line_every_half_minute_even_in_short_stages(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(progress, "_last_line", 0.0)
    for label in ("plain", "valid\x1b"):
        for _ in progress.progress([[1, 2]] * 4, label):
            clock.now += 6
    assert capsys.readouterr() == ("", "valid\\x1b: 2 of 8, about 0:00:18 left\n")
