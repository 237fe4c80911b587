"""Today's scripts beside those of the released commit: the same weights, and the same files."""

import subprocess
import types
from pathlib import Path

import pytest
from support import (
    ROOT,
    have_same_weights,
    load_file,
    make_test_args,
    read_scalars,
    train_until_interrupt,
)

RELEASED_COMMIT = "95f4fb2"
# The ring wraps, games end, epsilon decays, and neither period is a multiple of num_envs.
SETTINGS = dict(
    total_timesteps=750,
    num_envs=3,
    buffer_size=100,
    train_frequency=25,
    target_network_frequency=70,
    exploration_fraction=0.5,
    end_e=0.5,
)


@pytest.fixture
def released_script(script):
    command = ["git", "-C", ROOT, "show", f"{RELEASED_COMMIT}:{script.__name__}.py"]
    result = subprocess.run(command, capture_output=True)
    if result.returncode != 0:
        pytest.skip(f"needs a git clone that includes commit {RELEASED_COMMIT}")
    module = types.ModuleType(script.__name__)
    exec(result.stdout, vars(module))
    return module


def test_a_seed_gives_the_released_weights_and_a_released_run_resumes(script, released_script):
    """Both versions run here, so a change of random draws or loop order fails on any CPU."""
    released_script.train(make_test_args(released_script, run_dir="released", **SETTINGS))
    script.train(make_test_args(script, run_dir="current", **SETTINGS))
    assert have_same_weights("released", "current")
    scores = read_scalars("released", "charts/episodic_return")
    assert scores and scores == read_scalars("current", "charts/episodic_return")

    args = make_test_args(released_script, run_dir="resumed", **SETTINGS)
    train_until_interrupt(released_script, args, iteration=120)
    assert Path("resumed/replay-360.bin").exists()
    script.main(["--resume", "resumed"])
    assert have_same_weights("released", "resumed")
    assert load_file("resumed")["scores"] == load_file("released")["scores"]


def test_a_finished_released_run_is_evaluated_and_extended(script, released_script, capsys):
    released_script.train(make_test_args(released_script, run_dir="run"))
    script.main(["--evaluate", "run/model.pt", "--eval-episodes", "1"])
    assert "Game 1:" in capsys.readouterr().out
    script.main(["--resume", "run", "--total-timesteps", "280"])
    assert load_file("run")["optimizer"]["state"][0]["step"] == 6
