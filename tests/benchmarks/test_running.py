"""The command that runs the benchmarks, on small modules of the standard library."""

from pathlib import Path

from benchmarks.__main__ import RESULTS, is_current, measure
from benchmarks.published import BENCHMARKS, Benchmark

DECEMBER = Benchmark("month", "A month", "calendar 2020 12")


def test_a_result_is_current_only_for_its_source_and_its_command(tmp_path):
    assert not is_current(DECEMBER, "abc1234", tmp_path)
    assert measure(DECEMBER, "abc1234", tmp_path)
    assert "December 2020" in (tmp_path / "month.md").read_text()
    assert is_current(DECEMBER, "abc1234", tmp_path)
    assert not is_current(DECEMBER, "def5678", tmp_path)
    assert not is_current(DECEMBER._replace(command="calendar 2020"), "abc1234", tmp_path)


def test_a_failure_leaves_the_last_result_and_shows_its_cause(tmp_path, capsys):
    (tmp_path / "month.md").write_text("earlier")
    assert not measure(DECEMBER._replace(command="calendar soon"), "abc1234", tmp_path)
    assert (tmp_path / "month.md").read_text() == "earlier"
    assert "'soon'" in capsys.readouterr().err


def test_each_benchmark_has_a_result_that_the_manual_links_to():
    names = sorted(f"{benchmark.name}.md" for benchmark in BENCHMARKS)
    manual = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text(encoding="utf-8")
    assert sorted(path.name for path in RESULTS.glob("*.md")) == names
    assert [name for name in names if f"results/{name}" not in manual] == []
