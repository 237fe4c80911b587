"""Plot predicted Q-values beside the returns that followed (van Hasselt et al. 2016, figure 3).

    python plots/overestimation.py runs/dqn runs/double --out overestimation.png

Each RUN_DIR needs the model-STEP.pt files that --snapshot-frequency writes, with either script's
network. Every snapshot plays --steps steps in each of 16 environments, at epsilon = 0.01. The
figure compares the mean of max Q over those states with the mean return that followed them.

Returns are those that the agent learns: clipped, discounted, and within one life. Play continues
until each life ends or its discount is below 0.001, so that no return is cut short. The standard
error is over environments, not over training seeds.
"""

import argparse
import io
import itertools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from ddqn_atari import Args, get_device, make_env
from plots.playback import load_either_model
from plots.plot_curves import assign_styles, build_label, read_run, write_atomically

# isort: split
import gymnasium as gym
import matplotlib as mpl
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from torch import nn

ENV_COUNT = 16
EPSILON = 0.01
NEGLIGIBLE_DISCOUNT = 0.001  # rewards that are discounted below this are left out of a return


@dataclass
class Curve:
    """One run's measurements. Both arrays are (snapshots, ENV_COUNT): a mean over states."""

    label: str
    steps: list[int]
    predictions: np.ndarray
    returns: np.ndarray


def compute_returns(rewards: np.ndarray, is_episode_end: np.ndarray, gamma: float) -> np.ndarray:
    """G_t = r_t + gamma * G_t+1 within each episode, for arrays of shape (steps, envs)."""
    returns = np.zeros(rewards.shape)
    next_return = np.zeros(rewards.shape[1])
    for t in reversed(range(len(rewards))):
        returns[t] = rewards[t] + gamma * ~is_episode_end[t] * next_return
        next_return = returns[t]
    return returns


