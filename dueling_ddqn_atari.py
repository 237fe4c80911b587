"""Dueling Double DQN on Atari, in one file.

A network maps four frames to Q(s, a), the expected return of action a in state s. It learns from
replayed transitions with the Double DQN target (van Hasselt et al. 2016): the online network
selects the next action, and the target network evaluates it. The dueling network (Wang et al.
2016) splits Q into a state value and action advantages, so that every update trains the value,
whichever action was taken.

    python dueling_ddqn_atari.py --env-id EnduroNoFrameskip-v4 --run-dir runs/enduro
    python dueling_ddqn_atari.py --resume runs/enduro
    python dueling_ddqn_atari.py --evaluate runs/enduro/model.pt --capture-video

In order: Args, QNetwork, the learning rule, exploration, ReplayBuffer, make_env, train and its
run_training_loop, evaluate. Below the divider: emulators, hardware, logs, checkpoints, validation.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6", "gymnasium>=1.1,<2", "ale-py>=0.12.1", "stable-baselines3>=2.6", "numpy>=2.0",
#     "opencv-python-headless>=4.11", "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66",
#     "psutil>=5.9", "filelock>=3.30", "imageio>=2.34", "imageio-ffmpeg>=0.5",
# ]
# ///

import copy
import errno
import importlib.util
import io
import json
import math
import multiprocessing
import os
import re
import shlex
import signal
import sys
import threading
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

# Idle threads sleep instead of spinning, so that the emulators and other runs get the cores.
# Torch reads this variable on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import ale_py
import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import tyro
from stable_baselines3.common import atari_wrappers
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT_PATH = Path(__file__) if "__file__" in globals() else None  # a notebook cell has no file


@dataclass
class Args:
    """Train an agent on Atari. A step is one action (four frames), summed over all environments."""

    # The experiment
    env_id: str = "BreakoutNoFrameskip-v4"  # the game, such as EnduroNoFrameskip-v4 or ALE/Pong-v5
    exp_name: str = SCRIPT_PATH.stem if SCRIPT_PATH else "dueling_ddqn_atari"  # labels the curve
    seed: int = 1  # on one machine, the same seed gives the same weights
    total_timesteps: int = 6_000_000  # steps to train for

    # The algorithm
    aggregation: Literal["mean", "max"] = "mean"  # what is subtracted from the advantages
    double: bool = True  # use the Double DQN target; --no-double is plain DQN
    gamma: float = 0.99  # discount per step
    learning_rate: float = 2.5e-4  # Adam's step size
    num_envs: int = 32  # environments stepped in parallel
    buffer_size: int = 500_000  # transitions in the replay buffer, 7 KB each
    batch_size: int = 64  # transitions per update
    learning_starts: int = 40_000  # steps before the first update (at least 3 per environment)
    train_frequency: int = 32  # steps between updates
    target_network_frequency: int = 2_000  # steps between target network updates
    tau: float = 1.0  # how far the target network moves toward the online one; 1 is a copy
    start_e: float = 1.0  # epsilon, the probability of a random action, at step 0
    end_e: float = 0.01  # epsilon at the end of its decay
    # fraction of the run over which epsilon decays; None is 240,000 steps, or half a shorter run
    exploration_fraction: float | None = None

    # Saving, tracking and evaluation
    run_dir: Path | None = None  # output directory; None is runs/ENV_ID__EXP_NAME__SEED__TIME
    resume: Path | None = None  # run directory to resume; from Python, repeat its settings too
    checkpoint_frequency: int = 50_000  # steps between checkpoints
    save_model: bool = True  # write model.pt with each checkpoint
    snapshot_frequency: int = 0  # steps between model-STEP.pt files; 0 writes none
    track: bool = False  # also log to Weights & Biases (pip install wandb)
    wandb_project_name: str = "ddqn-atari"  # the Weights & Biases project
    wandb_entity: str | None = None  # the Weights & Biases user or team
    evaluate: Path | None = None  # do not train: evaluate this model.pt
    eval_episodes: int = 10  # whole games played after training, or with --evaluate
    capture_video: bool = False  # record the first of those games

    # Hardware
    cuda: bool = True  # use an NVIDIA GPU if there is one
    cuda_graphs: bool = False  # faster on a GPU, but Python in update_network then runs only once
    torch_deterministic: bool = True  # on a GPU, use only deterministic convolutions
    precision: Literal["fp32", "bf16"] = "fp32"  # of hidden layers; bf16 is faster on recent CPUs
    async_envs: bool = sys.platform == "linux"  # run emulators in worker processes (Linux only)


class QNetwork(nn.Module):
    """Frames, uint8 (batch, 4, 84, 84) -> one Q-value per action, (batch, num_actions)."""

    def __init__(self, num_actions: int, aggregation: str = "mean") -> None:
        super().__init__()
        assert aggregation in ("mean", "max"), f"unknown aggregation {aggregation}"
        self.trunk = nn.Sequential(
            nn.Conv2d(4, 32, kernel_size=8, stride=4),  # -> (32, 20, 20)
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),  # -> (64, 9, 9)
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),  # -> (64, 7, 7)
            nn.ReLU(inplace=True),
            nn.Flatten(),  # -> (3136,)
        )
        self.value = nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 1))
        self.advantage = nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, num_actions))
        self.aggregation = aggregation
        # A gain of sqrt(2) preserves the activations' scale through a ReLU. The outputs start near
        # 0, so that the first rewards dominate the random initial Q-values.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                is_output = layer in (self.value[-1], self.advantage[-1])
                nn.init.orthogonal_(layer.weight, gain=0.01 if is_output else 2**0.5)
                nn.init.zeros_(layer.get_parameter("bias"))
        # Channels-last changes the order in memory, not the shapes. Convolutions run faster in it.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor) -> Tensor:
        # The same as obs.clone(memory_format=torch.channels_last), and twice as fast on a CPU.
        pixels = torch.stack(obs.unbind(1), dim=3).movedim(3, 1)
        features = self.trunk(pixels.float().div_(255))  # (batch, 3136)
        value = self.value(features)  # (batch, 1)
        advantage = self.advantage(features)  # (batch, num_actions)
        # Q(s, a) = V(s) + A(s, a) - mean_a' A(s, a'), or max_a' in place of the mean.
        # Without the baseline, any constant could move from V to A and leave Q the same.
        if self.aggregation == "mean":
            baseline = advantage.mean(dim=1, keepdim=True)  # (batch, 1)
        else:
            baseline = advantage.amax(dim=1, keepdim=True)
        return value + advantage - baseline


def make_network(args: Args, num_actions: int) -> QNetwork:
    """The one place that passes settings to QNetwork, for training and for loading a model."""
    return QNetwork(num_actions, args.aggregation)


@torch.no_grad()
def double_q_target(
    online: nn.Module, target: nn.Module, reward: Tensor, discount: Tensor, next_obs: Tensor
) -> Tensor:
    """y = r + discount * Q_target(s', argmax_a' Q_online(s', a')).

    The maximum of noisy estimates is biased upward. Evaluating the selected action with a second
    network, whose errors differ, reduces that bias. discount is gamma, or 0 if s' is terminal.
    """
    best_action = online(next_obs).argmax(dim=1, keepdim=True)  # select: (batch, 1)
    next_value = target(next_obs).gather(1, best_action).squeeze(1)  # evaluate: (batch,)
    return reward + discount * next_value


def update_network(
    online: nn.Module,
    target: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: tuple[Tensor, ...],
    args: Args,
) -> dict[str, Tensor]:
    """Take one gradient step on the loss (y - Q_online(s, a))^2, and return metrics to log."""
    obs, action, reward, terminated, next_obs = batch
    discount = args.gamma * (1 - terminated.float())  # a terminal state has no future return
    selector = online if args.double else target  # plain DQN: y = r + discount * max Q_target
    y = double_q_target(selector, target, reward, discount, next_obs)
    q = online(obs).gather(1, action.unsqueeze(1)).squeeze(1)  # (batch,)
    td_loss = nn.functional.mse_loss(q, y)

    optimizer.zero_grad()
    td_loss.backward()
    nn.utils.clip_grad_norm_(online.parameters(), max_norm=10)
    optimizer.step()
    return {"losses/td_loss": td_loss.detach(), "losses/q_values": q.detach().mean()}


@torch.no_grad()
def update_target_network(online: nn.Module, target: nn.Module, tau: float) -> None:
    for target_weight, weight in zip(target.parameters(), online.parameters(), strict=True):
        target_weight.lerp_(weight, tau)  # target += tau * (online - target)


def get_warmup_steps(args: Args) -> int:
    """The steps before the first update. Sampling needs at least 3 in each environment."""
    return max(args.learning_starts, 3 * args.num_envs)


def get_exploration_fraction(args: Args) -> float:
    if args.exploration_fraction is None:
        return min(240_000 / args.total_timesteps, 0.5)
    return args.exploration_fraction


def compute_epsilon(args: Args, step: int, exploration_steps: float) -> float:
    """Decay linearly from start_e to end_e over exploration_steps, then stay at end_e."""
    if step >= exploration_steps:
        return args.end_e
    return args.start_e + (args.end_e - args.start_e) * step / exploration_steps


@torch.no_grad()
def epsilon_greedy(
    network: nn.Module, obs: np.ndarray, num_actions: int, epsilon: float, rng: np.random.Generator
) -> np.ndarray:
    """For each observation, a random action with probability epsilon, else argmax_a Q(s, a)."""
    actions = rng.integers(num_actions, size=len(obs))
    is_greedy = rng.random(len(obs)) >= epsilon
    if is_greedy.any():
        device = next(network.parameters()).device
        q = network(torch.as_tensor(obs[is_greedy], device=device))
        actions[is_greedy] = q.argmax(dim=1).cpu().numpy()
    return actions


class ReplayBuffer:
    """The latest `size` transitions: a ring with one row per step and one column per environment.

    Consecutive observations share three of their four frames, so a row stores only the newest.
    `history_length` counts the earlier rows that belong to the same observation. At the start of
    an episode the first frame repeats:

        frames           a     b     c     d     e  |  f     g        | = end of an episode
        history_length   0     1     2     3     3  |  0     1
        observation     aaaa  aaab  aabc  abcd  bcde  ffff  fffg

    Invariant: row t is sampled only while rows t - 3 to t + 1 are all in the ring.
    """

    def __init__(
        self, size: int, num_envs: int = 1, frame_shape: tuple = (84, 84), dtype: type = np.uint8
    ) -> None:
        self.num_envs = num_envs
        self.row_count = (size + num_envs - 1) // num_envs + 4  # plus 3 rows before and 1 after
        self.write_count = 0  # rows ever written; row t is stored at index t % row_count
        shape = (self.row_count, num_envs)
        self.frames = np.zeros((*shape, *frame_shape), dtype)
        self.frames.fill(0)  # commits the memory now, so that a shortage shows at the start
        self.history_length = np.zeros(shape, np.int8)
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)  # the episode reached a terminal state
        self.truncated = np.zeros(shape, bool)  # it ended early, as at a time limit

    def add(
        self,
        obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> None:
        """Store one step: obs is (num_envs, 4, 84, 84), and the others are (num_envs,)."""
        if obs.dtype != self.frames.dtype:
            raise ValueError(f"obs must have dtype {self.frames.dtype}, not {obs.dtype}")
        if self.write_count == 0:  # the first observation's three older frames become rows 0 to 2
            self.frames[:3] = obs[:, :3].swapaxes(0, 1)
            self.history_length[2] = 2  # so that row 3 gets a full history of 3
            self.write_count = 3
        row = self.write_count % self.row_count
        is_episode_start = self.terminated[row - 1] | self.truncated[row - 1]
        history_length = np.minimum(self.history_length[row - 1] + 1, 3)
        self.history_length[row] = np.where(is_episode_start, 0, history_length)
        self.frames[row] = obs[:, -1]
        self.actions[row] = action
        self.rewards[row] = reward
        self.terminated[row] = terminated
        self.truncated[row] = truncated & ~terminated
        self.write_count += 1

    def sample(
        self, batch_size: int, rng: np.random.Generator, device: torch.device | str = "cpu"
    ) -> tuple[Tensor, ...]:
        """Return a batch of (obs, action, reward, terminated, next_obs)."""
        rows, envs = self.sample_indices(batch_size, rng)
        batch = (
            self.get_observations(rows, envs),
            self.actions[rows, envs],
            self.rewards[rows, envs],
            self.terminated[rows, envs],
            self.get_observations((rows + 1) % self.row_count, envs),  # unused where terminated
        )
        return tuple(torch.as_tensor(array, device=device) for array in batch)

    def sample_indices(self, batch_size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Draw the rows and columns of batch_size transitions, uniformly."""
        first_row = max(self.write_count - self.row_count, 0) + 3  # needs 3 rows of history
        end_row = self.write_count - 1  # exclusive: the newest row has no next observation yet
        if end_row <= first_row:
            raise ValueError("sample() needs a replay buffer that holds at least 2 steps")
        rows = np.zeros(batch_size, int)
        envs = np.zeros(batch_size, int)
        is_pending = np.ones(batch_size, bool)
        while pending_count := is_pending.sum():
            rows[is_pending] = rng.integers(first_row, end_row, size=pending_count) % self.row_count
            envs[is_pending] = rng.integers(self.num_envs, size=pending_count)
            # A truncated step needs its next state, but the next row starts another episode.
            is_pending = self.truncated[rows, envs]
        return rows, envs

    def get_observations(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        lags = np.minimum([3, 2, 1, 0], self.history_length[rows, envs][:, None])  # (batch, 4)
        # A negative index wraps around the ring.
        return self.frames[rows[:, None] - lags, envs[:, None]]  # (batch, 4, 84, 84)

    def get_saved_arrays(self) -> list[np.ndarray]:
        """The views that a stopped run saves, and that a resumed run reads back into."""
        return [
            self.frames[: self.write_count],
            self.history_length[: self.write_count],
            self.actions[: self.write_count],
            self.rewards[: self.write_count],
            self.terminated[: self.write_count],
            self.truncated[: self.write_count],
        ]


def make_env(env_id: str, video_path: Path | None = None) -> gym.Env:
    """A game with uint8 observations (4, 84, 84), clipped rewards, and one episode per life."""
    if "game" not in gym.spec(env_id).kwargs:
        raise gym.error.Error(f"{env_id} is not an Atari game.")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no start-up banner
    # Some ids skip frames themselves; with frameskip=1 a step is four frames under every id.
    env = gym.make(env_id, frameskip=1, obs_type="grayscale", render_mode="rgb_array")
    if video_path:
        env = VideoRecorder(env, video_path)
    env = atari_wrappers.NoopResetEnv(env, noop_max=30)  # randomizes the initial state
    env = atari_wrappers.MaxAndSkipEnv(env, skip=4)  # repeats the action; the max removes flicker
    env = gym.wrappers.RecordEpisodeStatistics(env)  # scores whole games, before clipping
    env = atari_wrappers.EpisodicLifeEnv(env)  # a lost life ends the episode, not the game
    if "FIRE" in env.get_wrapper_attr("get_action_meanings")():
        env = atari_wrappers.FireResetEnv(env)  # some games wait for FIRE before each life
    env = atari_wrappers.ClipRewardEnv(env)  # -1, 0 or 1, so that one learning rate suits all games
    env = gym.wrappers.ResizeObservation(env, (84, 84))
    env = gym.wrappers.FrameStackObservation(env, 4)  # one frame shows position; four show motion
    return Bookkeeping(env)  # reset() reports each finished game in info["games"]


@dataclass
class TrainingState:
    """What a run needs to resume. List any new field in save_checkpoint and load_checkpoint."""

    online: QNetwork
    target: QNetwork
    optimizer: torch.optim.Optimizer
    replay: ReplayBuffer
    rng: np.random.Generator
    obs: np.ndarray  # the current observations, (num_envs, 4, 84, 84)
    next_learning_step: int  # the first step not yet checked for an update; skips the warm-up
    exploration_steps: float  # the length of epsilon's decay; extending a run does not change it
    step: int = 0  # steps taken
    scores: list[float] = field(default_factory=list)  # of every finished game


def make_training_state(args: Args, envs: "ParallelEnvs") -> TrainingState:
    online = make_network(args, envs.num_actions).to(get_device(args))
    set_precision(online, args.precision)
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, eps=1e-5, fused=True)

    rng = np.random.default_rng(args.seed)
    obs = envs.reset(seeds=rng.integers(2**31, size=args.num_envs))
    replay_size = min(args.buffer_size, args.total_timesteps)
    replay = ReplayBuffer(replay_size, args.num_envs, obs.shape[2:], obs.dtype.type)

    next_learning_step = get_warmup_steps(args) + 1
    exploration_steps = get_exploration_fraction(args) * args.total_timesteps
    return TrainingState(
        online, target, optimizer, replay, rng, obs, next_learning_step, exploration_steps
    )


