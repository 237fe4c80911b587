"""Applies the patches of docs/solutions/, and fills their replay buffers with known steps."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support import ROOT, import_file, shrink_network


def apply_solution(name, output_directory):
    """Run the documented command on copies of the scripts, and import the result."""
    for script_path in ROOT.glob("*ddqn_atari.py"):
        shutil.copy(script_path, output_directory)
    patch_path = ROOT / "docs" / "solutions" / f"{name}.patch"
    subprocess.run(["git", "apply", patch_path], cwd=output_directory, check=True)
    return import_file(Path(output_directory, f"{name}.py"))


def import_small_solution(name, output_directory):
    path = Path(apply_solution(name, output_directory).__file__)
    path.write_text(shrink_network(path.read_text("utf-8")), "utf-8")
    return import_file(path, f"small_{name}")


def make_one_pixel_replay(solution, size, num_envs):
    replay = solution.ReplayBuffer(size, num_envs)
    replay.frames = np.zeros(replay.actions.shape, np.int64)
    return replay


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
    replay = make_one_pixel_replay(solution, stored_step_count * num_envs, num_envs)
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
