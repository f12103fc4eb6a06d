"""No output replaces an input, and none leaves half a file."""

import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import tdformer
from tests.helpers.decisions import table_log
from tests.helpers.tuned import Tuned, in_pieces_of

WRITERS = {
    "report": lambda log, to: tdformer.write_report(tdformer.evaluate(log, 0.9), log, to),
    "result": lambda log, to: tdformer.evaluate(tdformer.load(log), 0.9).save(to),
    "streamed": lambda log, to: Tuned(sizes=in_pieces_of(256)).evaluate(log, 0.9).save(to),
    "updated": lambda log, to: tdformer.evaluate(log, 0.9).update(table_log(1)).save(to),
    "policy": lambda log, to: tdformer.improve(log, 0.9).policy.save(to),
}


@pytest.mark.parametrize("source", ["logs/a.csv", "logs", "logs/*.csv"])
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.usefixtures("least_work")
def test_the_library_never_writes_over_the_log(write, source, tmp_path):
    (tmp_path / "logs").mkdir()
    pd.DataFrame(table_log(episodes=20)).to_csv(log := tmp_path / "logs/a.csv", index=False)
    (link := tmp_path / "link").symlink_to(log)
    before = log.read_bytes()
    with pytest.raises(tdformer.InputError, match="would overwrite"):
        write(tmp_path / source, link)
    assert log.read_bytes() == before


@pytest.mark.parametrize("given", ["new.safetensors", "mine=new.safetensors"])
def test_a_report_does_not_replace_a_compared_policy(run, given):
    pd.DataFrame(table_log()).to_csv("log.csv", index=False)
    tdformer.improve("log.csv", 0.9).policy.save(saved := Path("new.safetensors"))
    before = saved.read_bytes()
    done = run("compare", "log.csv", "--gamma", 0.9, "--policy", given, "--report", saved)
    assert (done.status, saved.read_bytes()) == (2, before)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM to handle")
def test_a_process_that_is_terminated_while_writing_leaves_the_whole_file_only(tmp_path):
    code = (
        "import os, signal\n"
        "from tdformer.support.files import write_atomically\n"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)\n"
        "write_atomically('out', b'whole')"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False)
    assert done.returncode == -signal.SIGTERM
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {"out": b"whole"}
