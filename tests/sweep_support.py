"""A stub training script, and functions that run a sweep and read its files."""

import csv
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import sweep
from support import ROOT, wait_until

STUDY_DIR = Path("my study's $HOME #1")  # a shell or sbatch would misread this
# It trains for as long as the file "hold" exists, and writes its checkpoint as JSON.
STUB_SOURCE = """
import argparse, json, os, signal, sys, time
from dataclasses import dataclass
from pathlib import Path

@dataclass
class Args:
    env_id: str = "Pong"
    seed: int = 1
    total_timesteps: int = 100
    eval_episodes: int = 10
    gamma: float = 0.99
    failing_seed: int = 0
    resume: Path | None = None

def validate_args(args):
    if args.resume and (args.resume / "checkpoint.pt").read_text() != str(args.gamma):
        raise ValueError("--gamma cannot change")
    return args

def estimate_memory_gb(args):
    return 0.001

if __name__ == "__main__":
    import fcntl

    parser = argparse.ArgumentParser()
    parser.add_argument("--run-dir", "--resume", type=Path)
    for name in ("seed", "failing-seed", "gamma"):
        parser.add_argument(f"--{name}", default=str(getattr(Args, name.replace("-", "_"))))
    args, _ = parser.parse_known_args()
    lock = open(args.run_dir / ".lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    (args.run_dir / "checkpoint.pt").write_text(args.gamma)
    with open(args.run_dir / "starts.jsonl", "a") as file:
        environment = {k: os.environ.get(k) for k in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")}
        print(json.dumps({"argv": sys.argv[1:], **environment}), file=file)
    while Path("hold").exists() and not received:
        time.sleep(0.02)
    if received:
        time.sleep(0.3)  # saving takes time, which the sweep must wait for
        (args.run_dir / "saved").touch()
        sys.exit(128 + received[0])
    if args.seed == args.failing_seed:
        sys.exit("Error: cannot write model.pt")
"""


def write_stub(path="stub.py"):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(STUB_SOURCE)
    return path


def get_run_dir(name="stub", seed=1):
    return STUDY_DIR / f"BreakoutNoFrameskip-v4__{name}__{seed}"


def make_stub_argv(flags=""):
    return ["--study-dir", str(STUDY_DIR), "--agents", "stub.py", *flags.split()]


def make_sweep_command(argv):
    return [sys.executable, str(ROOT / "tools/sweep.py"), *argv]


@contextmanager
def start_sweep(argv, **options):
    command = make_sweep_command(argv)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def hold_runs():
    """Keep stub runs from ending."""
    Path("hold").touch()
    try:
        yield
    finally:
        Path("hold").unlink()


def read_starts(run_dir):
    """Return the arguments and environment of each start of a stub run."""
    path = run_dir / "starts.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def wait_for_start(*run_dirs):
    wait_until(lambda: all(map(read_starts, run_dirs)))


def read_games_column(name):
    """Return the distinct values of a column of the study's games.csv."""
    with (STUDY_DIR / "games.csv").open(encoding="utf-8") as file:
        return {row[name] for row in csv.DictReader(file)}


def get_failure_message(argv):
    with pytest.raises(SystemExit) as error:
        sweep.main(argv)
    assert isinstance(error.value.code, str)  # which gives exit status 1
    return error.value.code
