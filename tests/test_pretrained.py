"""The models and the curves that come with the checkout open, and the models play."""

import re
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from support import ROOT

import dueling_ddqn_atari as agent
from plots import plot_curves


@pytest.mark.parametrize(
    ("file_name", "env_id", "minimum_score"),
    [("breakout.pt", "BreakoutNoFrameskip-v4", 30), ("enduro.pt", "EnduroNoFrameskip-v4", 50)],
)
def test_a_pretrained_agent_scores_far_above_random_play(
    file_name, env_id, minimum_score, monkeypatch
):
    monkeypatch.setitem(gym.spec(env_id).kwargs, "max_num_frames_per_episode", 6000)
    args = agent.Args(env_id, eval_episodes=1, cuda=False)
    (score,) = agent.evaluate_file(ROOT / "pretrained" / file_name, args)
    assert score > minimum_score  # far below the mean: rounding makes each CPU's game differ


@pytest.mark.parametrize("args", [None, agent.Args()])
def test_load_model_needs_only_the_path_and_keeps_the_random_state(args):
    random_state = torch.get_rng_state()
    network = agent.load_model(str(ROOT / "pretrained/enduro.pt"), args)
    assert not network.training and network.advantage[-1].out_features == 9
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_usage_page_example_computes_both_streams(monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/usage.md").read_text("utf-8"), re.S)
    monkeypatch.chdir(ROOT)
    names = {}
    exec(code, names)
    assert (names["value"].shape, names["advantage"].shape) == ((1, 1), (1, 9))


@pytest.mark.parametrize("path", sorted(ROOT.glob("plots/data/*.csv")), ids=lambda path: path.name)
def test_the_published_curves_redraw_without_losing_a_game(path):
    plot_curves.main([str(path), "--out=curves.png", "--csv=games.csv"])
    assert Path("games.csv").read_text().splitlines() == path.read_text().splitlines()
