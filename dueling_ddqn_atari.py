"""Dueling Double DQN on Atari, in one file.

A network maps four frames to Q(s, a), the expected return of action a in state s. It learns from
replayed transitions with the Double DQN target (van Hasselt et al. 2016): the online network
selects the next action, and the target network evaluates it. The dueling network (Wang et al.
2016) splits Q into a state value and action advantages, so that every update trains the value,
whichever action was taken.

    python dueling_ddqn_atari.py --env-id EnduroNoFrameskip-v4 --run-dir runs/enduro
    python dueling_ddqn_atari.py --resume runs/enduro

Part 1 is the algorithm, and works when pasted alone. Part 2 adds logs, checkpoints and evaluation.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6", "gymnasium>=1.1,<2", "ale-py>=0.12.1", "stable-baselines3>=2.6", "numpy>=2.0",
#     "opencv-python-headless>=4.11", "tyro>=1.0", "pydantic>=2.10", "tensorboard>=2.21",
#     "tqdm>=4.66", "psutil>=5.9", "filelock>=3.30", "imageio>=2.34", "imageio-ffmpeg>=0.5",
# ]
# ///

import copy
import io
import json
import os
import re
import shlex
import signal
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any, Literal

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle torch threads yield to the emulators

import ale_py
import filelock
import gymnasium as gym
import numpy as np
import psutil
import pydantic
import torch
import tyro
from stable_baselines3.common import atari_wrappers
from torch import Tensor, nn, optim
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT_PATH = Path(__file__) if "__file__" in globals() else None  # a notebook cell has no file


@dataclass
class Args:
    """Train an agent on Atari. A step is one action (four frames), summed over all environments."""

    # The experiment
    env_id: str = "BreakoutNoFrameskip-v4"  # or EnduroNoFrameskip-v4, ALE/Pong-v5, and so on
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
    learning_starts: int = 40_000  # steps before the first update
    train_frequency: int = 32  # steps between updates
    target_network_frequency: int = 2_000  # steps between target network updates
    tau: float = 1.0  # how far the target network moves toward the online one; 1 is a copy
    start_e: float = 1.0  # epsilon, the probability of a random action, at step 0
    end_e: float = 0.01  # epsilon at the end of its decay
    # fraction of the run over which epsilon decays; None is 240,000 steps, or half a shorter run
    exploration_fraction: float | None = None

    # Saving, tracking and evaluation (Part 2)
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
    cuda_graphs: bool = False  # Part 2: faster on a GPU, but skips update_network's Python
    torch_deterministic: bool = True  # on a GPU, use only deterministic convolutions
    precision: Literal["fp32", "bf16"] = "fp32"  # Part 2: of hidden layers; bf16 can be faster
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

    def compute_streams(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Return V(s), (batch, 1), and A(s, a), (batch, num_actions)."""
        pixels = obs.clone(memory_format=torch.channels_last).float().div_(255)  # from 0 to 1
        features = self.trunk(pixels)  # (batch, 3136)
        return self.value(features), self.advantage(features)

    def forward(self, obs: Tensor) -> Tensor:
        value, advantage = self.compute_streams(obs)
        # Q(s, a) = V(s) + A(s, a) - mean_a' A(s, a'), or max_a' in place of the mean.
        # Without the baseline, any constant could move from V to A and leave Q the same.
        if self.aggregation == "mean":
            baseline = advantage.mean(dim=1, keepdim=True)  # (batch, 1)
        else:
            baseline = advantage.amax(dim=1, keepdim=True)
        return value + advantage - baseline


def make_network(args: Args, num_actions: int) -> QNetwork:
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
    online: nn.Module, target: nn.Module, optimizer: optim.Optimizer, batch: tuple, args: Args
) -> dict[str, Tensor]:
    """Take one gradient step on the loss (y - Q_online(s, a))^2, and return metrics to log."""
    obs, action, reward, terminated, next_obs = batch
    discount = args.gamma * (1 - terminated.float())  # a terminal state has no future return
    selector = online if args.double else target  # in plain DQN the target network also selects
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