def train(args: Args) -> QNetwork:
    """Start or resume a run, evaluate the result, and return the online network."""
    args = validate_args(args)
    configure_torch(args)
    with open_run_dir(args) as run_dir, Logger(run_dir, args) as logger:
        # Ctrl-C takes effect at the end of this block, once the run is saved.
        with defer_stop_signals() as stop_signals, make_envs(args) as envs:
            state = make_training_state(args, envs)
            if args.resume:
                load_checkpoint(run_dir, state, envs)
            else:
                save_checkpoint(run_dir, args, state, envs)  # so that any logged run can resume
            # A crashed or finished run resumes without its replay buffer.
            needs_refill = 0 < state.step < args.total_timesteps and state.replay.write_count == 0
            if needs_refill:
                refill_replay(args, state, envs, stop_signals)
            logger.start_training(state, needs_refill)
            run_training_loop(run_dir, args, state, envs, logger, stop_signals)
        logger.log_evaluation(evaluate(state.online, args, run_dir))
    return state.online


def run_training_loop(
    run_dir: Path,
    args: Args,
    state: TrainingState,
    envs: "ParallelEnvs",
    logger: "Logger",
    stop_signals: list[int],
) -> None:
    """Act, learn, store and log, until the run is finished or a stop signal arrives."""
    device = get_device(args)
    update = GraphedUpdate() if args.cuda_graphs and device.type == "cuda" else update_network
    metrics: dict[str, Tensor] = {}

    while state.step < args.total_timesteps and not stop_signals:
        # Act. The emulators take their step in worker processes while this process learns.
        epsilon = compute_epsilon(args, state.step, state.exploration_steps)
        actions = epsilon_greedy(state.online, state.obs, envs.num_actions, epsilon, state.rng)
        envs.start_step(actions)
        state.step += args.num_envs

        # Learn, once the warm-up is over. Counting single steps keeps both periods exact.
        for step in range(state.next_learning_step, min(state.step, args.total_timesteps) + 1):
            if step % args.train_frequency == 0:
                batch = state.replay.sample(args.batch_size, state.rng, device)
                metrics = update(state.online, state.target, state.optimizer, batch, args)
            if step % args.target_network_frequency == 0:
                update_target_network(state.online, state.target, args.tau)
            state.next_learning_step = step + 1

        # Store. Where an episode ended, next_obs is already the start of the next one.
        next_obs, rewards, terminated, truncated, games = envs.finish_step()
        state.replay.add(state.obs, actions, rewards, terminated, truncated)
        state.obs = next_obs

        # Log and save.
        logger.log_games(games)
        is_last = stop_signals or state.step >= args.total_timesteps
        if is_last or is_period_elapsed(args, state.step, 1_000):
            logger.log_metrics(epsilon, metrics)
        if is_period_elapsed(args, state.step, args.snapshot_frequency):
            save_model(run_dir / f"model-{state.step}.pt", args, state)
        if is_period_elapsed(args, state.step, args.checkpoint_frequency):
            logger.flush()
            save_checkpoint(run_dir, args, state, envs)

    logger.finish_training()
    save_checkpoint(run_dir, args, state, envs, with_replay=state.step < args.total_timesteps)


