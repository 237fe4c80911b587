"""Applies the patches of docs/solutions/, and fills their replay buffers with known steps."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support import ROOT, import_file


def apply_solution(name, output_directory):
    """Run the documented command on a copy of the dueling script, and import the result."""
    shutil.copy(ROOT / "dueling_ddqn_atari.py", output_directory)
    patch_path = ROOT / "docs" / "solutions" / f"{name}.patch"
    subprocess.run(["git", "apply", patch_path], cwd=output_directory, check=True)
    return import_file(Path(output_directory, f"{name}.py"))


class Step(NamedTuple):
    obs: list[int]  # four frames of one pixel each
    action: int  # unique, so that it identifies the step
    reward: float
    terminated: bool
    truncated: bool


def generate_steps(rng, step_count, env_index):
    """One environment's steps, as a plain list. Episodes end at random, in either way."""
    steps = []
    obs = None
    for t in range(step_count):
        step_id = 1000 * env_index + t
        obs = [*obs[1:], step_id] if obs else [step_id] * 4
        terminated, truncated = rng.random(2) < 0.15
        steps.append(Step(obs, step_id, rng.normal(), terminated, truncated and not terminated))
        if terminated or truncated:
            obs = None
    return steps


def make_random_replay(solution, seed):
    """Return a small replay buffer, each environment's steps, and the sampleable (env, t) pairs."""
    rng = np.random.default_rng(seed)
    num_envs = rng.integers(1, 4)
    stored_step_count = rng.integers(2, 10)
    step_count = rng.integers(2, 40)
    replay = solution.ReplayBuffer(stored_step_count * num_envs, num_envs, (), np.int64)
    histories = [generate_steps(rng, step_count, env_index) for env_index in range(num_envs)]
    for row in zip(*histories, strict=True):
        replay.add(*map(np.array, zip(*row, strict=True)))
    sampleable_steps = {
        (env_index, t)
        for env_index in range(num_envs)
        for t in range(max(0, step_count - 1 - stored_step_count), step_count - 1)
        if not histories[env_index][t].truncated
    }
    return replay, histories, sampleable_steps


def locate_step(action):
    """Return the (env, t) of a Step's action."""
    return divmod(int(action), 1000)