def compute_epsilon(start: float, end: float, duration: float, step: int) -> float:
    """Decay linearly from start to end over duration steps, then stay at end."""
    return end if step >= duration else start + (end - start) * step / duration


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

    def __init__(self, size: int, num_envs: int = 1) -> None:
        self.num_envs = num_envs
        self.row_count = (size + num_envs - 1) // num_envs + 4  # plus 3 rows before and 1 after
        self.write_count = 0  # rows ever written; row t is stored at index t % row_count
        shape = (self.row_count, num_envs)
        self.frames = np.zeros((*shape, 84, 84), np.uint8)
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
        assert obs.dtype == self.frames.dtype, f"obs must be {self.frames.dtype}, not {obs.dtype}"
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
        assert first_row < end_row, "sample() needs a replay buffer that holds at least 2 steps"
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
        return self.frames[rows[:, None] - lags, envs[:, None]]  # a negative row wraps around

    def get_saved_arrays(self) -> list[np.ndarray]:
        """The views that a stopped run saves, and that a resumed run reads back into."""
        arrays: list = [self.frames, self.history_length, self.actions, self.rewards]
        arrays += [self.terminated, self.truncated]
        return [array[: self.write_count] for array in arrays]


def make_env(env_id: str, frame_wrapper: Callable = gym.Wrapper) -> gym.Env:
    """Atari with uint8 observations (4, 84, 84), clipped rewards, and one episode per life."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no start-up banner
    # Some ids skip frames themselves; with frameskip=1 a step is four frames under every id.
    env = gym.make(env_id, frameskip=1, obs_type="grayscale", render_mode="rgb_array")
    env = frame_wrapper(env)  # by default no change; a video recorder would see every frame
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


class Bookkeeping(gym.Wrapper):
    """Reports finished games as info["games"] = [(score, length)]."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        # Scores are collected here, not in step(), because the inner wrappers step during reset().
        obs, _ = self.env.reset(**kwargs)
        scores = self.get_wrapper_attr("return_queue")
        lengths = self.get_wrapper_attr("length_queue")
        games = [(float(scores.popleft()), lengths.popleft()) for _ in range(len(scores))]
        return obs, {"games": games} if games else {}


class InProcessEnvs(gym.vector.SyncVectorEnv):
    """Gives the synchronous vector environment the two-phase step of the asynchronous one."""

    def step_async(self, actions: list[int]) -> None:
        self.step_result = self.step(np.array(actions))

    def step_wait(self) -> tuple:
        return self.step_result


def make_envs(args: Args, wrapper: Callable = gym.Wrapper) -> Any:
    factories = [lambda: wrapper(make_env(args.env_id))] * args.num_envs
    if args.async_envs:  # forked workers share one copy of torch
        return gym.vector.AsyncVectorEnv(factories, context="fork", autoreset_mode="SameStep")
    return InProcessEnvs(factories, autoreset_mode="SameStep")  # a reset takes no extra step


class TrainingState:
    """Everything that changes during a run."""

    def __init__(self, args: Args, envs: Any) -> None:
        torch.set_flush_denormal(True)  # Adam's averages decay into subnormals, which slow a CPU
        torch.backends.cudnn.deterministic = args.torch_deterministic
        torch.manual_seed(args.seed)
        self.rng = np.random.default_rng(args.seed)
        self.device = get_device(args)
        self.envs = envs
        self.obs, _ = envs.reset(seed=self.rng.integers(2**31, size=args.num_envs).tolist())
        self.online = make_network(args, int(envs.single_action_space.n)).to(self.device)
        self.target = copy.deepcopy(self.online)
        weights = self.online.parameters()
        self.optimizer = optim.Adam(weights, args.learning_rate, eps=1e-5, fused=True)
        self.replay = ReplayBuffer(min(args.buffer_size, args.total_timesteps), args.num_envs)
        self.step = 0
        self.warmup_steps = max(args.learning_starts, 3 * args.num_envs)  # 2 rows must be stored
        self.next_learning_step = self.warmup_steps + 1
        self.exploration_steps = get_exploration_fraction(args) * args.total_timesteps
        self.scores: list[float] = []  # of every finished game