def is_period_elapsed(args: Args, step: int, period: int) -> bool:
    """Whether the last num_envs steps included a multiple of period. A period of 0 means never."""
    return period > 0 and step % period < args.num_envs


def evaluate(network: nn.Module, args: Args, output_directory: Path = Path()) -> list[float]:
    """Play args.eval_episodes whole games at epsilon = 0.01, and return their scores."""
    if args.eval_episodes == 0:
        return []
    print(f"Evaluating on {args.env_id}", flush=True)
    video_path = make_video_path(output_directory) if args.capture_video else None
    rng = np.random.default_rng(args.seed)
    scores: dict[int, float] = {}

    # Environment i plays games i, i + env_count, and so on. Counting the first games to finish
    # instead would favour short ones.
    env_count = min(args.eval_episodes, 16)
    game_indices = np.arange(env_count)
    envs = [make_env(args.env_id, video_path if i == 0 else None) for i in range(env_count)]
    num_actions = gym.spaces.flatdim(envs[0].action_space)
    with closing(envs[0]):  # finishes the video, even after Ctrl-C
        obs = np.stack([env.reset(seed=int(rng.integers(2**31)))[0] for env in envs])
        while len(scores) < args.eval_episodes:
            active = np.flatnonzero(game_indices < args.eval_episodes)
            actions = epsilon_greedy(network, obs[active], num_actions, 0.01, rng)
            for i, action in zip(active, actions, strict=True):
                obs[i], _, terminated, truncated, info = envs[i].step(action)
                if terminated or truncated:
                    obs[i], info = envs[i].reset()  # the next life, or the next game
                if "games" in info:
                    score, _ = info["games"][0]
                    print(f"Game {game_indices[i] + 1}: {score:g}", flush=True)
                    scores[game_indices[i]] = score
                    game_indices[i] += env_count

    ordered_scores = [scores[index] for index in range(args.eval_episodes)]
    print(format_evaluation(args.env_id, ordered_scores), flush=True)
    return ordered_scores


