"""Tables in text: their encoding, their separators, and what stands above their rows."""

import gzip
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer import InputError
from tdformer.logs.formats.sources import open_blocks
from tdformer.logs.limits import Sizes

NAMES = ["x", "action", "reward"]
MATRIX = np.random.default_rng(0).normal(size=(40, 3)).round(3)
FRAME = pd.DataFrame(MATRIX, columns=NAMES)


def assert_is_the_matrix(log):
    assert log.state_names == ("x",)
    assert np.array_equal(np.c_[log.observations, log.actions, log.rewards], MATRIX)


def streamed(path, name):
    with ExitStack() as stack:
        blocks = list(open_blocks(path, stack, sizes=Sizes(text_bytes=256)))
        assert len(blocks) > 1
        return np.concatenate([block.columns.array(name) for block in blocks])


@pytest.mark.parametrize("ending", [".txt", ".dat", ".csv", ".dat.gz"])
@pytest.mark.parametrize(
    "how",
    [
        {"header": "x action reward", "comments": ""},
        {"header": "x action reward"},
        {"header": "x action reward", "fmt": "%12.4f", "newline": "\r\n"},
        {"header": "x, action, reward"},
        {"header": "x,action,reward", "delimiter": ","},
        {"header": "x action reward", "delimiter": "\t"},
        {"header": "x action reward", "comments": "% "},
        {"header": "Rig 4, second run\nsampled each second\nx action reward", "footer": "the end"},
        {"header": "A run on the second rig\n\nx action reward", "comments": ""},
    ],
)
def test_what_numpy_saves_is_read_back(how, ending, tmp_path):
    np.savetxt(path := tmp_path / f"log{ending}", MATRIX, **how)
    assert_is_the_matrix(tdformer.load(path))
    assert np.array_equal(streamed(path, "reward"), MATRIX[:, 2])


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_string(index=False),
        FRAME.to_string(),
        FRAME.to_csv(sep=" ", decimal=",", index=False),
        '"x" "action" "reward"\n' + FRAME.to_csv(sep=" ", header=False),  # R's write.table
        "x,action,reward\n" + FRAME.to_csv(header=False, index=False, lineterminator=",\n"),
    ],
)
def test_other_writers_of_plain_tables(text, tmp_path):
    (path := tmp_path / "log.txt").write_text(text)
    assert_is_the_matrix(tdformer.load(path, state="x"))


def test_spaces_within_cells_do_not_part_them(tmp_path):
    table = FRAME.assign(site=["New York", "San Luis Obispo"] * 20)
    for separator in " \t,":
        table.to_csv(path := tmp_path / "log.txt", sep=separator, index=False)
        log = tdformer.load(path, state="x", keep="site")
        assert log.columns["site"].tolist() == table.site.tolist()


def test_a_label_that_ends_in_a_digit_is_no_decimal_number(tmp_path):
    (path := tmp_path / "log.csv").write_text("state,reward\n" + "room 1,5\nroom 2,0\n" * 3)
    assert tdformer.load(path).rewards.tolist() == [5, 0] * 3


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("above", ["", "Export\n", "Export of 3 May, rig B, by Ann\n\n", "# raw\n"])
def test_a_table_without_a_header_asks_for_names_whatever_is_above(separator, above, tmp_path):
    rows = FRAME.to_csv(sep=separator, header=False, index=False)
    (path := tmp_path / "log.dat").write_text(above.replace(",", "") + rows)
    with pytest.raises(InputError, match=r"no header. Give the 3 columns' names"):
        tdformer.load(path)
    assert_is_the_matrix(tdformer.load(path, names=NAMES))


@pytest.mark.parametrize("name", ["#", "# of visits", "% done"])
def test_a_name_that_starts_like_a_comment_stays(name, tmp_path):
    FRAME.rename(columns={"x": name}).to_csv(path := tmp_path / "log.csv", index=False)
    assert tdformer.load(path, state=name).state_names == (name,)


def test_a_spreadsheets_error_is_no_comment(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "#DIV/0!,0,1\n" + FRAME.to_csv(header=False, index=False)
    )
    with pytest.raises(InputError, match="'#DIV/0!' in row 1"):
        tdformer.load(path, names=NAMES)


def test_a_spaced_row_that_lacks_a_cell_is_refused(tmp_path):
    (path := tmp_path / "log.txt").write_text("x action reward\n1 0 2\n2   3\n3 1 4\n4 0 1\n")
    with pytest.raises(InputError, match="as many cells as the header"):
        tdformer.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_late_accent_is_read_in_the_files_encoding(encoding, tmp_path):
    content = ("reward,site\n" + "1.5,Bern\n" * 20_000 + "2.5,Café").encode(encoding)
    (path := tmp_path / "log.csv.gz").write_bytes(gzip.compress(content))
    with ExitStack() as stack:
        *_, last = open_blocks(path, stack, sizes=Sizes(text_bytes=2**15))
        assert last.columns.array("site")[-1] == "Café"


def test_no_block_has_an_encoding_of_its_own(tmp_path):
    """On its own, the second label's bytes are UTF-8 for another one."""
    sites = ["Zürich"] + ["Bern"] * 200 + ["Ã©"]
    text = "reward,site\n" + "".join(f"1,{site}\n" for site in sites)
    (path := tmp_path / "log.csv").write_bytes(text.encode("cp1252"))
    assert streamed(path, "site").tolist() == sites


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.csv", "x,reward\nZürich,1\n".encode() + b"Z\x81rich,2\n"),
        ("log.csv", "x,reward\nZürich,1\n".encode("utf-8-sig") + b"Z\x90rich,2\n"),
        ("log.csv", "x,reward\n1,2\n".encode("utf-16")[:-1]),
        ("log.jsonl", b'{"x": "\x8d", "reward": 1}\n'),
        ("log.dat", MATRIX.tobytes()),
    ],
)
def test_bytes_that_are_no_text_are_refused_and_not_replaced(name, content, tmp_path):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=r"not in one encoding throughout.*save it as UTF-8"):
        tdformer.load(path)
