"""The table of final scores."""

import io
import sys

import pandas as pd
import pytest
from plot_support import load_points, write_events, write_log

from plots.plot_curves import (
    EVALUATION_TAG,
    RETURN_TAG,
    compute_curves,
    format_table,
    main,
    summarize_variants,
)


def make_table(suffix=".md", tag=RETURN_TAG, max_step=sys.maxsize):
    points = load_points(tag=tag)
    curves = compute_curves(points, tag, window=2, max_step=max_step)
    return format_table(summarize_variants(points, curves, max_step), "Score", suffix)


def make_evaluation(model_step, scores):
    return {EVALUATION_TAG: list(enumerate(scores, model_step + 1))}


@pytest.fixture
def study():
    """At step 2,000, the three seeds' means of two games are 10, 20 and 60."""
    games = [(1, 99), (1000, 5), (1500, 15), (9000, 99)]
    write_log("runs/1", games, make_evaluation(9000, [30, 50]))
    scalars = {"charts/replay_refill": [(1000, 1)], **make_evaluation(9000, [60])}
    write_log("runs/2", [(1000, 20), (2000, 20)], scalars, seed=2)
    write_log("runs/3", [(1000, 60), (3000, 99)], seed=3)
    write_log("runs/4", [(500, 7)], {"loss": [(500, 0.001234)]}, double=False)


def test_markdown_reports_the_last_step_that_all_seeds_reached(study, tmp_path):
    main(["runs", "--out", "curves.svg", "--table", "table.md", "--window", "2"])
    lines = (tmp_path / "table.md").read_text("utf-8").splitlines()
    assert lines[2:6] == [
        "| Pong | DQN | 1 | 500 | 7.00 |  |",
        "| Pong | Double DQN | 1, 2†, 3 | 2,000 | 30.0 ± 15.3 "
        "| 50.0 ± 10.0 at step 9,000 (seeds: 2, games: 3) |",
        "",
        "Average: Score, mean of the last 2 games.",
    ]
    assert lines[-1].startswith("† This run refilled")


def test_latex_has_the_same_cells(study):
    text = make_table(".tex")
    assert r"Pong & Double DQN & 1, 2\dag{}, 3 & 2,000 & 30.0 $\pm$ 15.3 & 50.0 $\pm$ 10.0" in text
    assert text.isascii()


def test_csv_has_one_number_in_each_cell(study):
    single_seed, three_seeds = pd.read_csv(io.StringIO(make_table(".csv"))).to_dict("records")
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
        "eval_step": 9000,
        "eval_seed_count": 2,
        "eval_mean": 50,
        "eval_standard_error": 10,
        "eval_game_count": 3,
        "refilled_seeds": 2,
    }


def test_another_tag_keeps_three_significant_digits(study):
    text = make_table(tag="loss")
    assert "| 500 | 0.00123 |" in text
    assert "†" not in text


def test_a_seed_without_a_game_at_the_common_step_is_excluded():
    write_log("runs/1", [(10, 0)])
    write_log("runs/2", [(20, 5)], seed=2)
    assert "| Double DQN | 1 | 10 | 0.0 |" in make_table()


@pytest.mark.parametrize(
    "second_scores, expected",
    [
        ([], "25.0 at step 600 (seeds: 1, games: 4)"),
        ([10], "25.0 at step 600 (seeds: 1, games: 4)"),
        ([10, 20, 30, 40], "25.0 at step 600 (seeds: 1, games: 4)"),
        ([10, 20, 30, 40, 50], "30.0 at step 600 (seeds: 1, games: 5)"),
    ],
)
def test_a_resume_without_training_keeps_the_largest_evaluation(second_scores, expected):
    write_log("runs/1", [(300, 1)], make_evaluation(600, [10, 20, 30, 40]), purge_step=1)
    write_log("runs/1", [], make_evaluation(600, second_scores), purge_step=601)
    assert expected in make_table()


def test_only_models_of_one_step_are_averaged():
    write_log("runs/1", [(380, 1)], make_evaluation(600, [10]), purge_step=1)
    write_log("runs/2", [(380, 1)], make_evaluation(600, [20]), purge_step=1, seed=2)
    write_log("runs/1", [(1700, 1)], make_evaluation(1800, [70]), purge_step=601)
    assert "15.0 ± 5.0 at step 600 (seeds: 2, games: 2)" in make_table()
    write_log("runs/2", [(1700, 1)], make_evaluation(1800, [90]), purge_step=601, seed=2)
    assert "80.0 ± 10.0 at step 1,800 (seeds: 2, games: 2)" in make_table()


def test_the_evaluations_of_cleanrl_and_of_a_separate_event_file_get_their_models_step():
    write_log("runs/1", [(10, 1)], {EVALUATION_TAG: [(0, 10), (1, 30)]}, total_timesteps=600)
    write_log("runs/2", [(10, 1)], purge_step=1, seed=2, total_timesteps=600)
    write_events("runs/2", make_evaluation(600, [40]))
    assert "30.0 ± 10.0 at step 600 (seeds: 2, games: 3)" in make_table()


@pytest.mark.parametrize(
    "max_step, expected",
    [
        (1500, "| 1, 2 | 1,500 | 15.0 ± 5.0 |  |"),
        (2000, "| 1, 2 | 2,000 | 20.0 ± 5.0 | 3.00 ± 1.00 at step 2,000 (seeds: 2, games: 2) |"),
        (4000, "| 1†, 2 | 1,900 | 20.0 ± 5.0 | 3.00 ± 1.00 at step 2,000 (seeds: 2, games: 2) |"),
    ],
)
def test_the_table_reports_at_max_step_unless_a_seed_ended_earlier(max_step, expected):
    write_log("runs/1", [(1000, 10), (1800, 20)], make_evaluation(2000, [2]), purge_step=1)
    scalars = {"charts/replay_refill": [(2000, 1)], **make_evaluation(6000, [99])}
    write_log("runs/1", [(2001, 99), (6000, 99)], scalars, purge_step=2001)
    write_log("runs/2", [(1000, 20), (1900, 30)], make_evaluation(2000, [4]), seed=2)
    assert expected in make_table(max_step=max_step)


@pytest.mark.parametrize(
    "suffix, exp_name, expected",
    [
        (".md", "_a_b|*c*<i>[d]`$\\", r"| \_a_b\|\*c\*\<i\>\[d\]\`\$\\ |"),
        (".md", "__a__", r"| \_\_a\_\_ |"),
        (".tex", "a_b&5%#{$}--", r"& a\_b\&5\%\#\{\$\}-{}-{} &"),
        (".tex", r"\x~^<", r"& \textbackslash{}x\textasciitilde{}\textasciicircum{}\textless"),
        (".csv", '=A1,"b"', ',"\'=A1,""b""",'),
    ],
)
def test_names_are_escaped(suffix, exp_name, expected):
    write_log("runs/1", [(1, 1)], exp_name=exp_name)
    assert expected in make_table(suffix)