# ==================================================================================================
# That is the whole algorithm. The rest runs the emulators, logs, saves and validates input.
# ==================================================================================================

# ---- Emulators ----


class Bookkeeping(gym.Wrapper):
    """Reports finished games as info["games"] = [(score, length)], and saves a game in progress."""

    WRAPPER_COUNTERS = ("lives", "was_real_done", "episode_returns", "episode_lengths")

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        # Scores are collected here, not in step(), because the inner wrappers step during reset().
        obs, _ = self.env.reset(**kwargs)
        scores = self.get_wrapper_attr("return_queue")
        lengths = self.get_wrapper_attr("length_queue")
        games = [(float(scores.popleft()), lengths.popleft()) for _ in range(len(scores))]
        return obs, {"games": games} if games else {}

    @property
    def game_state(self) -> dict[str, Any]:
        counter_names = filter(self.has_wrapper_attr, self.WRAPPER_COUNTERS)
        return {
            "emulator": self.get_wrapper_attr("clone_state")(include_rng=True).__getstate__(),
            "rng": self.np_random.bit_generator.state,
            "obs": np.stack(self.get_wrapper_attr("obs_queue")).tobytes(),
            "counters": {name: self.get_wrapper_attr(name) for name in counter_names},
        }

    @game_state.setter
    def game_state(self, game_state: dict[str, Any]) -> None:
        self.get_wrapper_attr("restore_state")(ale_py.ALEState(game_state["emulator"]))
        self.np_random.bit_generator.state = game_state["rng"]
        space: Any = self.observation_space
        frames = np.frombuffer(game_state["obs"], space.dtype).reshape(space.shape)
        self.get_wrapper_attr("obs_queue").extend(frames)
        for name, value in game_state["counters"].items():
            self.set_wrapper_attr(name, value)


class VideoRecorder(gym.Wrapper):
    """Streams every frame of the first game to a video file, at four times the screen's size."""

    def __init__(self, env: gym.Env, path: Path) -> None:
        import imageio.v2 as imageio

        super().__init__(env)
        self.path = path
        options = ["-vf", "scale=4*iw:4*ih:flags=neighbor", "-preset", "ultrafast"]
        self.writer = imageio.get_writer(path, fps=60, macro_block_size=1, output_params=options)

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not self.writer.closed:
            self.writer.append_data(np.asarray(self.render()))
            if terminated or truncated:
                self.close()
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        import imageio.v2 as imageio

        self.writer.close()
        try:  # imageio ignores the encoder's exit status, so the file is read back
            imageio.get_reader(self.path).close()
        except OSError:
            raise OSError(f"could not write the video {self.path}. Is the disk full?") from None


def make_video_path(output_directory: Path) -> Path:
    path = output_directory.resolve() / "videos" / f"evaluation-{time.time_ns() // 1000}.mp4"
    path.parent.mkdir(parents=True, exist_ok=True)
    print(f"Recording game 1 to {path}")
    return path


class ParallelEnvs:
    """All the environments of a run. With async_envs, each steps in its own worker process."""

    def __init__(self, args: Args) -> None:
        self.is_async = args.async_envs
        env_factories = [partial(make_env, args.env_id)] * args.num_envs
        vector_env: Any = gym.vector.SyncVectorEnv
        if self.is_async:  # forked workers share one copy of torch
            vector_env = partial(gym.vector.AsyncVectorEnv, context="fork")
        # SameStep: a reset takes no extra step.
        self.envs = vector_env(env_factories, autoreset_mode="SameStep")
        self.num_actions = int(self.envs.single_action_space.n)

    def reset(self, seeds: np.ndarray) -> np.ndarray:
        obs, _ = self.envs.reset(seed=seeds.tolist())
        return obs

    def start_step(self, actions: np.ndarray) -> None:
        if self.is_async:
            self.envs.step_async(actions.tolist())
        else:
            self.step_result = self.envs.step(actions)

    def finish_step(self) -> tuple:
        """Return obs, rewards, terminated, truncated, and each environment's finished games."""
        *arrays, info = self.envs.step_wait() if self.is_async else self.step_result
        return *arrays, info.get("games", [])

    def get_game_states(self) -> tuple[dict[str, Any], ...]:
        return self.envs.get_attr("game_state")

    def restore_game_states(self, game_states: tuple[dict[str, Any], ...]) -> np.ndarray:
        """Restore the games in progress, and return their observations."""
        self.envs.set_attr("game_state", game_states)
        return np.array(self.envs.get_attr("obs_queue"))

    def close(self) -> None:
        if self.is_async:  # AsyncVectorEnv.close() would block if a worker had died
            self.envs.closed = True
            for worker in self.envs.processes:
                worker.kill()


