"""The table of final scores."""

from pathlib import Path

import pandas as pd
import pytest
from plot_support import write_log

from plots import plot_curves


def write_table(name, *flags):
    plot_curves.main(["runs", "--out", "curves.svg", "--table", name, *flags])
    return Path(name).read_text("utf-8")


@pytest.fixture
def study():
    """At step 2,000, the three seeds' means of two games are 10, 20 and 60."""
    evaluation = {"eval/episodic_return": [(9001, 30), (9002, 50)]}
    write_log("runs/1", [(1, 99), (1000, 5), (1500, 15), (9000, 99)], evaluation)
    scalars = {"charts/replay_refill": [(1000, 1)], "eval/episodic_return": [(2001, 60)]}
    write_log("runs/2", [(1000, 20), (2000, 20)], scalars, seed=2)
    write_log("runs/3", [(1000, 60), (3000, 99)], seed=3)
    write_log("runs/4", [(500, 7)], {"loss": [(500, 0.001234)]}, double=False)


def test_markdown_reports_the_last_step_that_all_seeds_reached(study):
    lines = write_table("table.md", "--window", "2").splitlines()
    assert lines[5].startswith("Average: Score, mean of the last 2 games,")
    assert lines[2:4] == [
        "| Pong | DQN | 1 | 500 | 7.00 |  |",
        "| Pong | Double DQN | 1, 2†, 3 | 2,000 | 30.0 ± 15.3 | 50.0 ± 10.0 (2 of 3 seeds) |",
    ]
    assert lines[-1].startswith("† This run refilled")


def test_latex_has_the_same_cells(study):
    text = write_table("table.tex", "--window", "2")
    assert r"Pong & Double DQN & 1, 2\dag{}, 3 & 2,000 & 30.0 $\pm$ 15.3 & 50.0 $\pm$ 10.0" in text
    assert text.isascii()


def test_csv_has_one_number_in_each_cell(study):
    write_table("table.csv", "--window", "2")
    single_seed, three_seeds = pd.read_csv("table.csv").to_dict("records")
    assert pd.isna(single_seed["standard_error"])
    assert pd.isna(single_seed["eval_mean"])
    assert three_seeds == {
        "env_id": "Pong",
        "algorithm": "Double DQN",
        "seed_count": 3,
        "seeds": "1 2 3",
        "step": 2000,
        "mean": 30,
        "standard_error": pytest.approx((700 / 3) ** 0.5),
        "eval_seed_count": 2,
        "eval_mean": 50,
        "eval_standard_error": 10,
        "refilled_seeds": 2,
    }


def test_another_tag_keeps_three_significant_digits(study):
    text = write_table("table.md", "--tag", "loss")
    assert "Average: loss, mean of the last 100 values," in text
    assert "| 500 | 0.00123 |" in text
    assert "†" not in text


def test_a_seed_without_a_game_at_the_common_step_is_counted_out():
    write_log("runs/1", [(10, 0)])
    write_log("runs/2", [(20, 5)], seed=2)
    assert "| 1, 2 | 10 | 0.0 (1 of 2 seeds) |" in write_table("table.md")


@pytest.mark.parametrize(
    "table_name, exp_name, expected",
    [
        ("table.md", "_a_b|*c*<i>[d]`$\\", r"| \_a_b\|\*c\*\<i\>\[d\]\`\$\\ |"),
        ("table.tex", "a_b&5%#{$}--", r"& a\_b\&5\%\#\{\$\}-{}- &"),
        ("table.tex", r"\x~^<", r"& \textbackslash{}x\textasciitilde{}\textasciicircum{}\textless"),
        ("table.csv", '=A1,"b"', ',"\'=A1,""b""",'),
    ],
)
def test_names_stay_text(table_name, exp_name, expected):
    write_log("runs/1", [(1, 1)], exp_name=exp_name)
    assert expected in write_table(table_name)
