"""Time the training scripts beside Stable-Baselines3's DQN. Run nothing else meanwhile.

    python tools/benchmark.py

Each timing is a fresh process at epsilon = 0.01, and covers only steps taken while learning.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import cpuinfo
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parent.parent
# Copied before the import below, which sets a variable that the peer must not inherit.
ENVIRONMENT = dict(os.environ)
sys.path.insert(0, str(ROOT))
from ddqn_atari import Args, InputError, validate_args  # noqa: E402

LEARNING_STARTS = 1000
TIMING_STARTS = 2000  # the first updates load kernels and allocate memory
SB3_SCRIPT = "tools/benchmark_sb3.py"
CLASSIC = dict(
    num_envs=1, batch_size=32, train_frequency=4, target_network_frequency=1000, learning_rate=1e-4
)
DEFAULTS = {name: getattr(Args, name) for name in CLASSIC}
CASES: dict[str, tuple[str, dict]] = {
    "SB3, classic recipe": (SB3_SCRIPT, CLASSIC),
    "Single stream, classic recipe": ("ddqn_atari.py", CLASSIC),
    "SB3, our defaults": (SB3_SCRIPT, DEFAULTS),
    "Single stream, our defaults": ("ddqn_atari.py", DEFAULTS),
    "Dueling, our defaults": ("dueling_ddqn_atari.py", DEFAULTS),
}
COMPARISONS = [
    ("Same work", "Single stream, classic recipe", "SB3, classic recipe"),
    ("Same work", "Single stream, our defaults", "SB3, our defaults"),
    ("Fewer samples a step", "Single stream, our defaults", "SB3, classic recipe"),
    ("Fewer samples a step", "Dueling, our defaults", "SB3, classic recipe"),
]
if torch.cuda.is_available():
    GRAPH_CASE = "Dueling, our defaults, --cuda-graphs"
    CASES[GRAPH_CASE] = ("dueling_ddqn_atari.py", DEFAULTS | dict(cuda_graphs=True))
    COMPARISONS.append(("Fewer samples a step", GRAPH_CASE, "SB3, classic recipe"))


def format_flag(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    return flag if value is True else f"{flag}={value}"


def read_speed(run_dir: str) -> float:
    """Steps per second over the logged intervals after TIMING_STARTS."""
    points = EventAccumulator(run_dir).Reload().Scalars("charts/SPS")
    points = [point for point in points if point.step >= TIMING_STARTS]
    seconds = sum((end.step - start.step) / end.value for start, end in itertools.pairwise(points))
    return (points[-1].step - points[0].step) / seconds


def measure_speed(
    script: str, hyperparameters: dict, env_id: str, updates: int, precision: str
) -> float:
    with tempfile.TemporaryDirectory() as run_dir:
        settings = hyperparameters | dict(
            env_id=env_id,
            run_dir=run_dir,
            total_timesteps=TIMING_STARTS + (updates + 1) * hyperparameters["train_frequency"],
            learning_starts=LEARNING_STARTS,
            start_e=0.01,
            end_e=0.01,
        )
        if script != SB3_SCRIPT:
            settings |= dict(eval_episodes=0, precision=precision)
        flags = [format_flag(name, value) for name, value in settings.items()]
        command = [sys.executable, str(ROOT / script), *flags]
        result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(f"Error: {script} failed:\n{result.stderr}")
        return read_speed(run_dir)


def format_median_range(values: list[float], digits: int) -> str:
    median = statistics.median(values)
    return f"{median:.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_hardware() -> None:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{cpuinfo.get_cpu_info()['brand_raw']}, {torch.get_num_threads()} threads, {gpu}")
    packages = "torch", "stable-baselines3", "gymnasium", "ale-py"
    print(", ".join(f"{name} {version(name)}" for name in packages))


def print_tables(speeds: dict[str, list[float]]) -> None:
    print("\n| Program | Steps/s, median (range) |\n|---|---|")
    for name, values in speeds.items():
        print(f"| {name} | {format_median_range(values, 0)} |")
    print("\n| Comparison | Ours | Peer | Ratio in a round, median (range) |\n|---|---|---|---|")
    for kind, ours, peer in COMPARISONS:
        ratios = [a / b for a, b in zip(speeds[ours], speeds[peer], strict=True)]
        print(f"| {kind} | {ours} | {peer} | {format_median_range(ratios, 2)} |")


def main(
    env_id: str = Args.env_id,
    rounds: int = 2,
    updates: int = 1500,
    precision: Literal["fp32", "bf16"] = "fp32",
) -> None:
    """Print steps per second and their ratios as Markdown.

    Args:
        env_id: an id that skips no frames, as SB3's wrappers require
        rounds: how often each case is timed
        updates: gradient steps in each timing; subnormal floats slow Adam only after about 1,000
        precision: of our scripts; SB3 always runs in float32
    """
    if rounds < 1 or updates < 1:
        sys.exit("Error: --rounds and --updates must be at least 1.")
    if "NoFrameskip" not in env_id:
        sys.exit("Error: SB3 needs an --env-id like PongNoFrameskip-v4.")
    try:
        validate_args(Args(env_id))
    except InputError as error:
        sys.exit(f"Error: {error}")
    print_hardware()
    speeds: dict[str, list[float]] = {name: [] for name in CASES}
    for round_index in range(rounds):
        # The order alternates, so that a machine that slows down favours neither side.
        for name in reversed(CASES) if round_index % 2 else CASES:
            speed = measure_speed(*CASES[name], env_id, updates, precision)
            speeds[name].append(speed)
            print(f"Round {round_index + 1}: {name}: {speed:.0f} steps/s", file=sys.stderr)
    print_tables(speeds)


if __name__ == "__main__":
    tyro.cli(main)