@contextmanager
def make_envs(args: Args) -> Iterator[ParallelEnvs]:
    # Workers inherit defer_stop_signals' handlers, so after Ctrl-C they still serve the checkpoint.
    try:
        with closing(ParallelEnvs(args)) as envs:
            yield envs
    except (EOFError, ConnectionError) as error:
        raise OSError("an emulator process died. Use --resume to continue.") from error


# ---- Hardware ----


def configure_torch(args: Args) -> None:
    torch.set_flush_denormal(True)  # Adam's averages decay into subnormals, which are slow on CPUs
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic


def get_device(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def set_precision(network: nn.Module, precision: str) -> None:
    """For bf16, run the hidden layers under autocast. Weights and outputs stay float32."""
    if precision == "fp32":
        return
    sequentials = [module for module in network.modules() if isinstance(module, nn.Sequential)]
    hidden_layers = [layer for sequential in sequentials for layer in list(sequential)[:-1]]
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.forward = partial(run_layer, layer, layer in hidden_layers)  # type: ignore


def run_layer(layer: nn.Module, use_bf16: bool, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=use_bf16, cache_enabled=False):
        return type(layer).forward(layer, x if use_bf16 else x.float())


class GraphedUpdate:
    """Runs update_network as a CUDA graph: one launch in place of a hundred small kernels.

    The results are identical, but a replay runs no Python. Whatever changes between updates must
    be in the batch, args or the learning rate; any other value keeps what it had at the capture.
    """

    def __init__(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.call_count = 0
        self.captured_values: Any = None

    def __call__(
        self, online: nn.Module, target: nn.Module, optimizer: Any, batch: tuple, args: Args
    ) -> dict[str, Tensor]:
        learning_rates = [group["lr"] for group in optimizer.param_groups]
        python_values = (copy.copy(args), learning_rates, [tensor.shape for tensor in batch])
        self.call_count += 1
        if self.call_count == 4:  # the first calls allocate Adam's state and cuDNN's workspaces
            self.captured_values = python_values
            self.batch = tuple(tensor.clone() for tensor in batch)
            with self.capture_graph(optimizer):
                self.metrics = update_network(online, target, optimizer, self.batch, args)
        if python_values != self.captured_values:  # no graph yet, or one with outdated values
            return update_network(online, target, optimizer, batch, args)
        for graph_input, tensor in zip(self.batch, batch, strict=True):
            graph_input.copy_(tensor)
        self.graph.replay()
        return self.metrics

    @contextmanager
    def capture_graph(self, optimizer: Any) -> Iterator[None]:
        for group in optimizer.param_groups:
            group["capturable"] = True
        try:
            with torch.cuda.graph(self.graph):
                yield
        except RuntimeError as error:
            error.add_note("A CUDA graph cannot capture this update. Remove --cuda-graphs.")
            raise
        for group in optimizer.param_groups:
            group["capturable"] = False


# ---- Logging ----

# Logged with the settings, so that the plot never averages runs of different code.
SCRIPT_HASH = f"{zlib.crc32(SCRIPT_PATH.read_text('utf-8').encode()):08x}" if SCRIPT_PATH else ""


class Logger(ExitStack):
    """Writes the TensorBoard log and shows the progress. Leaving its `with` block closes both."""

    def __init__(self, run_dir: Path, args: Args) -> None:
        super().__init__()
        self.run_dir = run_dir
        self.args = args

    def start_training(self, state: TrainingState, has_refilled: bool) -> None:
        self.state = state
        self.open_log()
        if has_refilled:
            self.writer.add_scalar("charts/replay_refill", 1, state.step)
        self.print_line(f"Training on {get_device(self.args)} from step {state.step:,}.")
        if get_warmup_steps(self.args) >= self.args.total_timesteps:
            self.print_line("The run ends within --learning-starts: no learning will happen.")
        elif state.step < get_warmup_steps(self.args):
            self.print_line(f"Learning starts at step {get_warmup_steps(self.args):,}.")
        if "Enduro" in self.args.env_id and not any(state.scores):
            self.print_line("Enduro's score stays 0 for about 400,000 steps, until epsilon is low.")
        self.open_progress_bar()

    def open_log(self) -> None:
        settings = get_settings(self.args) | {"script_hash": SCRIPT_HASH}
        if self.args.track:
            import wandb

            wandb_run = wandb.init(
                project=self.args.wandb_project_name,
                entity=self.args.wandb_entity,
                name=self.run_dir.name,
                dir=self.run_dir,
                config=settings,
                sync_tensorboard=True,
            )
            self.callback(wandb_run.finish)
        # purge_step hides what a killed run logged after its last checkpoint.
        writer = SummaryWriter(str(self.run_dir), purge_step=self.state.step + 1, flush_secs=10)
        self.writer = self.enter_context(writer)
        rows = "".join(f"\n|{name}|{value}|" for name, value in settings.items())
        self.writer.add_text("hyperparameters", "|param|value|\n|-|-|" + rows)

    def open_progress_bar(self) -> None:
        # Without a TTY the bar is hidden, and its text is printed every 10,000 steps.
        self.is_tty = sys.stderr.isatty()
        bar_format = "step {n:,}{postfix}, {rate_noinv_fmt}, {remaining} left"
        bar = tqdm(
            total=math.ceil(self.args.total_timesteps / self.args.num_envs) * self.args.num_envs,
            initial=self.state.step,
            unit=" steps",
            bar_format=bar_format + " |{bar}|" if self.is_tty else bar_format,
            file=sys.stderr if self.is_tty else io.StringIO(),
            mininterval=0,
            miniters=1,
            smoothing=1,  # the rate since the previous update
            disable=False,
        )
        self.bar = self.enter_context(bar)

    def log_games(self, games_by_env: list) -> None:
        first_step = self.state.step - self.args.num_envs + 1
        for step, games in enumerate(games_by_env, first_step):
            for score, length in games or ():
                self.state.scores.append(score)
                self.writer.add_scalar("charts/episodic_return", score, step)
                self.writer.add_scalar("charts/episodic_length", length, step)

    def log_metrics(self, epsilon: float, metrics: dict[str, Tensor]) -> None:
        step = self.state.step
        scores = self.state.scores
        mean_score = f"{np.mean(scores[-100:]):.1f}" if scores else "-"
        status = f"{len(scores)} games, score {mean_score}, eps {epsilon:.2f}"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(step - self.bar.n)
        self.writer.add_scalar("charts/SPS", self.bar.format_dict["rate"] or 0, step)
        self.writer.add_scalar("charts/epsilon", epsilon, step)
        for tag, value in metrics.items():
            self.writer.add_scalar(tag, value, step)
        is_finished = step >= self.args.total_timesteps
        if not self.is_tty and (is_finished or is_period_elapsed(self.args, step, 10_000)):
            self.print_line(str(self.bar))

    def print_line(self, text: str) -> None:
        with suppress(OSError):  # a closed pipe or terminal must not prevent the checkpoint
            print(text, flush=True)

    def finish_training(self) -> None:
        self.bar.close()
        self.flush()

    def log_evaluation(self, scores: list[float]) -> None:
        for step, score in enumerate(scores, self.state.step + 1):
            self.writer.add_scalar("eval/episodic_return", score, step)

    def flush(self) -> None:
        self.writer.flush()


def format_evaluation(env_id: str, scores: list[float]) -> str:
    if len(scores) == 1:
        return f"{env_id}: {scores[0]:g} in 1 game"
    standard_error = np.std(scores, ddof=1) / math.sqrt(len(scores))
    summary = f"{np.mean(scores):.1f} +/- {standard_error:.1f}"
    return f"{env_id}: {summary} (mean and standard error of {len(scores)} games)"


# ---- Checkpoints ----


def save_checkpoint(
    run_dir: Path, args: Args, state: TrainingState, envs: ParallelEnvs, with_replay: bool = False
) -> None:
    """Write checkpoint.pt and model.pt. with_replay adds the replay buffer, up to 3.5 GB."""
    check_finite_weights(state)
    replay_arrays = state.replay.get_saved_arrays()
    checkpoint = {
        "format": 1,
        "settings": get_settings(args),
        "script_hash": SCRIPT_HASH,
        "online": state.online.state_dict(),
        "target": state.target.state_dict(),
        "optimizer": state.optimizer.state_dict(),
        "rng": state.rng.bit_generator.state,
        "envs": envs.get_game_states(),
        "step": state.step,
        "next_learning_step": state.next_learning_step,
        "learning_starts": get_warmup_steps(args),
        "exploration_steps": state.exploration_steps,
        "scores": state.scores,
        "replay_count": state.replay.write_count,
        "replay_checksum": compute_checksum(replay_arrays) if with_replay else None,
    }
    save_torch_file(run_dir / "checkpoint.pt", checkpoint)
    if args.save_model:
        save_model(run_dir / "model.pt", args, state)

    # The replay buffer goes last, in its own file: if that write fails, the weights are saved.
    replay_path = run_dir / f"replay-{state.step}.bin"
    for outdated_path in set(run_dir.glob("replay-*.bin*")) - {replay_path}:
        outdated_path.unlink()
    if with_replay:
        write_atomically(replay_path, replay_arrays)
        with suppress(OSError):  # the terminal may be closed
            flag = f"--resume {shlex.quote(run_dir.as_posix())}"
            print(f"Stopped at step {state.step:,}. To resume: {flag}", file=sys.stderr)


def load_checkpoint(run_dir: Path, state: TrainingState, envs: ParallelEnvs) -> None:
    """Restore state and envs in place. Without a replay file, the replay buffer stays empty."""
    checkpoint = read_checkpoint(run_dir)
    state.online.load_state_dict(checkpoint["online"])
    state.target.load_state_dict(checkpoint["target"])
    state.optimizer.load_state_dict(checkpoint["optimizer"])
    state.rng.bit_generator.state = checkpoint["rng"]
    state.obs = envs.restore_game_states(checkpoint["envs"])
    state.step = checkpoint["step"]
    state.exploration_steps = checkpoint["exploration_steps"]
    state.scores = checkpoint["scores"]
    # Checkpoints of version 0.1 lack the keys that are read with get().
    next_learning_step = max(state.step, checkpoint["learning_starts"]) + 1
    state.next_learning_step = checkpoint.get("next_learning_step", next_learning_step)
    if checkpoint.get("script_hash", SCRIPT_HASH) != SCRIPT_HASH:
        print("Note: the script has changed since this checkpoint. The run keeps its first label.")
    replay_path = run_dir / f"replay-{state.step}.bin"
    if replay_path.exists():
        state.replay.write_count = checkpoint["replay_count"]
        load_replay(replay_path, state.replay, checkpoint.get("replay_checksum"))


def load_replay(path: Path, replay: ReplayBuffer, checksum: int | None) -> None:
    arrays = replay.get_saved_arrays()
    hint = "Delete it, and --resume will refill the replay buffer."
    expected_size = sum(array.nbytes for array in arrays)
    size = path.stat().st_size
    if size != expected_size:
        raise InputError(f"{path} has {size:,} bytes; expected {expected_size:,}. {hint}")
    with path.open("rb") as file:
        for array in arrays:
            file.readinto(array.data)  # in place: a copy would double the memory
    if checksum is not None and compute_checksum(arrays) != checksum:
        raise InputError(f"{path} is damaged: its checksum differs. {hint}")


def refill_replay(
    args: Args, state: TrainingState, envs: ParallelEnvs, stop_signals: list[int]
) -> None:
    """Play the warm-up again, with the saved policy. These steps are neither counted nor logged."""
    step_count = min(get_warmup_steps(args), state.step)
    print(f"Refilling the replay buffer with {step_count:,} steps.", flush=True)
    epsilon = compute_epsilon(args, state.step, state.exploration_steps)
    game_states = envs.get_game_states()
    for step in range(0, step_count, args.num_envs):
        actions = epsilon_greedy(state.online, state.obs, envs.num_actions, epsilon, state.rng)
        envs.start_step(actions)
        next_obs, rewards, terminated, truncated, _ = envs.finish_step()
        if step + args.num_envs >= step_count:
            truncated[:] = True  # the next row will come from the checkpoint's games
        state.replay.add(state.obs, actions, rewards, terminated, truncated)
        state.obs = next_obs
        exit_on_signal(stop_signals)  # there is nothing new to save
    state.obs = envs.restore_game_states(game_states)


def save_model(path: Path, args: Args, state: TrainingState) -> None:
    """Write the online network's state_dict, and beside it what is needed to use the weights."""
    check_finite_weights(state)
    metadata = {
        "env_id": args.env_id,
        "aggregation": get_settings(args).get("aggregation"),
        "step": state.step,
        "seed": args.seed,
    }
    weights = state.online.state_dict()
    save_torch_file(path, {name: weight.cpu().contiguous() for name, weight in weights.items()})
    write_atomically(path.with_suffix(".json"), [json.dumps(metadata).encode()])


def load_model(path: Path, args: Args) -> QNetwork:
    """Load a model for args.env_id, with the aggregation that it was trained with."""
    weights = read_torch_file(path)
    num_actions = validate_env(args.env_id)
    model_args = read_model_args(path, args)
    validate_same_game(path, model_args.env_id, args.env_id)
    configure_torch(args)
    network = make_network(model_args, num_actions)
    validate_weights(path, weights, network, args.env_id)
    network.load_state_dict(weights)
    set_precision(network, args.precision)
    return network.to(get_device(args))


def read_model_args(model_path: Path, args: Args) -> Args:
    """Return args with the game and aggregation of the model's .json file, if it has one."""
    path = model_path.parent / f"{model_path.stem}.json"
    if not path.exists():
        return args
    try:
        metadata = json.loads(path.read_bytes())
        names = {"env_id", "aggregation"} & asdict(args).keys()
        return replace(args, **{name: metadata[name] for name in names if metadata[name]})
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} must be a JSON object with env_id and aggregation.") from None


def read_checkpoint(run_dir: Path) -> dict[str, Any]:
    checkpoint = read_torch_file(run_dir / "checkpoint.pt")
    if (version := checkpoint.get("format")) != 1:
        raise InputError(f"{run_dir} has checkpoint format {version}; this script reads format 1.")
    if unknown_names := checkpoint["settings"].keys() - asdict(Args()).keys():
        flags = ", ".join(map(format_flag, sorted(unknown_names)))
        raise InputError(f"{run_dir} has settings that this script lacks: {flags}.")
    return checkpoint


def read_torch_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no file {path}.")
    with suppress(Exception):  # zipfile and torch raise many types of error for a bad file
        with zipfile.ZipFile(path) as archive:
            has_valid_checksums = archive.testzip() is None  # torch.load does not verify them
            # No checksum covers the directory bit, which makes torch skip a tensor's data.
            has_directory = any(entry.external_attr & 0x10 for entry in archive.infolist())
        if has_valid_checksums and not has_directory:
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    raise InputError(f"{path} is damaged, or was not saved by this script.")


def save_torch_file(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # given a path, torch.save reports a full disk as a RuntimeError
    torch.save(content, buffer)
    write_atomically(path, [buffer.getbuffer()])


def write_atomically(path: Path, chunks: list[Any]) -> None:
    """Write to a temporary file and rename it, so that a crash leaves the old file intact."""
    temporary_path = path.with_name(path.name + ".partial")
    try:
        with temporary_path.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_checksum(arrays: list[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return checksum


def check_finite_weights(state: TrainingState) -> None:
    if not all(weight.isfinite().all() for weight in state.online.parameters()):
        message = f"the weights are NaN or infinite at step {state.step:,}."
        raise FloatingPointError(f"{message} The last checkpoint was kept.")


def get_settings(args: Args) -> dict[str, Any]:
    """The fields of args that a run saves and logs, as JSON types."""
    unsaved_names = ("run_dir", "resume", "evaluate", "async_envs")
    settings = {name: value for name, value in asdict(args).items() if name not in unsaved_names}
    return json.loads(json.dumps(settings, default=str))


@contextmanager
def open_run_dir(args: Args) -> Iterator[Path]:
    """Create and lock the run's directory."""
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}"
    run_dir = args.resume or args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name))
    run_dir.mkdir(parents=True, exist_ok=True)
    with lock_file(run_dir / ".lock"):
        if args.resume:  # save changed settings at once, so that they survive a crash
            checkpoint = read_checkpoint(run_dir)
            if checkpoint["settings"] != get_settings(args):
                checkpoint["settings"] = get_settings(args)
                save_torch_file(run_dir / "checkpoint.pt", checkpoint)
        elif any(any(run_dir.glob(name)) for name in ("checkpoint.pt", "model.pt", "events.out.*")):
            raise InputError(f"{run_dir} already holds a run. Use --resume, or another --run-dir.")
        sticky_probability = gym.spec(args.env_id).kwargs.get("repeat_action_probability", 0)
        print(f"{args.env_id} (sticky actions: {sticky_probability:.0%}) in {run_dir}", flush=True)
        yield run_dir


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock, if the file system supports locks. A crash releases it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, timeout=0, fallback_to_soft=False))
        except filelock.Timeout:
            raise InputError(f"another process is using {path.parent}: it holds {path}.") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        yield


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and SIGHUP in a list, and exit only at the end of the block."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signals.append(signal.SIGHUP)
    received: list[int] = []
    with ExitStack() as stack:
        for number in signals:
            previous_handler = signal.signal(number, lambda number, _: received.append(number))
            stack.callback(signal.signal, number, previous_handler)
        yield received
    exit_on_signal(received)