def get_device(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def get_exploration_fraction(args: Args) -> float:
    if args.exploration_fraction is None:
        return min(240_000 / args.total_timesteps, 0.5)
    return args.exploration_fraction


def run_training_loop(
    args: Args, state: TrainingState, update: Callable | None = None
) -> Iterator[tuple[list, dict]]:
    """Act, learn and store. Yield the finished games, as (step, score, length), and the metrics."""
    update = update or update_network  # a caller may pass a faster equivalent
    num_actions = state.envs.single_action_space.n
    losses: dict[str, Tensor] = {}

    while state.step < args.total_timesteps:
        # Act. With async_envs, the emulators take their step while this process learns.
        epsilon = compute_epsilon(args.start_e, args.end_e, state.exploration_steps, state.step)
        actions = epsilon_greedy(state.online, state.obs, num_actions, epsilon, state.rng)
        state.envs.step_async(actions.tolist())
        state.step += args.num_envs

        # Learn, once the warm-up is over. Counting single steps keeps both periods exact.
        for step in range(state.next_learning_step, min(state.step, args.total_timesteps) + 1):
            if step % args.train_frequency == 0:
                batch = state.replay.sample(args.batch_size, state.rng, state.device)
                losses = update(state.online, state.target, state.optimizer, batch, args)
            if step % args.target_network_frequency == 0:
                update_target_network(state.online, state.target, args.tau)
            state.next_learning_step = step + 1

        # Store. Where an episode ended, next_obs is already the start of the next one.
        next_obs, rewards, terminated, truncated, info = state.envs.step_wait()
        state.replay.add(state.obs, actions, rewards, terminated, truncated)
        state.obs = next_obs

        games = []  # each environment has its own step number, and its finished games or None
        for step, entry in enumerate(info.get("games", []), state.step - args.num_envs + 1):
            games += [(step, score, length) for score, length in entry or []]
        state.scores += [score for _, score, _ in games]
        yield games, {"charts/epsilon": epsilon, **losses}


# ==== Part 2: a run. It drives run_training_loop, and logs, saves and stops between its steps. ====


def train(args: Args) -> QNetwork:
    """Start or resume a run, evaluate the result, and return the online network."""
    args = validate_args(args)
    required_gb = estimate_memory_gb(args)
    has_memory = required_gb < psutil.virtual_memory().available / 1e9
    require(has_memory, f"this run needs {required_gb:.1f} GB of free memory. Lower --buffer-size.")
    with open_run_dir(args) as run_dir, ExitStack() as stack:
        with open_envs(args) as envs:
            state = TrainingState(args, envs)
            if args.precision == "bf16":
                enable_bf16(state.device, state.online, state.target)
            if args.resume:
                load_checkpoint(run_dir, args, state)
            save_checkpoint(run_dir, args, state, with_replay=False)  # any logged run can resume
            logger = stack.enter_context(Logger(run_dir, args, state))
            if state.replay.write_count == 0 and 0 < state.step < args.total_timesteps:
                refill_replay(args, state)
                logger.log_scalar("charts/replay_refill", 1, state.step)
                logger.bar.unpause()  # keeps the refill out of charts/SPS
            update = GraphedUpdate() if args.cuda_graphs and state.device.type == "cuda" else None
            # Ctrl-C takes effect at the end of this block, once the run is saved.
            with defer_stop_signals() as stop_signals, logger.bar:
                for games, metrics in run_training_loop(args, state, update):
                    logger.log_step(games, metrics)
                    if is_period_elapsed(args, state.step, args.snapshot_frequency):
                        save_model(run_dir / f"model-{state.step}.pt", args, state)
                    if is_period_elapsed(args, state.step, args.checkpoint_frequency):
                        save_checkpoint(run_dir, args, state, with_replay=False)
                    if stop_signals:
                        break
                save_checkpoint(run_dir, args, state, with_replay=state.step < args.total_timesteps)
        for step, score in enumerate(evaluate(state.online, args, run_dir), state.step + 1):
            logger.log_scalar("eval/episodic_return", score, step)
    return state.online


def is_period_elapsed(args: Args, step: int, period: int) -> bool:
    """Whether the last num_envs steps included a multiple of period. A period of 0 means never."""
    return period > 0 and step % period < args.num_envs


def evaluate(network: nn.Module, args: Args, output_directory: Path = Path()) -> list[float]:
    """Play args.eval_episodes whole games at epsilon = 0.01, 16 at a time. Return their scores."""
    network.eval()  # matters to an edited network with dropout or noise
    rng = np.random.default_rng(args.seed)
    scores: dict[int, float] = {}
    for first_game in range(0, args.eval_episodes, 16):
        games = range(first_game, min(first_game + 16, args.eval_episodes))
        print(f"Evaluating on {args.env_id}: games {games[0] + 1} to {games[-1] + 1}", flush=True)
        envs = {i: make_env(args.env_id) for i in games}
        if args.capture_video and 0 in games:
            envs[0] = make_env(args.env_id, lambda env: VideoRecorder(env, output_directory))
        num_actions = gym.spaces.flatdim(envs[first_game].action_space)
        obs = {i: envs[i].reset(seed=int(rng.integers(2**31)))[0] for i in games}
        while active := [i for i in games if i not in scores]:
            batch = np.stack([obs[i] for i in active])
            actions = epsilon_greedy(network, batch, num_actions, 0.01, rng)
            for i, action in zip(active, actions, strict=True):
                obs[i], _, terminated, truncated, info = envs[i].step(action)
                if terminated or truncated:
                    obs[i], info = envs[i].reset()  # the next life, or the end of the game
                if "games" in info:
                    scores[i], _ = info["games"][0]
                    print(f"Game {i + 1}: {scores[i]:g}", flush=True)
    values = [scores[i] for i in sorted(scores)]
    if len(values) > 1:
        standard_error = np.std(values, ddof=1) / len(values) ** 0.5
        print(f"Mean and standard error: {np.mean(values):.1f} +/- {standard_error:.1f}")
    return values


class VideoRecorder(gym.Wrapper):
    """Streams every frame of the first game to a video file, at four times the screen's size."""

    def __init__(self, env: gym.Env, output_directory: Path) -> None:
        import imageio.v2 as imageio

        super().__init__(env)
        path = output_directory.resolve() / "videos" / f"evaluation-{time.time_ns() // 1000}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Recording game 1 to {path}")
        options = ["-vf", "scale=4*iw:4*ih:flags=neighbor", "-preset", "ultrafast"]
        self.writer = imageio.get_writer(path, fps=60, macro_block_size=1, output_params=options)
        self.open_reader = partial(imageio.get_reader, path)

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not self.writer.closed:
            with defer_stop_signals():  # imageio kills the encoder if a write is interrupted
                self.writer.append_data(np.asarray(self.render()))
            if terminated or truncated:
                self.writer.close()
                self.open_reader().close()  # detects a failed write, which imageio would ignore
        return obs, reward, terminated, truncated, info


