"""Settings for short studies, and helpers to run them."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import sweep
from support import ROOT, make_test_argv

STUDY_DIR = Path("my study's $HOME #1")  # a shell or sbatch would misread this
STUDY_SETTINGS = dict(total_timesteps=4000, train_frequency=500, end_e=1, study_dir=STUDY_DIR)


def get_run_dir(name, seed=1):
    return STUDY_DIR / f"BreakoutNoFrameskip-v4__{name}__{seed}"


def make_sweep_argv(*arguments, **overrides):
    return [*make_test_argv(**STUDY_SETTINGS | overrides), *arguments]


def make_sweep_command(argv):
    return [sys.executable, ROOT / "tools/sweep.py", *argv]


@contextmanager
def start_sweep(argv):
    command = make_sweep_command(argv)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def get_failure_message(argv):
    with pytest.raises(SystemExit) as error:
        sweep.main(argv)
    assert isinstance(error.value.code, str)  # which gives exit status 1
    return error.value.code


def is_training(run_dir):
    return any(run_dir.glob("events.*"))


def has_replay(run_dir):
    return any(run_dir.glob("replay-*.bin"))


def count_starts(run_dir):
    return (run_dir / "output.log").read_text().count("from step")


def write_variant(path):
    """Write a copy of the single-stream script with a new flag, --huber-delta."""
    replacements = {
        "    gamma: float": "    huber_delta: float = 1.0\n    gamma: float",
        "mse_loss(q, y)": "huber_loss(q, y, delta=args.huber_delta)",
    }
    source = (ROOT / "ddqn_atari.py").read_text("utf-8")
    for old, new in replacements.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(source, "utf-8")
    return path