def exit_on_signal(stop_signals: list[int]) -> None:
    if signal.SIGINT in stop_signals:
        raise KeyboardInterrupt
    if stop_signals:
        sys.exit(128 + stop_signals[0])  # the shell's exit status for a signal


# ---- Validation ----


class InputError(ValueError):
    """A bad flag or file. main() prints the message without a traceback."""


INTEGER_MINIMUMS = {
    "seed": 0,
    "total_timesteps": 1,
    "num_envs": 1,
    "batch_size": 1,
    "learning_starts": 0,
    "train_frequency": 1,
    "target_network_frequency": 1,
    "checkpoint_frequency": 1,
    "snapshot_frequency": 0,
    "eval_episodes": 0,
}
UNIT_INTERVAL_FIELDS = ("gamma", "learning_rate", "tau", "start_e", "end_e", "exploration_fraction")
CHANGEABLE_ON_RESUME = (
    "total_timesteps", "checkpoint_frequency", "save_model", "snapshot_frequency",
    "track", "wandb_project_name", "wandb_entity", "eval_episodes", "capture_video",
    "cuda", "cuda_graphs", "torch_deterministic", "precision",
)  # fmt: skip


def validate_args(args: Args, check_memory: bool = True) -> Args:
    """Reject bad input before anything is written. Return a copy with its defaults resolved."""
    validate_ranges(args)
    args = convert_types(args)
    if args.resume and (args.run_dir or args.evaluate):
        raise InputError("--resume cannot be combined with --run-dir or --evaluate.")
    if args.evaluate:
        raise InputError("train() does not evaluate a saved model. Call evaluate_file().")
    if args.track and not importlib.util.find_spec("wandb"):
        raise InputError("--track needs Weights & Biases: pip install wandb")
    validate_process(args)
    num_actions = validate_env(args.env_id)
    if args.resume:
        args = validate_resume(args.resume, args, num_actions)
    if check_memory:  # False if the run is for another machine
        validate_precision(args)
        validate_memory(args)
    return replace(args, exploration_fraction=get_exploration_fraction(args))