@contextmanager
def open_envs(args: Args) -> Iterator[Any]:
    with ExitStack() as stack:
        with defer_stop_signals():  # workers inherit the handlers, and so outlive Ctrl-C
            envs = make_envs(args, GameState)
            stack.callback(setattr, envs, "closed", True)  # close() would block on a dead worker
            for worker in getattr(envs, "processes", []):
                stack.callback(worker.kill)
        try:
            yield envs
        except (EOFError, ConnectionError) as error:
            raise OSError("an emulator process died. Use --resume to continue.") from error


def enable_bf16(device: torch.device, *networks: nn.Module) -> None:
    """Run the hidden layers in bfloat16. Weights and outputs stay float32."""
    if device.type == "cuda":
        is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_fast = torch.cpu._is_avx512_bf16_supported()
    require(is_fast, "--precision bf16 needs a CPU with AVX512-BF16, or a GPU since Ampere.")
    modules = list(nn.ModuleList(networks).modules())
    hidden = [layer for m in modules if isinstance(m, nn.Sequential) for layer in list(m)[:-1]]
    for layer in modules:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.forward = partial(run_layer, layer, layer in hidden)  # type: ignore


def run_layer(layer: nn.Module, use_bf16: bool, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=use_bf16, cache_enabled=False):
        return type(layer).forward(layer, x if use_bf16 else x.float())


