"""The peer in benchmark.py: Stable-Baselines3's DQN, set up for Atari as its documentation does.

It takes flags and logs charts/SPS as ddqn_atari.py does, so that both are timed the same way. It
does not import that script, whose thread settings would then apply to the peer too.
"""

import time
from typing import Any

import ale_py
import gymnasium as gym
import tyro
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack
from torch.utils.tensorboard import SummaryWriter


def main(
    env_id: str,
    run_dir: str,
    num_envs: int,
    batch_size: int,
    train_frequency: int,
    target_network_frequency: int,
    learning_rate: float,
    learning_starts: int,
    total_timesteps: int,
    start_e: float,
    end_e: float,
) -> None:
    gym.register_envs(ale_py)
    model = DQN(
        "CnnPolicy",
        VecFrameStack(make_atari_env(env_id, n_envs=num_envs, seed=1), n_stack=4),
        learning_rate=learning_rate,
        buffer_size=total_timesteps,
        learning_starts=learning_starts,
        batch_size=batch_size,
        train_freq=train_frequency // num_envs,  # SB3 counts vectorized steps
        target_update_interval=target_network_frequency,
        exploration_initial_eps=start_e,
        exploration_final_eps=end_e,
        seed=1,
    )
    logged_step = 0
    logged_time = time.perf_counter()

    def log_speed(*_: Any) -> bool:
        nonlocal logged_step, logged_time
        step = model.num_timesteps
        now = time.perf_counter()
        if step % 1000 < num_envs or step >= total_timesteps:
            writer.add_scalar("charts/SPS", (step - logged_step) / (now - logged_time), step)
            logged_step = step
            logged_time = now
        return True

    with SummaryWriter(run_dir) as writer:
        model.learn(total_timesteps, callback=log_speed)


if __name__ == "__main__":
    tyro.cli(main)
