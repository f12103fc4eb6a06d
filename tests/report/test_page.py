"""The page, the values of rows, and notebooks."""

import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tdformer
from tests.helpers.decisions import GAMMA, steering, table_log
from tests.helpers.tuned import MODEST, in_pieces_of

HOSTILE = '<img src=x onerror="alert(1)">$\\frac{$ 漢'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def hostile_table():
    log = table_log(episodes=30, steps=10)
    labels = np.array([f"{HOSTILE}{i}" for i in range(5)])
    ids = [f"={HOSTILE}{i // 10}" for i in range(300)]
    return pd.DataFrame(
        {
            HOSTILE: labels[log["state"]],
            f"next_{HOSTILE}": labels[log["next_state"]],
            "episode": ids,
            "step": np.arange(300) % 10,
            "new": log["state"] % 3,
        }
        | {k: log[k] for k in ("action", "reward", "truncated")}
    )


@pytest.mark.parametrize(
    ("command", "charts", "section"),
    [
        (["evaluate"], 4, "Which columns matter"),
        (["compare", "--policy-columns", "<b>=new", "--by", HOSTILE], 3, "What each policy"),
    ],
)
def test_the_page_holds_everything_and_a_user_s_text_stays_text(run, command, charts, section):
    hostile_table().to_csv("log.csv", index=False)
    assert (
        run(
            *command, "log.csv", "--gamma", GAMMA, "--state", HOSTILE, "--report", "out.html"
        ).status
        == 0
    )
    page = Page(Path("out.html").read_text(encoding="utf-8"))
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * charts
    assert page.tags.isdisjoint({"script", "link", "b"})
    for part in (f"={HOSTILE}", section, "most surprising"):
        assert part in page.text


def test_the_page_finds_the_column_that_matters_and_the_planted_surprise(tmp_path):
    log = steering(discrete=True, episodes=30, steps=15)
    log["reward"][15 * 7 + 4] += 9
    log |= dict.fromkeys(("state_noise", "next_state_noise"), np.zeros(450))
    result = tdformer.evaluate(log, 0.5)
    tdformer.write_report(result, log, tmp_path / "out.html")
    text = " ".join(Page((tmp_path / "out.html").read_text(encoding="utf-8")).text.split())
    assert "state100% state_noise0%" in text
    assert text.split("move that value.")[1].startswith(" In episode 7, step 4, things went")


def test_a_weight_is_the_change_in_value_for_a_unit_of_reward():
    log = table_log(episodes=10, steps=10)
    result = tdformer.evaluate(log, GAMMA)
    (_, surprise, _), (weight, row, _) = result._explanation.surprises[0, :2].tolist()
    state = [log["state"][int(surprise)]]
    log["reward"][int(row)] += 1
    assert tdformer.evaluate(log, GAMMA).predict(state) - result.predict(state) == pytest.approx(
        weight
    )


def surprises(result, log, folder):
    tdformer.write_report(result, log, folder / "out.html")
    text = " ".join(Page((folder / "out.html").read_text(encoding="utf-8")).text.split())
    return [(int(a), int(b)) for a, b in re.findall(r"In episode (\d+), step (\d+), things", text)]


def test_the_page_explains_the_fit_that_it_shows_however_that_was_made(tmp_path):
    log = steering(discrete=True, episodes=100, steps=15)
    log["reward"][15 * 77 + 4] += 30
    large = MODEST.but(sizes=in_pieces_of(1024), sample_rows=500).evaluate(log, 0.5)
    large.save(tmp_path / "result")
    first, rest = ({k: v[rows] for k, v in log.items()} for rows in (slice(750), slice(750, None)))
    updated = MODEST.evaluate(first, 0.5).update(rest)
    shown = surprises(large, log, tmp_path)
    assert shown == [divmod(int(row), 15) for row in large._explanation.surprises[:, 0, 1]]
    assert shown == surprises(tdformer.load_result(tmp_path / "result"), log, tmp_path)
    assert shown[0] == surprises(updated, log, tmp_path)[0] == (77, 4)


def test_a_fit_to_other_rows_is_not_pinned_on_these_because_the_rewards_agree(tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(3, 15, 40)
    episode, size = np.repeat(np.arange(40), lengths), lengths.sum()
    log = {"state": rng.integers(5, size=size), "action": rng.integers(2, size=size)}
    log |= {"reward": np.ones(size), "episode": episode}
    log["terminated"] = np.diff(episode, append=40) > 0
    shown = surprises(tdformer.improve(log, GAMMA).comparison, log, tmp_path)
    assert [step + 1 == lengths[i] for i, step in shown] == [True] * 5


def test_a_failed_result_has_a_page_that_says_why(run):
    pd.DataFrame(table_log(episodes=3)).to_csv("log.csv")
    assert run("evaluate", "log.csv", "--gamma", 1, "--report", "out.html").status == 1
    assert "No episode in the log terminates" in Path("out.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_values_come_in_the_input_s_order_with_its_keys(run, ending):
    table = hostile_table().sample(frac=1, random_state=0).reset_index(drop=True)
    table.to_csv("log.csv", index=False)
    run("evaluate", "log.csv", "--gamma", GAMMA, "--state", HOSTILE, "--values", f"out.{ending}")
    values = pd.read_csv("out.csv") if ending == "csv" else pd.read_parquet("out.parquet")
    assert values["episode"].tolist() == ("'" * (ending == "csv") + table["episode"]).tolist()
    assert values["step"].tolist() == table["step"].tolist()
    result = tdformer.evaluate(tdformer.load(table, state=HOSTILE), GAMMA)
    now, after = (result.predict(table[name].to_numpy()) for name in (HOSTILE, f"next_{HOSTILE}"))
    assert values["value"].to_numpy() == pytest.approx(now)
    assert values["td_error"].to_numpy() == pytest.approx(table["reward"] + GAMMA * after - now)
    by_pair = values["td_error"].groupby([table[HOSTILE], table["action"]]).transform("mean")
    assert values["advantage"].to_numpy() == pytest.approx(by_pair.to_numpy(), abs=1e-8)


def test_advantages_of_the_logging_policy_favour_steering_toward_zero():
    log = steering(discrete=True, episodes=30)
    advantage = tdformer.row_values(tdformer.evaluate(log, GAMMA), log)["advantage"]
    assert np.corrcoef(advantage, -log["state"] * log["action"])[0, 1] > 0.9


def test_no_output_may_replace_an_input(run):
    Path("logs").mkdir()
    pd.DataFrame(table_log(episodes=3)).to_csv("logs/a.csv")
    for source in ("logs", "logs/*.csv", "logs/a.csv"):
        assert (
            "would overwrite"
            in run("evaluate", source, "--gamma", 0.5, "--values", "logs/a.csv").err
        )


def test_notebooks_get_a_table_of_text():
    found = tdformer.compare(table_log(episodes=3), GAMMA, {HOSTILE: "action"})
    page = Page(found._repr_html_() + found.results["logged"]._repr_html_())
    assert page.tags == {"div", "table", "tr", "th", "td", "ul", "li"}
    assert f"{HOSTILE}: The log has only 3" in page.text