def validate_ranges(args: Args) -> None:
    limits = {name: (minimum, 2**62) for name, minimum in INTEGER_MINIMUMS.items()}
    limits |= dict.fromkeys(UNIT_INTERVAL_FIELDS, (0, 1))
    limits["buffer_size"] = (2 * args.num_envs, 2**62)
    for name, (minimum, maximum) in limits.items():
        value = getattr(args, name)
        if value is not None and not minimum <= value <= maximum:
            limit = f"at least {minimum}" if value < minimum else f"at most {maximum}"
            raise InputError(f"{format_flag(name)} must be {limit}, not {value}.")


def convert_types(args: Args) -> Args:
    """Give each field its declared type: a notebook passes 1e6, and a checkpoint holds JSON."""
    values: dict[str, Any] = {}
    for name, declared_type in get_type_hints(Args).items():
        value = getattr(args, name)
        if value is None:
            continue
        if declared_type in (int, int | None):
            values[name] = int(value)
        elif declared_type in (float, float | None):
            values[name] = float(value)
        elif declared_type in (Path, Path | None):
            values[name] = Path(value).expanduser()
        elif get_origin(declared_type) is tuple:
            values[name] = tuple(value)
        elif get_origin(declared_type) is Literal and value not in get_args(declared_type):
            choices = " or ".join(map(str, get_args(declared_type)))
            raise InputError(f"{format_flag(name)} must be {choices}, not {value}.")
    if "resume" in values and values["resume"].name == "checkpoint.pt":
        values["resume"] = values["resume"].parent
    return replace(args, **values)