@torch.no_grad()
def measure_values(
    network: nn.Module, envs: list[gym.Env], gamma: float, step_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each environment's mean max_a Q(s, a) and mean return, over its first step_count states.

    Play continues past step_count, because cutting the last returns short would look like
    overestimation.
    """
    rng = np.random.default_rng(seed)
    device = next(network.parameters()).device
    obs = np.stack([env.reset(seed=int(rng.integers(2**31)))[0] for env in envs])
    is_active = np.ones(len(envs), bool)
    history = []
    for t in itertools.count():
        discount = gamma ** max(t - step_count + 1, 0)  # as seen from the last measured state
        if discount < NEGLIGIBLE_DISCOUNT or not is_active.any():
            break
        prediction = np.zeros(len(envs))
        reward = np.zeros(len(envs))
        is_episode_end = np.zeros(len(envs), bool)
        q_values = network(torch.as_tensor(obs[is_active], device=device)).cpu().numpy()
        for i, q in zip(np.flatnonzero(is_active), q_values, strict=True):
            action = rng.integers(len(q)) if rng.random() < EPSILON else q.argmax()
            prediction[i] = q.max()
            obs[i], reward[i], terminated, truncated, _ = envs[i].step(action)
            if terminated or truncated:
                is_episode_end[i] = True
                is_active[i] = t + 1 < step_count
                obs[i], _ = envs[i].reset()
        history.append((prediction, reward, is_episode_end))
    predictions, rewards, episode_ends = map(np.array, zip(*history, strict=True))
    returns = compute_returns(rewards, episode_ends, gamma)
    return predictions[:step_count].mean(axis=0), returns[:step_count].mean(axis=0)


def find_snapshots(run_dir: Path) -> dict[int, Path]:
    """Return {step: path}, in order of step."""
    matches = (re.fullmatch(r"model-(\d+)\.pt", path.name) for path in run_dir.glob("model-*.pt"))
    snapshots = {int(match[1]): run_dir / match[0] for match in matches if match}
    if not snapshots:
        raise ValueError(f"{run_dir} has no model-STEP.pt. Train with --snapshot-frequency.")
    return dict(sorted(snapshots.items()))


def measure_run(run_dir: Path, settings: dict, label: str, step_count: int, seed: int) -> Curve:
    snapshots = find_snapshots(run_dir)
    measurements = []
    for step, path in snapshots.items():
        network, env_id = load_either_model(path, settings["env_id"])
        network.to(get_device(Args()))
        envs = [make_env(env_id) for _ in range(ENV_COUNT)]
        prediction, actual = measure_values(
            network, envs, float(settings["gamma"]), step_count, seed
        )
        measurements.append((prediction, actual))
        gap = prediction - actual
        print(
            f"{label}, step {step:,}: "
            f"predicted {prediction.mean():.2f}, return {actual.mean():.2f}, "
            f"difference {gap.mean():+.2f} +/- {compute_standard_error(gap):.2f}",
            flush=True,
        )
    predictions, returns = map(np.array, zip(*measurements, strict=True))
    return Curve(label, list(snapshots), predictions, returns)


def compute_standard_error(values: np.ndarray) -> np.ndarray:
    """Over the last axis: the environments, which are independent. Successive states are not."""
    return values.std(axis=-1, ddof=1) / np.sqrt(values.shape[-1])


@mpl.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
def plot_overestimation(curves: list[Curve], env_id: str) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    value_axes, gap_axes = figure.subplots(1, 2)
    styles = assign_styles(curve.label for curve in curves)
    for curve in curves:
        _, colour = styles[curve.label]
        predictions = curve.predictions.mean(axis=1)
        returns = curve.returns.mean(axis=1)
        value_axes.plot(curve.steps, predictions, "o-", c=colour, label=f"{curve.label}: predicted")
        value_axes.plot(curve.steps, returns, "x--", c=colour, label=f"{curve.label}: return")
        errors = compute_standard_error(curve.predictions - curve.returns)
        gap_axes.errorbar(curve.steps, predictions - returns, errors, c=colour, fmt="o-", capsize=3)
    gap_axes.axhline(0, color="grey", linewidth=1)
    value_axes.set(title=env_id, ylabel="Max Q and discounted return")
    gap_axes.set(title="Overestimation", ylabel="Predicted − return, ± standard error")
    for axes in value_axes, gap_axes:
        axes.set(xlabel="Agent steps", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    return figure


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.register("type", Path, lambda text: Path(os.path.expanduser(text)))
    add = parser.add_argument
    add("run_dirs", nargs="+", type=Path, metavar="RUN_DIR", help="runs of one environment")
    add(
        "--steps", type=int, default=1000, help=f"in each of {ENV_COUNT} environments (%(default)s)"
    )
    add("--seed", type=int, default=1, help="of the games played (%(default)s)")
    add("--out", type=Path, default=Path("overestimation.png"), help="(%(default)s)")
    args = parser.parse_args(argv)
    if not 1 <= args.steps <= 20_000:  # a game is truncated at 27,000 steps
        parser.error("--steps must be from 1 to 20,000")
    if args.seed < 0:
        parser.error("--seed must be at least 0")
    if args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--out must end in .png, .pdf or .svg")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    try:
        for run_dir in args.run_dirs:  # before minutes of play
            find_snapshots(run_dir)
        all_settings = [read_run(run_dir)[0] for run_dir in args.run_dirs]
        env_ids = sorted({settings["env_id"] for settings in all_settings})
        if len(env_ids) > 1:
            raise ValueError(f"the runs must share one env_id, not {' and '.join(env_ids)}.")
        args.out.parent.mkdir(parents=True, exist_ok=True)
        labels = [build_label(settings, all_settings) for settings in all_settings]
        curves = []
        for run_dir, settings, label in zip(args.run_dirs, all_settings, labels, strict=True):
            unique_label = f"{label}, seed {settings['seed']}" if labels.count(label) > 1 else label
            curves.append(measure_run(run_dir, settings, unique_label, args.steps, args.seed))
        image = io.BytesIO()
        plot_overestimation(curves, env_ids[0]).savefig(image, format=args.out.suffix[1:], dpi=150)
        write_atomically(args.out, image.getvalue())
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
