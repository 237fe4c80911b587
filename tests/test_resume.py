import errno
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    count_updates,
    have_same_weights,
    import_edited_copy,
    load_file,
    make_stub_args,
    make_test_args,
    read_scalars,
    record_calls,
    run_until_crash,
    train_until_interrupt,
)

SCORE_TAG = "charts/episodic_return"


def start_run(agent, **settings):
    """Leave a run in "run", stopped at step 2."""
    train_until_interrupt(agent, make_stub_args(agent, run_dir="run", **settings), iteration=1)


@pytest.mark.parametrize(
    "settings",
    [
        dict(buffer_size=100),  # the ring has wrapped
        dict(
            env_id="SpaceInvadersNoFrameskip-v4",
            total_timesteps=1400,
            async_envs=sys.platform == "linux",
        ),
    ],
)
def test_a_stopped_run_resumes_to_the_result_of_an_uninterrupted_run(agent, settings):
    settings = dict(total_timesteps=900, end_e=0.5, exploration_fraction=0.04) | settings
    agent.train(make_test_args(agent, run_dir="uninterrupted", **settings))
    train_until_interrupt(agent, make_test_args(agent, run_dir="resumed", **settings), 10)
    train_until_interrupt(agent, make_test_args(agent, resume="resumed", **settings), 200)
    assert [path.name for path in Path("resumed").glob("replay*")] == ["replay-420.bin"]
    agent.main(["--resume", "resumed"])
    games = read_scalars("uninterrupted", SCORE_TAG)
    assert games and games == read_scalars("resumed", SCORE_TAG)
    assert have_same_weights("uninterrupted", "resumed")
    assert not list(Path("resumed").glob("replay*"))
    assert not read_scalars("resumed", "charts/replay_refill")


def test_a_stopped_run_can_be_extended_into_a_larger_buffer(agent):
    args = make_test_args(
        agent, run_dir="uninterrupted", total_timesteps=400, exploration_fraction=0.25
    )
    agent.train(args)
    train_until_interrupt(agent, make_test_args(agent, run_dir="resumed"), 50)
    agent.train(make_test_args(agent, resume="resumed", total_timesteps=400))
    assert have_same_weights("uninterrupted", "resumed")


def test_notebook_number_types_train_and_resume(agent):
    settings = dict(total_timesteps=1e2, seed=np.int64(3), learning_rate=np.float64(1e-3))
    agent.train(make_stub_args(agent, run_dir="run", **settings))
    agent.main(["--resume", "run", "--total-timesteps", "110"])
    assert load_file("run")["step"] == 110


@pytest.mark.parametrize("total_timesteps", [5000, 6_000_000])  # the second is the default
def test_a_new_total_survives_a_crash_before_the_next_checkpoint(agent, total_timesteps):
    start_run(agent, buffer_size=100)
    for flags in ["--total-timesteps", str(total_timesteps)], []:
        run_until_crash(agent, ["--resume", "run", *flags], iteration=1)
        assert load_file("run")["settings"]["total_timesteps"] == total_timesteps
        assert Path("run/replay-2.bin").exists()


def test_crashes_cost_no_update_and_the_curve_is_monotonic(agent):
    start_run(agent, total_timesteps=1300, checkpoint_frequency=400, end_e=1)
    run_until_crash(agent, ["--resume", "run"], iteration=390)
    assert load_file("run")["step"] == 400
    assert read_scalars("run", SCORE_TAG)[-1][0] > 400  # a game that the resume must discard
    run_until_crash(agent, ["--resume", "run"], iteration=390)
    agent.main(["--resume", "run"])

    assert count_updates("run") == len(range(80, 1301, 40))
    assert [step for step, _ in read_scalars("run", "charts/replay_refill")] == [400, 800]
    games = read_scalars("run", SCORE_TAG)
    assert games == sorted(games)
    assert [score for _, score in games] == load_file("run")["scores"]


@pytest.mark.parametrize("first_total", [20, 79, 200])
def test_an_extended_run_makes_the_updates_of_an_uninterrupted_run(agent, first_total):
    agent.train(make_stub_args(agent, run_dir="run", total_timesteps=first_total))
    agent.main(["--resume", "run", "--total-timesteps", "400"])
    assert count_updates("run") == len(range(80, 401, 40))


def test_a_refill_is_cut_off_from_the_checkpoint_games_that_follow_it(agent, monkeypatch):
    agent.train(make_test_args(agent, run_dir="run", total_timesteps=100))
    saved_obs = [snapshot["obs"] for snapshot in load_file("run")["envs"]]
    calls = record_calls(monkeypatch, agent.ReplayBuffer, "add")
    agent.main(["--resume", "run", "--total-timesteps", "102"])
    replay, first_obs, *_ = calls[-1]
    # Rows 3 to 22 are the refill, and row 23 is the first step after the checkpoint.
    is_episode_end = replay.truncated | replay.terminated
    assert len(calls) == 21 and is_episode_end[22].all() and not replay.truncated[:22].any()
    assert [obs.tobytes() for obs in first_obs] == saved_obs