class GraphedUpdate:
    """Replays update_network as a CUDA graph: one launch in place of a hundred small kernels."""

    def __init__(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.call_count = 0
        self.captured_values: Any = None

    def __call__(self, online: Any, target: Any, optimizer: Any, batch: tuple, args: Args) -> dict:
        # A replay runs no Python, so it is valid only while these values are those of the capture.
        learning_rates = [group["lr"] for group in optimizer.param_groups]
        python_values = (copy.copy(args), learning_rates, [tensor.shape for tensor in batch])
        self.call_count += 1
        if self.call_count == 4:  # the first calls allocate Adam's state and cuDNN's workspaces
            self.captured_values = python_values
            self.batch = tuple(tensor.clone() for tensor in batch)
            for group in optimizer.param_groups:
                group["capturable"] = True
            with torch.cuda.graph(self.graph):
                self.losses = update_network(online, target, optimizer, self.batch, args)
            for group in optimizer.param_groups:
                group["capturable"] = False
        if python_values != self.captured_values:
            return update_network(online, target, optimizer, batch, args)
        for graph_input, tensor in zip(self.batch, batch, strict=True):
            graph_input.copy_(tensor)
        self.graph.replay()
        return self.losses


class Logger(ExitStack):
    """Writes to TensorBoard and W&B, and shows the progress. Its `with` block closes the logs."""

    # Read on import, before any later edit. Its hash keeps the plot from averaging different code.
    SOURCE = SCRIPT_PATH.read_text("utf-8") if SCRIPT_PATH else ""

    def __init__(self, run_dir: Path, args: Args, state: TrainingState) -> None:
        super().__init__()
        self.args = args
        self.state = state
        settings = get_settings(args) | {"script_hash": f"{zlib.crc32(self.SOURCE.encode()):08x}"}
        if args.track:
            import wandb

            names = args.wandb_entity, args.wandb_project_name
            self.wandb = self.enter_context(wandb.init(*names, name=run_dir.name, config=settings))
        # purge_step hides what a killed run logged after its last checkpoint.
        self.writer = self.enter_context(SummaryWriter(str(run_dir), purge_step=state.step + 1))
        rows = "".join(f"\n|{name}|{value}|" for name, value in settings.items())
        self.writer.add_text("hyperparameters", "|param|value|\n|-|-|" + rows)

        if state.warmup_steps >= args.total_timesteps:
            print("The run ends within --learning-starts: no learning will happen.")
        if "Enduro" in args.env_id and not any(state.scores):
            print("Enduro's score stays 0 for about 400,000 steps, until epsilon is low.")
        self.bar = tqdm(
            total=args.total_timesteps,
            initial=state.step,
            bar_format="step {n:,}{postfix}, {rate_noinv_fmt}, {remaining} left",
            unit=" steps",
            file=sys.stderr if sys.stderr.isatty() else io.StringIO(),  # a log file gets lines
            mininterval=0,
            miniters=1,
            smoothing=1,  # the rate since the previous update
        )

    def log_scalar(self, tag: str, value: Any, step: int) -> None:
        self.writer.add_scalar(tag, value, step)
        self.writer.flush()  # so that the log is never behind a checkpoint
        if self.args.track:
            self.wandb.log({tag: value, "global_step": step}, step=step)

    def log_step(self, games: list, metrics: dict[str, Any]) -> None:
        for step, score, length in games:
            self.log_scalar("charts/episodic_return", score, step)
            self.log_scalar("charts/episodic_length", length, step)
        step = self.state.step
        is_last = step >= self.args.total_timesteps
        if is_last or is_period_elapsed(self.args, step, 1_000):
            scores = self.state.scores
            mean_score = f"{np.mean(scores[-100:]):.1f}" if scores else "-"
            status = f"{len(scores)} games, score {mean_score}, eps {metrics['charts/epsilon']:.2f}"
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update(min(step, self.bar.total) - self.bar.n)
            for tag, value in {"charts/SPS": self.bar.format_dict["rate"] or 0, **metrics}.items():
                self.log_scalar(tag, value, step)
        if not sys.stderr.isatty() and (is_last or is_period_elapsed(self.args, step, 10_000)):
            with suppress(OSError):  # a closed pipe must not prevent the checkpoint
                print(self.bar, flush=True)


class GameState(gym.Wrapper):
    """Saves and restores a game in progress."""

    WRAPPER_COUNTERS = ("lives", "was_real_done", "episode_returns", "episode_lengths")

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


def save_checkpoint(run_dir: Path, args: Args, state: TrainingState, with_replay: bool) -> None:
    """Write checkpoint.pt and model.pt. with_replay adds the replay buffer, up to 3.5 GB."""
    is_finite = all(weight.isfinite().all() for weight in state.online.parameters())
    require(is_finite, f"the weights are NaN at step {state.step:,}. The last checkpoint was kept.")
    replay_path = run_dir / f"replay-{state.step}.bin"
    has_replay = with_replay or replay_path.exists()  # it exists at the start of a resumed run
    checkpoint = {
        "format": 1,
        "settings": get_settings(args),
        "online": state.online.state_dict(),
        "target": state.target.state_dict(),
        "optimizer": state.optimizer.state_dict(),
        "rng": state.rng.bit_generator.state,
        "torch_rng": torch.get_rng_state(),  # for an edited network with dropout or noise
        "cuda_rng": torch.cuda.get_rng_state() if state.device.type == "cuda" else None,
        "envs": state.envs.get_attr("game_state"),
        "step": state.step,
        "next_learning_step": state.next_learning_step,
        "exploration_steps": state.exploration_steps,
        "scores": state.scores,
        "replay_count": state.replay.write_count,
        "replay_checksum": compute_checksum(state.replay) if has_replay else None,
    }
    write_atomically(run_dir / "checkpoint.pt", checkpoint)
    if args.save_model:
        save_model(run_dir / "model.pt", args, state)
    for path in run_dir.iterdir():
        if re.fullmatch(r"replay-\d+\.bin(\.partial)?", path.name) and path != replay_path:
            path.unlink()
    if with_replay:  # last, so that a full disk cannot cost the weights
        write_atomically(replay_path, state.replay.get_saved_arrays())
        with suppress(OSError):  # Ctrl-C may have closed the pipe
            tqdm.write(f"Stopped. Use --resume {shlex.quote(str(run_dir))}", sys.stderr)


def load_checkpoint(run_dir: Path, args: Args, state: TrainingState) -> None:
    """Restore state in place. The keys that are read with get() are optional in format 1."""
    checkpoint = read_checkpoint(run_dir)
    metadata = read_model_metadata(run_dir / "model.pt")
    probe_q = metadata.get("probe_q") if metadata.get("step") == checkpoint["step"] else None
    restore_network(run_dir, checkpoint["online"], args, probe_q)  # refuses another network
    state.online.load_state_dict(checkpoint["online"])
    state.target.load_state_dict(checkpoint["target"])
    state.optimizer.load_state_dict(checkpoint["optimizer"])
    state.rng.bit_generator.state = checkpoint["rng"]
    torch.set_rng_state(checkpoint.get("torch_rng", torch.get_rng_state()))
    if state.device.type == "cuda" and checkpoint.get("cuda_rng") is not None:
        torch.cuda.set_rng_state(checkpoint["cuda_rng"])
    state.envs.set_attr("game_state", checkpoint["envs"])
    state.obs = np.array(state.envs.get_attr("obs_queue"))
    state.step = checkpoint["step"]
    next_learning_step = max(state.step, checkpoint.get("learning_starts", 0)) + 1
    state.next_learning_step = checkpoint.get("next_learning_step", next_learning_step)
    state.exploration_steps = checkpoint["exploration_steps"]  # extending a run does not change it
    state.scores = checkpoint["scores"]
    if (path := run_dir / f"replay-{state.step}.bin").exists():  # a crashed run has none
        state.replay.write_count = checkpoint["replay_count"]
        arrays = state.replay.get_saved_arrays()
        with path.open("rb") as file:  # in place: a copy would double the memory
            is_complete = all(file.readinto(array.data) == array.nbytes for array in arrays)
        is_intact = checkpoint.get("replay_checksum") in (None, compute_checksum(state.replay))
        require(is_complete and is_intact, f"{path} is corrupt. Delete it, and resume again.")


def compute_checksum(replay: ReplayBuffer) -> int:
    return reduce(lambda crc, array: zlib.crc32(array.data, crc), replay.get_saved_arrays(), 0)


def refill_replay(args: Args, state: TrainingState) -> None:
    """Play the warm-up again, with the saved policy. These steps are neither counted nor logged."""
    step_count = min(state.warmup_steps, state.step)
    tqdm.write(f"Refilling the replay buffer with {step_count:,} steps.")
    epsilon = compute_epsilon(args.start_e, args.end_e, state.exploration_steps, state.step)
    warmup_args = replace(args, total_timesteps=step_count, start_e=epsilon, end_e=epsilon)
    warmup_state = copy.copy(state)  # shares the replay buffer and the environments
    warmup_state.step = 0
    warmup_state.next_learning_step = step_count + 1  # never reached
    warmup_state.scores = []
    game_states = state.envs.get_attr("game_state")
    for _ in run_training_loop(warmup_args, warmup_state):
        pass
    state.envs.set_attr("game_state", game_states)
    row = (state.replay.write_count - 1) % state.replay.row_count
    state.replay.truncated[row] = ~state.replay.terminated[row]  # the next row is another game


def get_settings(args: Args) -> dict[str, Any]:
    """The fields of args that a run saves and logs, as JSON types."""
    unsaved_names = {"run_dir", "resume", "evaluate", "async_envs"}
    return pydantic.TypeAdapter(Args).dump_python(args, mode="json", exclude=unsaved_names)


def save_model(path: Path, args: Args, state: TrainingState) -> None:
    """Write the online network's state_dict, and beside it the settings needed to use it."""
    weights = {name: value.cpu().contiguous() for name, value in state.online.state_dict().items()}
    _, probe_q = restore_network(path, weights, args, expected_q=None)
    require(probe_q.isfinite().all(), f"the Q-values are NaN at step {state.step:,}.")
    metadata = get_settings(args) | {"step": state.step, "probe_q": probe_q.tolist()}
    write_atomically(path, weights)
    write_atomically(path.with_suffix(".json"), [json.dumps(metadata).encode()])


def load_model(path: Path | str, args: Args | None = None) -> QNetwork:
    """Load a model in evaluation mode, on the CPU. Its .json file overrides args."""
    path = Path(path).expanduser()
    weights = read_torch_file(path)
    metadata = read_model_metadata(path)
    args = replace_fields(args or Args(env_id=""), metadata)
    require(args.env_id, f"{path} has no .json file to name its environment. Pass --env-id.")
    return restore_network(path, weights, args, metadata.get("probe_q"))[0]


def restore_network(path: Path, weights: dict, args: Args, expected_q: list | None) -> tuple:
    """Return the network, and the Q-values of one fixed observation, which identify it."""
    obs_shape, num_actions = get_env_dimensions(args.env_id)
    probe = torch.arange(np.prod(obs_shape)).reshape(1, *obs_shape) % 251
    with torch.random.fork_rng(devices=[]), torch.no_grad():  # keeps the caller's random state
        torch.default_generator.manual_seed(0)
        network = make_network(args, num_actions).eval()
        try:
            network.load_state_dict(weights)
        except RuntimeError:
            raise InputError(f"{path} has the network of another script or environment.") from None
        q = network(probe.byte())[0]
    # The tolerance admits another CPU's rounding, and weights converted to half precision.
    is_match = not expected_q or torch.dist(q, torch.tensor(expected_q)) <= 0.01 * q.norm()
    require(is_match, f"{path} does not match its .json file, or was trained with another network.")
    return network, q


def read_model_metadata(model_path: Path) -> dict[str, Any]:
    path = model_path.with_suffix(".json")
    metadata = json.loads(path.read_bytes()) if path.exists() else {}
    return {name: value for name, value in metadata.items() if value is not None}


def read_checkpoint(run_dir: Path) -> dict[str, Any]:
    checkpoint = read_torch_file(run_dir / "checkpoint.pt")
    require(checkpoint.get("format") == 1, f"{run_dir} does not hold a checkpoint of format 1.")
    return checkpoint


def read_torch_file(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"there is no file {path}.")
    # torch.load verifies no checksum, and a bad file raises many types of error.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    raise InputError(f"{path} is corrupt, or was not saved by this script.")


def write_atomically(path: Path, content: dict[str, Any] | list[Any]) -> None:
    """Save a dict with torch, or a list of raw buffers. A crash leaves the old file intact."""
    if isinstance(content, dict):
        buffer = io.BytesIO()  # given a file, torch.save reports a full disk as a RuntimeError
        torch.save(content, buffer)
        content = [buffer.getbuffer()]
    temporary_path = path.with_name(path.name + ".partial")
    try:
        with temporary_path.open("wb") as file:
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_run_dir(args: Args) -> Iterator[Path]:
    """Create and lock the run's directory. A new run must overwrite nothing."""
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}"
    run_dir = args.resume or args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name))
    run_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(run_dir / ".lock", 0, fallback_to_soft=False))
        except OSError as error:  # any error but a timeout means a file system without locks
            require(not isinstance(error, filelock.Timeout), f"another run holds {run_dir}/.lock.")
        pattern = r"checkpoint\.pt|model(-\d+)?\.(pt|json)|replay-\d+\.bin|events\.out\..*"
        paths = [path for path in run_dir.iterdir() if re.fullmatch(pattern, path.name)]
        if paths and not args.resume:
            # Only the same run may start again, and only if it crashed before saving any progress.
            is_empty = run_dir / "checkpoint.pt" in paths and read_checkpoint(run_dir)["step"] == 0
            require(is_empty, f"{min(paths)} exists. Use --resume, or another --run-dir.")
            validate_resume(run_dir, args)
        sticky = gym.spec(args.env_id).kwargs.get("repeat_action_probability", 0)
        print(f"{args.env_id} (sticky actions: {sticky:.0%}) on {get_device(args)} in {run_dir}")
        yield run_dir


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
    if signal.SIGINT in received:
        raise KeyboardInterrupt
    if received:
        sys.exit(128 + received[0])  # the shell's exit status for a signal


