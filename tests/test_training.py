import json
import multiprocessing
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from plot_support import load_runs
from stub_envs import CUE_ID
from support import (
    count_updates,
    have_same_weights,
    load_file,
    make_stub_args,
    make_test_args,
    make_test_argv,
    read_scalars,
    run_until_crash,
)

import dueling_ddqn_atari

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="worker processes need Linux")


@pytest.mark.parametrize("num_envs", [1, 3, 8, 13])
def test_the_update_schedule_does_not_depend_on_num_envs(agent, monkeypatch, num_envs):
    """With an update that adds 1 to a weight, the target network shows when it was copied."""
    target_values = []

    def increment_bias(online, target, *_):
        target_values.append(target.value[-1].bias.item())
        online.value[-1].bias.data += 1
        return {}

    monkeypatch.setattr(agent, "update_network", increment_bias)
    settings = dict(total_timesteps=101, train_frequency=5, target_network_frequency=7)
    agent.train(make_stub_args(agent, num_envs=num_envs, **settings))

    update_steps = range(45, 102, 5)
    last_copy_steps = [(step - 1) // 7 * 7 for step in update_steps]
    expected = [sum(step <= copy_step for step in update_steps) for copy_step in last_copy_steps]
    assert target_values == expected


@pytest.mark.parametrize("tau", [1, 0.25])
def test_the_target_network_moves_by_tau(agent, tau):
    agent.train(make_stub_args(agent, run_dir="start", total_timesteps=2))
    agent.train(make_stub_args(agent, run_dir="run", total_timesteps=80, tau=tau))
    initial = load_file("start")["online"]["trunk.0.weight"]
    online = load_file("run")["online"]["trunk.0.weight"]
    target = load_file("run")["target"]["trunk.0.weight"]
    assert not torch.allclose(initial, online, atol=1e-5)
    assert torch.allclose(target, initial + tau * (online - initial), atol=1e-7)


def test_epsilon_decays_from_step_zero(agent):
    settings = dict(
        total_timesteps=4000, num_envs=4, train_frequency=4000, exploration_fraction=0.75
    )
    agent.train(make_stub_args(agent, run_dir="run", end_e=0.7, start_e=1, **settings))
    steps, epsilons = zip(*read_scalars("run", "charts/epsilon"), strict=True)
    assert steps == (1000, 2000, 3000, 4000)
    assert epsilons == pytest.approx([0.9, 0.8, 0.7, 0.7], abs=1e-3)


def test_epsilon_does_not_rise_when_a_run_is_extended(agent):
    agent.train(make_stub_args(agent, run_dir="run", total_timesteps=100, end_e=0.5))
    agent.main(["--resume", "run", "--total-timesteps", "1000"])
    assert load_file("run")["exploration_steps"] == 50
    assert read_scalars("run", "charts/epsilon") == [(100, 0.5), (1000, 0.5)]


@pytest.mark.parametrize(
    "total_timesteps, override, expected_steps",
    [
        (200_000, None, 100_000),
        (1_000_000, None, 240_000),
        (6_000_000, None, 240_000),
        (200_000, 0.1, 20_000),
    ],
)
def test_the_default_exploration_outlasts_the_warm_up(
    agent, total_timesteps, override, expected_steps
):
    args = agent.Args(total_timesteps=total_timesteps, exploration_fraction=override)
    args = agent.validate_args(args)
    assert args.exploration_fraction * total_timesteps == expected_steps


def test_a_seed_gives_one_result(agent):
    for run_dir, seed in ("first", 1), ("second", 1), ("other", 2):
        agent.train(make_stub_args(agent, run_dir=run_dir, seed=seed))
    assert have_same_weights("first", "second")
    assert not have_same_weights("first", "other")


@linux_only
def test_worker_processes_do_not_change_the_result(agent):
    settings = dict(total_timesteps=600, end_e=0.9)
    agent.train(make_test_args(agent, run_dir="sync", async_envs=False, **settings))
    agent.train(make_test_args(agent, run_dir="async", async_envs=True, **settings))
    assert have_same_weights("sync", "async")
    scores = read_scalars("sync", "charts/episodic_return")
    assert scores and scores == read_scalars("async", "charts/episodic_return")
    assert load_file("sync")["envs"] == load_file("async")["envs"]


def test_a_short_run_logs_every_tag_in_its_own_directory(agent, capsys):
    for _ in range(2):
        agent.train(make_stub_args(agent, exp_name="../my run", total_timesteps=81))
    run_dir, _ = Path("runs").glob(f"{CUE_ID}__..-my-run__1__*")
    for tag in "charts/SPS", "charts/epsilon", "losses/td_loss", "losses/q_values":
        assert read_scalars(run_dir, tag)[-1][0] == 82
    assert read_scalars(run_dir, "charts/SPS")[-1][1] > 0
    output = capsys.readouterr()
    assert f"step 81, {len(load_file(run_dir)['scores'])} games, score 0." in output.out
    assert "\r" not in output.out + output.err


def test_a_run_within_its_warm_up_warns_and_allocates_only_what_it_uses(agent, capsys):
    # A buffer of this size would need 7,000 TB.
    args = make_stub_args(agent, total_timesteps=30, buffer_size=10**12, save_model=False)
    agent.train(args)
    (run_dir,) = Path("runs").iterdir()
    assert load_file(run_dir)["step"] == 30
    assert count_updates(run_dir) == 0
    assert "no learning will happen" in capsys.readouterr().out
    assert not list(run_dir.glob("model*"))


@pytest.mark.parametrize(
    "settings",
    [
        dict(learning_starts=0, train_frequency=1, buffer_size=2, num_envs=1, total_timesteps=10),
        dict(exploration_fraction=0, gamma=0, tau=0, seed=0, end_e=0, batch_size=1),
        dict(double=False, aggregation="max"),
    ],
)
def test_boundary_values_train(agent, settings):
    agent.train(make_stub_args(agent, run_dir="run", **settings))
    assert np.isfinite(read_scalars("run", "losses/td_loss")[-1][1])


def test_snapshots_hold_the_weights_of_their_step(agent):
    settings = dict(exploration_fraction=0, aggregation="max", seed=3)
    agent.train(make_stub_args(agent, run_dir="run", snapshot_frequency=80, **settings))
    agent.train(make_stub_args(agent, run_dir="short", total_timesteps=160, **settings))
    assert {path.stem for path in Path("run").glob("model*")} == {"model", "model-80", "model-160"}
    assert not list(Path("short").glob("model-*"))
    shutil.copy("run/model-160.pt", "run/model.pt")
    assert have_same_weights("run", "short")
    metadata = json.loads(Path("run/model-160.json").read_text())
    assert metadata.items() >= dict(env_id=CUE_ID, aggregation="max", step=160, seed=3).items()


@linux_only
@pytest.mark.slow
def test_a_process_pool_trains_without_worker_processes():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(dueling_ddqn_atari.main, [make_test_argv(run_dir="run")])
    assert load_file("run")["step"] == 200


def test_wandb_is_needed_only_for_tracking(agent, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match="wandb"):
        agent.train(make_stub_args(agent, run_dir="run", track=True))
    agent.train(make_stub_args(agent, run_dir="run"))
    assert load_file("run")["step"] == 200


def test_a_run_that_crashed_before_saving_any_progress_starts_again(agent):
    argv = make_test_argv(env_id=CUE_ID, run_dir="run")
    run_until_crash(agent, argv, iteration=30)
    with pytest.raises(SystemExit, match="--seed cannot change"):
        agent.main([*argv, "--seed", "2"])
    agent.main(argv)
    assert load_file("run")["step"] == 200
    (games,) = load_runs("run").values()
    assert [score for _, score in games] == load_file("run")["scores"]


@pytest.mark.parametrize("run_dir", ["", "."])
def test_a_run_touches_only_its_own_files(agent, run_dir):
    foreign_paths = [Path(name) for name in ("replay-600.bin.bak", "replay-a.bin", "other.pt")]
    for path in [*foreign_paths, Path("model.json")]:
        path.write_text("foreign")
    argv = make_test_argv(env_id=CUE_ID, run_dir=run_dir)
    with pytest.raises(SystemExit, match="model.json exists"):
        agent.main(argv)
    assert Path("model.json").read_text() == "foreign"

    Path("model.json").unlink()
    agent.main(argv)
    assert load_file(".")["step"] == 200
    assert all(path.read_text() == "foreign" for path in foreign_paths)
