from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import make_test_args
from torch import nn

import ddqn_atari
import dueling_ddqn_atari
from plots import overestimation


class ConstantRewardEnv(gym.Env):
    """Pays 1 at every step, in episodes of a fixed length."""

    def __init__(self, episode_length):
        self.episode_length = episode_length

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.ones(1, np.float32), 1, self.time == self.episode_length, False, {}


def test_returns_stop_at_episode_ends_and_not_at_the_last_measured_step():
    network = nn.Linear(1, 2, bias=False)
    network.weight.data = torch.tensor([[3.0], [7.0]])
    envs = [ConstantRewardEnv(length) for length in (1, 2, 4, None)]
    predictions, returns = overestimation.measure_values(network, envs, 0.5, step_count=2, seed=0)
    assert predictions.tolist() == [7] * 4
    assert returns == pytest.approx([1, (1.5 + 1) / 2, (1.875 + 1.75) / 2, 2], abs=0.002)


def test_the_command_measures_every_snapshot_of_both_scripts(monkeypatch, capsys):
    monkeypatch.setattr(overestimation, "ENV_COUNT", 2)
    settings = dict(snapshot_frequency=80, gamma=0.5)
    ddqn_atari.train(make_test_args(ddqn_atari, run_dir="a", double=False, **settings))
    dueling_ddqn_atari.train(make_test_args(dueling_ddqn_atari, run_dir="b", **settings))
    capsys.readouterr()
    overestimation.main(["a", "b", "--steps", "5", "--out", "new/figure.png"])
    *lines, _ = capsys.readouterr().out.splitlines()
    labels = "DQN", "Dueling Double DQN"
    expected = [f"{label}, step {step}" for label in labels for step in (80, 160)]
    assert [line.partition(":")[0] for line in lines] == expected
    assert Path("new/figure.png").read_bytes().startswith(b"\x89PNG")


def test_the_right_panel_is_the_prediction_minus_the_return():
    curve = overestimation.Curve("DQN", [10], np.array([[4.0, 6.0]]), np.array([[1.0, 1.0]]))
    value_axes, gap_axes = overestimation.plot_overestimation([curve], "Pong").axes
    assert [line.get_ydata()[0] for line in value_axes.lines] == [5, 1]
    assert gap_axes.collections[0].get_segments()[0].tolist() == [[10, 3], [10, 5]]


def test_bad_input_names_its_cause():
    for run_dir in "Pong", "Boxing":
        settings = dict(env_id=f"{run_dir}NoFrameskip-v4", total_timesteps=2, snapshot_frequency=2)
        ddqn_atari.train(make_test_args(ddqn_atari, run_dir=run_dir, **settings))
    with pytest.raises(SystemExit, match="missing has no model-STEP.pt.*--snapshot-frequency"):
        overestimation.main(["Pong", "missing"])
    with pytest.raises(SystemExit, match="one game, not BoxingNoFrameskip-v4 and Pong"):
        overestimation.main(["Pong", "Boxing"])
