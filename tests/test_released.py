"""Today's scripts beside those of the released commits: the same weights, and the same files."""

import subprocess
from pathlib import Path

import pytest
from support import (
    ROOT,
    have_same_weights,
    import_file,
    load_file,
    make_stub_args,
    make_test_args,
    read_scalars,
    train_until_interrupt,
)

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


def import_release(commit, script):
    command = ["git", "-C", ROOT, "show", f"{commit}:{script.__name__}.py"]
    result = subprocess.run(command, capture_output=True)
    if result.returncode != 0:
        pytest.skip(f"needs a git clone that includes commit {commit}")
    path = Path(f"{script.__name__}.py").resolve()
    path.write_bytes(result.stdout)
    return import_file(path, "released_script")


@pytest.fixture(params=[pytest.param("95f4fb2", marks=pytest.mark.slow), "ce658d0"])
def released_script(request, script):
    return import_release(request.param, script)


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


@pytest.mark.slow
def test_a_finished_released_run_is_evaluated_and_extended(script, released_script, capsys):
    released_script.train(make_test_args(released_script, run_dir="run"))
    script.main(["--evaluate", "run/model.pt", "--eval-episodes=1", "--env-id", script.Args.env_id])
    assert "Game 1:" in capsys.readouterr().out
    script.main(["--resume", "run", "--total-timesteps", "280"])
    assert load_file("run")["optimizer"]["state"][0]["step"] == 6


@pytest.mark.slow
def test_bf16_gives_the_released_weights(script, monkeypatch):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)
    released_script = import_release("ce658d0", script)
    settings = dict(precision="bf16", total_timesteps=120)
    released_script.train(make_stub_args(released_script, run_dir="released", **settings))
    script.train(make_stub_args(script, run_dir="current", **settings))
    assert have_same_weights("released", "current")
