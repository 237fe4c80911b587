from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import assert_failed_write_keeps, import_edited_copy, make_stub_args, make_test_args
from torch import nn

import ddqn_atari
import dueling_ddqn_atari
from plots import overestimation


class ConstantRewardEnv(gym.Env):
    """Pays 1 at every step, in episodes of a fixed length."""

    def __init__(self, episode_length, shape=(1,)):
        self.episode_length = episode_length
        self.obs = np.ones(shape, np.float32)

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.obs, {}

    def step(self, action):
        self.time += 1
        return self.obs, 1, self.time == self.episode_length, False, {}


def test_returns_stop_at_episode_ends_and_not_at_the_last_measured_step():
    network = nn.Linear(1, 2, bias=False)
    network.weight.data = torch.tensor([[3.0], [7.0]])
    envs = [ConstantRewardEnv(length) for length in (1, 2, 4, None)]
    predictions, returns = overestimation.measure_values(network, envs, 0.5, step_count=2, seed=0)
    assert predictions.tolist() == [7] * 4
    assert returns == pytest.approx([1, (1.5 + 1) / 2, (1.875 + 1.75) / 2, 2], abs=0.002)


def train_constant_snapshots(script, run_dir, **settings):
    """Leave snapshots at steps 80 and 160, with Q = [0, STEP, 0] in every state."""

    def set_outputs(online, *_):
        *hidden_weights, output_bias = online.parameters()
        for weight in hidden_weights:
            weight.data.zero_()
        output_bias.data = torch.tensor([0.0, next(steps), 0.0])
        if script is dueling_ddqn_atari:  # V = mean A
            online.value[-1].bias.data += output_bias.data.mean()
        return {}

    steps = iter([80, 160])
    settings |= dict(snapshot_frequency=80, train_frequency=80, gamma=0.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script, "update_network", set_outputs)
        script.train(make_stub_args(script, run_dir=run_dir, **settings))


def test_the_command_measures_every_snapshot_of_both_scripts(monkeypatch, capsys):
    train_constant_snapshots(ddqn_atari, "a", double=False)
    train_constant_snapshots(dueling_ddqn_atari, "b")
    monkeypatch.setattr(overestimation, "make_env", lambda _: ConstantRewardEnv(2, (4, 84, 84)))
    capsys.readouterr()
    overestimation.main(["a", "b", "--steps", "2", "--out", "new/figure.png"])
    expected = [
        f"{label}, step {step}: predicted {step}.00, "
        f"return 1.25, difference +{step - 1.25} +/- 0.00"
        for label in ("DQN", "Dueling Double DQN")
        for step in (80, 160)
    ]
    assert capsys.readouterr().out.splitlines()[:-1] == expected
    assert Path("new/figure.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_write_keeps_the_old_figure_and_a_tilde_is_the_home_directory(home_directory):
    ddqn_atari.train(make_stub_args(ddqn_atari, run_dir="run", snapshot_frequency=200))
    argv = ["run", "--steps=1", "--out=~/figure.png"]
    overestimation.main(argv)
    assert_failed_write_keeps(home_directory / "figure.png", lambda: overestimation.main(argv))


def test_the_snapshots_of_an_edited_network_are_refused():
    edited = import_edited_copy(ddqn_atari, "tanh", ("512), nn.ReLU()", "512), nn.Tanh()"))
    edited.train(make_stub_args(edited, run_dir="run", snapshot_frequency=200))
    with pytest.raises(SystemExit, match="trained with another network"):
        overestimation.main(["run"])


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
    with pytest.raises(SystemExit, match="one env_id, not BoxingNoFrameskip-v4 and Pong"):
        overestimation.main(["Pong", "Boxing"])