class InputError(ValueError):
    """A bad flag or file. main() prints the message without a traceback."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise InputError(message)


INTEGER_MINIMUMS = {
    "seed": 0, "learning_starts": 0, "snapshot_frequency": 0, "eval_episodes": 0,
    "total_timesteps": 1, "num_envs": 1, "batch_size": 1, "train_frequency": 1,
    "target_network_frequency": 1, "checkpoint_frequency": 1,
}  # fmt: skip
UNIT_INTERVAL_FIELDS = ("gamma", "learning_rate", "tau", "start_e", "end_e", "exploration_fraction")
CHANGEABLE_ON_RESUME = (
    "total_timesteps", "checkpoint_frequency", "save_model", "snapshot_frequency", "eval_episodes",
    "capture_video", "track", "wandb_project_name", "wandb_entity", "cuda", "cuda_graphs",
    "torch_deterministic", "precision",
)  # fmt: skip


def validate_args(args: Args) -> Args:
    """Reject bad input before anything is written. Return a copy with its defaults resolved."""
    args = replace_fields(args, {})
    limits = {name: (minimum, 2**62) for name, minimum in INTEGER_MINIMUMS.items()}
    limits |= dict.fromkeys(UNIT_INTERVAL_FIELDS, (0, 1))
    limits["buffer_size"] = (2 * args.num_envs, 2**62)
    for name, (minimum, maximum) in limits.items():
        if (value := getattr(args, name)) is not None:
            flag = "--" + name.replace("_", "-")
            require(value >= minimum, f"{flag} must be at least {minimum}, not {value}.")
            require(value <= maximum, f"{flag} must be at most {maximum}, not {value}.")
    get_env_dimensions(args.env_id)
    require(not args.evaluate, "--evaluate cannot be combined with training or --resume.")
    if args.resume:
        require(not args.run_dir, "--resume cannot be combined with --run-dir.")
        return validate_resume(args.resume, args)
    return replace(args, exploration_fraction=get_exploration_fraction(args))


def replace_fields(args: Args, values: dict[str, Any]) -> Args:
    """Apply the values that are fields of Args. Convert types: a notebook passes 1e6 or "~/run"."""
    args = pydantic.TypeAdapter(Args).validate_python(asdict(args) | values)
    for name, value in vars(args).items():
        if isinstance(value, Path):
            setattr(args, name, value.expanduser())
    return args


def validate_resume(run_dir: Path, args: Args) -> Args:
    """Compare args with the saved run. A field that the run lacks keeps its value in args."""
    checkpoint = read_checkpoint(run_dir)
    if args.exploration_fraction is None:
        args = replace(args, exploration_fraction=checkpoint["settings"]["exploration_fraction"])
    settings = get_settings(args)
    for name, value in checkpoint["settings"].items():
        flag = "--" + name.replace("_", "-")
        require(name in settings, f"{run_dir} was trained with {flag}, which this script lacks.")
        is_allowed = name in CHANGEABLE_ON_RESUME or settings[name] == value
        require(is_allowed, f"{flag} cannot change from {value} to {settings[name]} in {run_dir}.")
    has_steps = args.total_timesteps > checkpoint["step"] - args.num_envs
    require(has_steps, f"--total-timesteps is below the run's {checkpoint['step']:,} steps.")
    return args


@cache
def get_env_dimensions(env_id: str) -> tuple[Any, int]:
    """Return the shape of an observation and the number of actions."""
    try:
        assert "game" in gym.spec(env_id).kwargs, "Not an Atari environment."
        env = make_env(env_id)
    except (gym.error.Error, AssertionError) as error:  # the wrappers' assertions have no message
        cause = str(error) or "It lacks the usual NOOP and FIRE actions."
        raise InputError(f"--env-id {env_id}: {cause} Ids look like PongNoFrameskip-v4.") from None
    return env.observation_space.shape, gym.spaces.flatdim(env.action_space)


def estimate_memory_gb(args: Args) -> float:
    transition_count = min(args.buffer_size, args.total_timesteps)
    return 0.4 + transition_count * 7.1e-6 + args.batch_size * 7e-4 + args.num_envs * 0.01


def select_env_id(model_path: Path, env_id: str) -> str:
    """Return env_id, which must be an id of the model's environment. "" means the model's id."""
    model_env_id = read_model_metadata(model_path).get("env_id", env_id)
    env_id = env_id or model_env_id
    get_env_dimensions(env_id)  # validates the id
    is_same = gym.spec(env_id).kwargs.get("game") == gym.spec(model_env_id).kwargs.get("game")
    require(is_same, f"{model_path} was trained on {model_env_id}, but --env-id is {env_id}.")
    return env_id


def evaluate_file(path: Path, args: Args) -> list[float]:
    network = load_model(path, args).to(get_device(args))
    args = validate_args(replace(args, env_id=select_env_id(path, args.env_id), evaluate=None))
    if args.precision == "bf16":
        enable_bf16(get_device(args), network)
    return evaluate(network, args, args.run_dir or path.parent)


def main(argv: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # an orderly exit stops the workers
    try:
        args = replace_fields(tyro.cli(Args, args=argv), {})
        if args.resume:  # parse again, with the run's settings as the defaults
            defaults = replace_fields(Args(), read_checkpoint(args.resume)["settings"])
            train(tyro.cli(Args, args=argv, default=defaults))
        elif args.evaluate:  # without --env-id, the model names its environment
            evaluate_file(args.evaluate, tyro.cli(Args, args=argv, default=Args(env_id="")))
        else:
            train(args)
    except (InputError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()  # in a notebook, replace this line with train(Args(env_id="EnduroNoFrameskip-v4"))