def validate_process(args: Args) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise InputError("train() needs the main thread. Use processes: torch's seed is global.")
    if args.async_envs and multiprocessing.current_process().daemon:
        raise InputError("a multiprocessing.Pool cannot start workers. Pass async_envs=False.")
    if args.async_envs and sys.platform != "linux":
        raise InputError("--async-envs works on Linux only.")


def validate_env(env_id: str) -> int:
    """Return the number of actions."""
    try:
        return gym.spaces.flatdim(make_env(env_id).action_space)
    except (gym.error.Error, AssertionError) as error:
        # The wrappers' assertions have no message.
        cause = str(error) or "The game lacks the usual NOOP and FIRE actions."
        example = "Ids look like PongNoFrameskip-v4 or ALE/Pong-v5."
        raise InputError(f"--env-id {env_id}: {cause} {example}") from None


def validate_same_game(path: Path, model_env_id: str, env_id: str) -> None:
    validate_env(model_env_id)
    games = {gym.spec(name).kwargs.get("game", name) for name in (model_env_id, env_id)}
    if len(games) > 1:
        raise InputError(f"{path} was trained on {model_env_id}, but --env-id is {env_id}.")


def validate_weights(path: Path, weights: dict[str, Any], network: nn.Module, env_id: str) -> None:
    expected_weights = network.state_dict()
    if weights.keys() != expected_weights.keys():
        raise InputError(f"{path} does not hold the network of {Args.exp_name}.py.")
    for name, expected in expected_weights.items():
        if weights[name].shape != expected.shape:
            shapes = f"{tuple(weights[name].shape)}; {env_id} needs {tuple(expected.shape)}"
            raise InputError(f"{name} in {path} has shape {shapes}. Check --env-id and QNetwork.")


def validate_resume(run_dir: Path, args: Args, num_actions: int) -> Args:
    """Compare args with the saved run. A field that the run lacks keeps its value in args."""
    checkpoint = read_checkpoint(run_dir)
    saved_settings = checkpoint["settings"]
    if args.exploration_fraction is None:
        args = replace(args, exploration_fraction=saved_settings["exploration_fraction"])
    if args.exp_name == Args.exp_name:  # the file may have been renamed
        args = replace(args, exp_name=saved_settings["exp_name"])
    settings = get_settings(args)
    for name, value in saved_settings.items():
        if name not in CHANGEABLE_ON_RESUME and settings[name] != value:
            change = f"from {value} to {settings[name]}"
            raise InputError(f"{format_flag(name)} cannot change {change} in {run_dir}.")
    if args.total_timesteps <= checkpoint["step"] - args.num_envs:
        raise InputError(f"--total-timesteps is below the run's {checkpoint['step']:,} steps.")
    with torch.device("meta"):  # shapes only
        network = make_network(args, num_actions)
    validate_weights(run_dir, checkpoint["online"], network, args.env_id)
    return args


def validate_precision(args: Args) -> None:
    if args.precision == "fp32":
        return
    if get_device(args).type == "cuda":
        is_supported = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_supported = torch.cpu._is_avx512_bf16_supported()
    if not is_supported:
        hardware = "a CPU with AVX512-BF16, or an NVIDIA GPU since Ampere"
        raise InputError(f"--precision bf16 needs {hardware}: emulation is slower than fp32.")


def validate_memory(args: Args) -> None:
    required_gb = estimate_memory_gb(args)
    available_gb = psutil.virtual_memory().available / 1e9
    if required_gb > available_gb:
        raise InputError(
            f"this run needs {required_gb:.1f} GB of memory and {available_gb:.1f} GB is free. "
            "Lower --buffer-size (7 KB each), --batch-size (0.7 MB) or --num-envs (10 MB)."
        )


def estimate_memory_gb(args: Args) -> float:
    replay_gb = min(args.buffer_size, args.total_timesteps) * 7.1e-6
    activations_gb = args.batch_size * 7e-4
    emulators_gb = args.num_envs * 0.01
    return 0.4 + replay_gb + activations_gb + emulators_gb


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


# ---- Entry point ----


def evaluate_file(path: Path, args: Args) -> list[float]:
    if args.eval_episodes == 0:
        raise InputError("--eval-episodes must be at least 1 with --evaluate.")
    validate_ranges(args)
    args = convert_types(args)
    validate_precision(args)
    return evaluate(load_model(Path(path), args), args, args.run_dir or Path(path).parent)


def parse_args(argv: list[str] | None) -> Args:
    """Parse the flags. With --resume or --evaluate, what was saved replaces the defaults."""
    args = convert_types(tyro.cli(Args, args=argv))
    defaults = Args()
    if args.resume:
        defaults = convert_types(Args(**read_checkpoint(args.resume)["settings"]))
    elif args.evaluate:
        defaults = read_model_args(args.evaluate, defaults)
    return convert_types(tyro.cli(Args, args=argv, default=defaults))


def main(argv: list[str] | None = None) -> None:
    # TensorBoard passes its thread's errors, such as a full disk, to this thread. Report them once.
    threading.excepthook = lambda _: None
    try:
        args = parse_args(argv)
        if args.evaluate and not args.resume:
            evaluate_file(args.evaluate, args)
        else:
            train(args)
    except (InputError, OSError, FloatingPointError, torch.OutOfMemoryError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()  # in a notebook, replace this line with train(Args(env_id="EnduroNoFrameskip-v4"))
