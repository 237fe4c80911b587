import json
import re
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from support import (
    load_file,
    make_stub_args,
    make_test_args,
    make_test_argv,
    read_scalars,
    record_calls,
)


class FixedLengthGame(gym.Env):
    """Every game lasts `length` steps, and scores its length."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length = length
        self.time = 0

    def reset(self, seed=None, options=None):
        info = {"games": [(self.time, self.time)]} if self.time else {}
        self.time = 0
        return np.zeros((4, 84, 84), np.uint8), info

    def step(self, action):
        self.time += 1
        return np.zeros((4, 84, 84), np.uint8), 0, self.time == self.length, False, {}


def test_every_game_that_starts_is_played_to_its_end(agent, monkeypatch, capsys):
    lengths = iter(range(1, 100))
    monkeypatch.setattr(agent, "make_env", lambda *_: FixedLengthGame(next(lengths)))
    network = agent.QNetwork(2)
    forward_calls = record_calls(monkeypatch, network, "forward")
    scores = agent.evaluate(network, agent.Args(eval_episodes=20))
    assert scores == list(range(1, 21))
    assert len(forward_calls) <= 16 + 20  # the longest game of each group of 16
    assert "10.5 +/- 1.3" in capsys.readouterr().out


def test_the_video_shows_all_of_game_1_at_real_speed(agent, monkeypatch):
    weights = agent.QNetwork(4).half().state_dict()
    torch.save(weights, "model.pt")
    game_lengths = {}

    def step_and_record_length(self, action, step=agent.Bookkeeping.step):
        result = step(self, action)
        if self.unwrapped.ale.game_over():
            game_lengths.setdefault(self, self.unwrapped.ale.getEpisodeFrameNumber())
        return result

    monkeypatch.setattr(agent.Bookkeeping, "step", step_and_record_length)
    resets = record_calls(monkeypatch, agent.Bookkeeping, "reset")
    flags = "--env-id BreakoutNoFrameskip-v4 --eval-episodes 3 --capture-video"
    agent.main(["--evaluate", "model.pt", *flags.split()])
    (first_env,) = resets[0]
    assert len(set(game_lengths.values())) == 3  # so that the length identifies the game

    (path,) = Path("videos").glob("*.mp4")
    with imageio.get_reader(path) as video:
        assert video.get_meta_data()["fps"] == 60
        assert video.count_frames() == game_lengths[first_env]
        assert video.get_data(50).shape == (840, 640, 3)
        assert not np.array_equal(video.get_data(50), video.get_data(70))


def test_the_model_is_saved_before_evaluation(agent, monkeypatch):
    monkeypatch.setattr(agent, "evaluate", lambda *_: [len(load_file("run", "model.pt"))])
    network = agent.train(make_stub_args(agent, run_dir="run"))
    assert read_scalars("run", "eval/episodic_return") == [(201, len(network.state_dict()))]


def test_a_model_scores_the_same_after_training_and_later(agent, capsys):
    agent.main(make_test_argv(run_dir="run", eval_episodes=2))
    training_output = capsys.readouterr().out
    agent.main(make_test_argv(evaluate="run/model.pt", eval_episodes=2))
    output = capsys.readouterr().out
    assert training_output.endswith(output)
    printed_scores = [float(score) for _, score in sorted(re.findall(r"Game (\d): (\S+)", output))]
    assert read_scalars("run", "eval/episodic_return") == list(enumerate(printed_scores, 201))


@pytest.mark.parametrize(
    "flags, expected_env_id",
    [([], "AtlantisNoFrameskip-v4"), (["--env-id", "ALE/Atlantis-v5"], "ALE/Atlantis-v5")],
)
def test_a_model_plays_its_own_game(agent, monkeypatch, capsys, flags, expected_env_id):
    env_id = "AtlantisNoFrameskip-v4"
    agent.train(make_test_args(agent, run_dir="run", env_id=env_id, total_timesteps=2))
    monkeypatch.setitem(gym.spec(expected_env_id).kwargs, "max_num_frames_per_episode", 200)
    make_env_calls = record_calls(monkeypatch, agent, "make_env")
    agent.main(["--evaluate", "run/model.pt", "--eval-episodes", "1", *flags])
    assert make_env_calls[-1][0] == expected_env_id
    assert f"Evaluating on {expected_env_id}" in capsys.readouterr().out


def test_a_model_loads_with_the_aggregation_that_it_was_trained_with(agent):
    network = agent.train(make_stub_args(agent, run_dir="run", aggregation="max"))
    metadata = json.loads(Path("run/model.json").read_text())
    obs = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8)
    assert torch.equal(agent.load_model("run/model.pt")(obs), network(obs))

    Path("run/model.json").unlink()  # without it, the flags decide
    loaded = agent.load_model("run/model.pt", agent.Args(metadata["env_id"], aggregation="max"))
    assert torch.equal(loaded(obs), network(obs))
