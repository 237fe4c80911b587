"""Load a model of either training script, and let it play."""

from collections.abc import Iterator
from pathlib import Path

import ddqn_atari
import dueling_ddqn_atari

# isort: split
import gymnasium as gym
import numpy as np
from torch import nn


def load_either_model(path: Path, env_id: str = "") -> tuple[nn.Module, str]:
    """Return the network and the id to play. env_id is needed only if there is no .json file."""
    is_dueling = "value.0.weight" in dueling_ddqn_atari.read_torch_file(path)
    script = dueling_ddqn_atari if is_dueling else ddqn_atari
    return script.load_model(path, script.Args(env_id)), script.select_env_id(path, env_id)


def play_games(network: nn.Module, env: gym.Env, seed: int) -> Iterator[np.ndarray]:
    """Yield the observation of each step, at the epsilon of evaluation."""
    rng = np.random.default_rng(seed)
    num_actions = gym.spaces.flatdim(env.action_space)
    obs, _ = env.reset(seed=seed)
    while True:
        yield obs
        (action,) = ddqn_atari.epsilon_greedy(network, obs[None], num_actions, 0.01, rng)
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()
