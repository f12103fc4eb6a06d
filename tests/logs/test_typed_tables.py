"""Tables as people type and export them, and files that are damaged or ask for too much."""

import bz2
import csv
import io
import zipfile
from datetime import date, timedelta

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tdformer
from tdformer import InputError
from tests.helpers.checks import codes

RNG = np.random.default_rng(0)
STATES, REWARDS = RNG.normal(size=(24, 2)).round(4), (3000 * RNG.normal(size=24)).round(2)
EPISODE, STEP = np.divmod(np.arange(24), 6)
ENDS = np.isin(np.arange(24), [5, 17])

VECTORS = [
    str,
    lambda v: str(np.array(v)),
    lambda v: repr(np.array(v, np.float64)),
    lambda v: f"tensor({v})",
]
STEPS = [
    lambda t: t,
    lambda t: date(2024, 1, 29) + timedelta(int(t)),
    lambda t: f"{date(2024, 1, 29) + timedelta(int(t)):%d.%m.%Y}",
    lambda t: f"{date(2024, 1, 29) + timedelta(int(t)):%m/%d/%Y} 9:30",
    lambda t: f"{date(2024, 1, 29) + timedelta(int(t)):%b %d, %Y}",
]


@st.composite
def typed(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    separator, comma, grouped = one_of(*",;\t|"), draw(st.booleans()), one_of("", ",")
    vector, step, (yes, no) = (
        one_of(None, *VECTORS),
        one_of(*STEPS),
        one_of("10", ("True", "False"), ("YES", "no")),
    )

    def number(value, style=""):
        return format(value, style).translate({44: 46, 46: 44} if comma else {})

    names = [
        "episode",
        "step" if step is STEPS[0] else one_of("step", "date"),
        "reward",
        "terminated",
    ]
    names += ["state"] if vector else ["state_0", "state_1"]
    rows = [
        [
            f"Zürich {e}",
            step(t),
            number(r, f"{grouped}.2f"),
            yes if end else no,
            *([vector(s)] if vector else map(number, s)),
        ]
        for e, t, r, end, s in zip(EPISODE, STEP, REWARDS, ENDS, STATES.tolist(), strict=True)
    ]
    rows = [
        list(map(one_of(str, str.upper, lambda n: f" {n.title().replace('_', ' ')} "), names)),
        *(draw(st.permutations(rows)) if draw(st.booleans()) else rows),
    ]
    if draw(st.booleans()):
        rows = [[i or "", *row] for i, row in enumerate(rows)]
    blank = one_of([], [""] * len(rows[0]))
    for place in draw(st.lists(st.integers(1, 25), max_size=3)):
        rows.insert(place, blank)
    rows = one_of([], [["Runs, May 2024", *blank[1:]]], [["Runs", *blank[1:]], blank]) + rows
    csv.writer(
        text := io.StringIO(), delimiter=separator, lineterminator=one_of("\n", "\r\n")
    ).writerows(rows)
    return text.getvalue().encode(one_of("utf-8", "utf-8-sig", "utf-16", "cp1252"))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(content=typed())
def test_every_mix_of_habits_gives_the_clean_table(content, tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / "typed.csv").write_bytes(content)
    log = tdformer.load(path)
    assert np.array_equal(log.observations, STATES)
    assert np.array_equal(log.rewards, REWARDS)
    assert np.array_equal(log.terminated, ENDS)
    assert (log.episodes, codes(log)) == (4, [])


@pytest.mark.parametrize(
    ("text", "flag", "readings"),
    [
        ('x,r\n1,"1,250"\n2,"2,500"\n', "decimal", {".": [1250, 2500], ",": [1.25, 2.5]}),
        ("x;r\n1;1.250\n2;2.500\n", "decimal", {".": [1.25, 2.5], ",": [1250, 2500]}),
        (
            "step,x,r\n01/02/2024,0,1\n02/01/2024,0,2\n",
            "date_order",
            {"dmy": [2, 1], "mdy": [1, 2]},
        ),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(text, flag, readings, tmp_path):
    (path := tmp_path / "log.csv").write_text(text)
    with pytest.raises(InputError, match=f"--{flag.replace('_', '-')}"):
        tdformer.load(path)
    assert {k: tdformer.load(path, **{flag: k}).rewards.tolist() for k in readings} == readings


@pytest.mark.parametrize("column", ["x", "reward", "episode", "terminated"])
def test_an_empty_cell_is_named_and_its_episode_can_be_skipped(column, tmp_path):
    table = pd.DataFrame(
        {"episode": EPISODE, "x": STATES[:, 0], "reward": REWARDS, "terminated": ENDS}, dtype=object
    )
    table.loc[8, column] = None
    (path := tmp_path / "log.csv").write_text(
        table.to_csv(index=False).replace("\n1,", "\n,,,\n1,", 1)
    )
    remedy = "--censored" if column == "reward" else "--skip-incomplete"
    with pytest.raises(InputError, match=f"'{column}' is empty or NaN in row 10.*{remedy}"):
        tdformer.load(path)
    log = tdformer.load(path, skip_incomplete=True)
    assert (log.rewards.tolist(), codes(log)) == (
        REWARDS[EPISODE != 1].tolist(),
        ["skipped_episodes"],
    )


def test_labels_that_look_alike_are_warned_of():
    log = {"state": ["Low", "high", "low"], "reward": [0, 1, 2], "terminated": [0, 0, 1]}
    assert codes(tdformer.load(log)) == ["lookalike_labels"]


def test_json_lines_may_hold_nan_in_unused_fields_and_a_broken_line_is_named(tmp_path):
    lines = ['{"obs": {"x": 1}, "r": 2, "info": NaN}', '{"obs": {"x": 2}, "r": 3, "info": "a"}']
    (path := tmp_path / "log.jsonl").write_text("\n".join(lines))
    assert tdformer.load(path).observations.tolist() == [[1], [2]]
    path.write_text("\n".join(lines)[:-4])
    with pytest.raises(InputError, match="Line 2 of"):
        tdformer.load(path)


def test_vectors_that_numpy_shortened_are_refused():
    with pytest.raises(InputError, match="shortened"):
        tdformer.load({"state": [str(np.arange(2000.0))] * 2, "reward": [0, 1]})


def huge_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("rewards", (10**11,), "f4", chunks=(1024,))
        file["observations"] = [0]


def huge_npz(path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("rewards.npy", "observations.npy"):
            archive.writestr(name, header.getvalue())


def repeated_text(path):
    state = pa.DictionaryArray.from_arrays(np.zeros(10**5, np.int32), ["x" * 10**6])
    pyarrow.parquet.write_table(
        pa.table({"state": state, "reward": np.zeros(10**5)}),
        path,
        store_schema=False,
        write_statistics=False,
        dictionary_pagesize_limit=2**24,
    )


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.h5", huge_hdf5, "declares far more"),
        ("a.npz", huge_npz, "declares far more"),
        ("a.parquet", repeated_text, "far longer"),
        (
            "a.csv.bz2",
            lambda p: p.write_bytes(bz2.compress(b"1,1\n" * 2**18) * 5000),
            "declares far more",
        ),
        ("a.csv", lambda p: p.write_text("x,r\n" + "1" * 2**25), "line of over 16 MB"),
        ("b.csv", lambda p: p.write_text("x," * 30_000 + "r\n"), "20,000 columns"),
        (
            "c.csv",
            lambda p: p.write_text("state,r\n" + "a word " * 150_000 + ",1\n" + "b,1\n" * 10**5),
            "far longer",
        ),
        ("a.jsonl", lambda p: p.write_text('{"a":' * 10**5 + "1" + "}" * 10**5), "32 deep"),
        (
            "b.jsonl",
            lambda p: p.write_text("".join(f'{{"k{i}":1}}\n' for i in range(10**5))),
            "20,000 columns",
        ),
    ],
)
def test_files_past_the_limits_are_refused(name, write, message, tmp_path, monkeypatch):
    if name.endswith(".bz2"):  # it is unpacked until the allowance is spent
        monkeypatch.setattr("tdformer.logs.limits._ALLOWANCE", 2**22)
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        tdformer.load(tmp_path / name)


@pytest.mark.parametrize("ending", ["csv", "csv.gz", "jsonl", "parquet", "xlsx", "npz", "h5"])
def test_a_damaged_file_gives_a_log_or_one_message(ending, tmp_path):
    table, path = (
        pd.DataFrame({"state": STATES[:, 0], "reward": REWARDS, "done": ENDS}),
        tmp_path / f"log.{ending}",
    )
    arrays = {name: table[name].to_numpy() for name in table}
    if ending == "h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        writers = {
            "jsonl": lambda p: table.to_json(p, orient="records", lines=True),
            "parquet": table.to_parquet,
            "xlsx": table.to_excel,
            "npz": lambda p: np.savez(p, **arrays),
        }
        writers.get(ending, table.to_csv)(path)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for attempt in range(60):
        content, place = bytearray(whole), rng.integers(len(whole))
        content[place:] = b"" if attempt % 2 else rng.bytes(4) + whole[place + 4 :]
        path.write_bytes(content)
        try:
            assert np.isfinite(tdformer.load(path).rewards).all()
        except InputError:
            refused += 1
    assert refused >= 25
