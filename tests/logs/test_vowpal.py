"""Vowpal Wabbit's decision logs."""

import json

import pytest

import tdformer
from tdformer import InputError
from tdformer.logs.limits import Sizes
from tdformer.logs.streaming.opening import open_pieces


def decision(i, cost=0.0, items="ab", features=None, **more):
    context = {"user": features or {"age": i % 3}, "_multi": [{"id": x} for x in items]}
    label = {"_label_cost": cost, "_label_probability": 0.5, "_label_Action": 1 + i % 2}
    return label | {"a": [1 + i % 2, 2 - i % 2], "c": context} | more


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_an_event_stands_for_those_that_were_dropped_in_any_file(tmp_path):
    written(tmp_path / "1.json", [decision(i) for i in range(160)])
    written(tmp_path / "2.json", [decision(i, cost=-1, pdrop=0.75) for i in range(40)])
    assert tdformer.evaluate(tmp_path, 1).value == pytest.approx(-0.5, abs=0.01)


def test_a_chance_of_dropping_must_be_below_one(tmp_path):
    with pytest.raises(InputError, match=r"'pdrop' is .* in record 2"):
        tdformer.load(written(tmp_path / "log.json", [decision(0), decision(1, pdrop=1)]))


def test_a_feature_that_a_whole_file_lacks_is_zero(tmp_path):
    written(tmp_path / "1.json", [decision(0, features={"new": 5})])
    written(tmp_path / "2.json", [decision(1, features={"age": 7})])
    assert tdformer.load(tmp_path).observations.tolist() == [[0, 5], [7, 0]]


def test_files_with_other_lists_of_actions_are_not_joined(tmp_path):
    for items in ("ab", "ba"):
        written(tmp_path / f"{items}.json", [decision(i, items=items) for i in range(20)])
    with pytest.raises(InputError, match=r"ba\.json offers other actions"):
        tdformer.load(tmp_path)
    with pytest.raises(InputError, match=r"ba\.json offers other actions"):
        open_pieces(tmp_path, history=1, sizes=Sizes(small_rows=1, small_bytes=1))


def test_the_first_record_may_only_report_an_outcome(tmp_path):
    records = [{"EventId": "x", "RewardValue": 1}, decision(0, 2), decision(1, 3)]
    log = tdformer.load(written(tmp_path / "log.json", records))
    assert log.rewards.tolist() == [2, 3]
    assert "1 records were passed over" in log.assumptions[0]


def test_without_a_context_the_features_are_at_the_top(tmp_path):
    label = {"_label_cost": 1, "_label_probability": 0.5, "_multi": [{"i": "a"}, {"i": "b"}]}
    records = [label | {"_labelIndex": i, "hour": 8 + i, "user": {"age": 30 + i}} for i in (0, 1)]
    log = tdformer.load(written(tmp_path / "log.json", records))
    assert log.state_names == ("c.hour", "c.user.age")
    assert (log.observations.tolist(), log.actions.tolist()) == ([[8, 30], [9, 31]], [1, 2])


@pytest.mark.parametrize("name", ["log.vw", "log.txt", "log.dat"])
@pytest.mark.parametrize("text", ["1:2:0.4 | a c\n", "shared |u x\n0:-1:.5 |i a\n|i b\n\n"])
def test_the_text_format_is_refused(name, text, tmp_path):
    (path := tmp_path / name).write_text(text * 5)
    with pytest.raises(InputError, match="Vowpal Wabbit's text format"):
        tdformer.load(path)
