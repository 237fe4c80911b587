"""The models and the curves that come with the checkout open, and the models play."""

from pathlib import Path

import pytest
from support import ROOT

import dueling_ddqn_atari as agent
from plots import plot_curves


@pytest.mark.parametrize(
    ("file_name", "env_id", "minimum_score"),
    [("breakout.pt", "BreakoutNoFrameskip-v4", 30), ("enduro.pt", "EnduroNoFrameskip-v4", 100)],
)
def test_a_pretrained_agent_scores_far_above_random_play(file_name, env_id, minimum_score):
    args = agent.Args(env_id, eval_episodes=1, cuda=False)
    (score,) = agent.evaluate_file(ROOT / "pretrained" / file_name, args)
    assert score > minimum_score  # far below the mean: rounding makes each CPU's game differ


@pytest.mark.parametrize("path", sorted(ROOT.glob("plots/data/*.csv")), ids=lambda path: path.name)
def test_the_published_curves_redraw_without_losing_a_game(path):
    plot_curves.main([str(path), "--out=curves.png", "--csv=games.csv"])
    assert Path("games.csv").read_text().splitlines() == path.read_text().splitlines()