def test_a_stop_during_the_refill_leaves_the_run_unchanged(agent):
    start_run(agent, checkpoint_frequency=100)
    run_until_crash(agent, ["--resume", "run"], iteration=60)
    before = load_file("run")
    train_until_interrupt(agent, make_stub_args(agent, resume="run", checkpoint_frequency=100), 5)
    after = load_file("run")
    assert all(after[key] == before[key] for key in ("step", "rng", "scores", "settings"))
    assert not list(Path("run").glob("replay*"))


def test_evaluation_and_saving_settings_may_change_on_resume(agent):
    agent.train(make_test_args(agent, run_dir="run", total_timesteps=20))
    flags = "--total-timesteps 40 --checkpoint-frequency 14 --snapshot-frequency 12"
    # The refill takes 10 iterations, so the crash is at step 32.
    run_until_crash(agent, ["--resume", "run", *flags.split()], iteration=16)
    assert load_file("run")["step"] == 28
    agent.main(["--resume", "run", "--eval-episodes", "2", "--capture-video"])
    assert {path.stem for path in Path("run").glob("model-*")} == {"model-24", "model-36"}
    assert len(read_scalars("run", "eval/episodic_return")) == 2
    assert len(list(Path("run/videos").iterdir())) == 1


def test_a_copy_with_dropout_resumes_exactly_and_is_evaluated_without_it(agent):
    edited = import_edited_copy(agent, "edited", ("nn.Flatten(),", "nn.Flatten(), nn.Dropout(),"))
    network = edited.train(make_test_args(edited, run_dir="uninterrupted"))
    train_until_interrupt(edited, make_test_args(edited, run_dir="resumed"), 50)
    edited.main(["--resume", "resumed"])
    assert have_same_weights("uninterrupted", "resumed")
    assert not network.training and not edited.load_model("resumed/model.pt").training


def test_a_copy_with_new_flags_resumes_an_earlier_run(agent):
    start_run(agent)
    new_fields = """
    max_grad_norm: float = 10.0
    notes: Path = Path("a.txt")
    sizes: tuple[int, ...] = (1, 2)
    # The algorithm"""
    edited = import_edited_copy(agent, "edited", ("\n    # The algorithm", new_fields))
    edited.main(["--resume", "run", "--notes", "b.txt", "--sizes", "3", "4"])
    edited.main(["--resume", "run", "--total-timesteps", "210"])
    expected = dict(total_timesteps=210, max_grad_norm=10, notes="b.txt", sizes=[3, 4])
    assert load_file("run")["settings"].items() >= expected.items()
    assert load_file("run")["step"] == 210


def test_a_copy_without_episodic_life_trains_and_resumes(agent):
    edited = import_edited_copy(agent, "edited", ("atari_wrappers.EpisodicLifeEnv(env)", "env"))
    train_until_interrupt(edited, make_stub_args(edited, run_dir="run"), 10)
    edited.main(["--resume", "run"])
    assert load_file("run")["step"] == 200


def test_a_tilde_is_the_home_directory(agent, home_directory):
    agent.train(make_stub_args(agent, run_dir="~/run", total_timesteps=2))
    agent.main(["--resume=~/run", "--total-timesteps", "4"])
    assert load_file(home_directory / "run")["step"] == 4


@pytest.mark.parametrize("snapshot_frequency", [0, 100])
def test_non_finite_weights_stop_the_run_and_overwrite_nothing(
    agent, monkeypatch, snapshot_frequency
):
    start_run(agent, checkpoint_frequency=100, snapshot_frequency=snapshot_frequency)
    shutil.copytree("run", "before")

    def diverge(online, *_):
        online.value[-1].bias.data.fill_(torch.nan)
        return {}

    monkeypatch.setattr(agent, "update_network", diverge)
    with pytest.raises(SystemExit, match="NaN at step 100"):
        agent.main(["--resume", "run"])
    assert have_same_weights("run", "before")
    assert load_file("run")["step"] == 2
    assert not list(Path("run").glob("model-*"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_trains_and_resumes(agent, monkeypatch, error_number):
    def fail(*_):
        raise OSError(error_number, "no locks")

    monkeypatch.setattr("fcntl.flock", fail)
    start_run(agent)
    Path("run/.lock").touch()  # as a killed process leaves it
    agent.main(["--resume", "run"])
    assert load_file("run")["step"] == 200
