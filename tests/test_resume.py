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
    make_test_args,
    read_scalars,
    record_calls,
    train_until_interrupt,
)

import dueling_ddqn_atari as agent
from plots.curves.reading import read_run


def crash_at_iteration(iteration, argv):
    def crash(call_number):
        if call_number == iteration:
            raise RuntimeError("injected crash")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="injected"):
        record_calls(patch, agent, "epsilon_greedy", before=crash)
        agent.main(argv)


def start_run(**settings):
    """Leave a run in "run", stopped at step 2."""
    train_until_interrupt(agent, make_test_args(agent, run_dir="run", **settings), iteration=1)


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
def test_a_stopped_run_resumes_to_the_result_of_an_unbroken_run(settings):
    settings = dict(total_timesteps=900, end_e=0.5, exploration_fraction=0.04) | settings
    agent.train(make_test_args(agent, run_dir="unbroken", **settings))
    train_until_interrupt(agent, make_test_args(agent, run_dir="resumed", **settings), 10)
    train_until_interrupt(agent, make_test_args(agent, resume="resumed", **settings), 200)
    assert [path.name for path in Path("resumed").glob("replay*")] == ["replay-420.bin"]
    agent.main(["--resume", "resumed"])
    _, games = read_run(Path("unbroken"))
    assert games and games == read_run(Path("resumed"))[1]
    assert have_same_weights("unbroken", "resumed")
    assert not list(Path("resumed").glob("replay*"))
    assert not read_scalars("resumed", "charts/replay_refill")


def test_a_stopped_run_can_be_extended_into_a_larger_buffer():
    args = make_test_args(agent, run_dir="unbroken", total_timesteps=400, exploration_fraction=0.25)
    agent.train(args)
    train_until_interrupt(agent, make_test_args(agent, run_dir="resumed"), 50)
    agent.train(make_test_args(agent, resume="resumed", total_timesteps=400))
    assert have_same_weights("unbroken", "resumed")


def test_notebook_number_types_train_and_resume():
    settings = dict(total_timesteps=1e2, seed=np.int64(3), learning_rate=np.float64(1e-3))
    agent.train(make_test_args(agent, run_dir="run", **settings))
    agent.main(["--resume", "run", "--total-timesteps", "110"])
    assert load_file("run")["step"] == 110


@pytest.mark.parametrize("total_timesteps", [5000, agent.Args.total_timesteps])
def test_a_new_total_survives_a_crash_during_start_up(monkeypatch, total_timesteps):
    start_run()
    monkeypatch.setattr(agent, "make_envs", lambda _: sys.exit("injected crash"))
    for flags in ["--total-timesteps", str(total_timesteps)], []:
        with pytest.raises(SystemExit, match="injected"):
            agent.main(["--resume", "run", *flags])
        assert load_file("run")["settings"]["total_timesteps"] == total_timesteps


def test_crashes_cost_no_update_and_the_curve_does_not_double_back():
    start_run(total_timesteps=1300, checkpoint_frequency=400, end_e=1)
    crash_at_iteration(390, ["--resume", "run", "--no-async-envs"])
    assert load_file("run")["step"] == 400
    assert read_run(Path("run"))[1][-1][0] > 400  # a game that the resume must discard
    crash_at_iteration(390, ["--resume", "run", "--no-async-envs"])
    agent.main(["--resume", "run"])

    assert count_updates("run") == len(range(80, 1301, 40))
    assert [step for step, _ in read_scalars("run", "charts/replay_refill")] == [400, 800]
    _, games = read_run(Path("run"))
    assert games == sorted(games) == read_scalars("run", "charts/episodic_return")
    assert [score for _, score in games] == load_file("run")["scores"]


@pytest.mark.parametrize("first_total", [20, 79, 200])
def test_an_extended_run_makes_the_updates_of_an_unbroken_run(first_total):
    agent.train(make_test_args(agent, run_dir="run", total_timesteps=first_total))
    agent.main(["--resume", "run", "--total-timesteps", "400"])
    assert count_updates("run") == len(range(80, 401, 40))


def test_a_refill_is_cut_off_from_the_checkpoint_games_that_follow_it(monkeypatch):
    agent.train(make_test_args(agent, run_dir="run", total_timesteps=100))
    saved_obs = [snapshot["obs"] for snapshot in load_file("run")["envs"]]
    calls = record_calls(monkeypatch, agent.ReplayBuffer, "add")
    agent.main(["--resume", "run", "--total-timesteps", "102"])
    *refill, (_, first_obs, *_) = calls
    assert [truncated.all() for *_, truncated in refill] == [False] * 19 + [True]
    assert [obs.tobytes() for obs in first_obs] == saved_obs


def test_a_stop_during_the_refill_leaves_the_run_unchanged():
    start_run(checkpoint_frequency=100)
    crash_at_iteration(60, ["--resume", "run"])
    files = {path: path.read_bytes() for path in Path("run").iterdir()}
    train_until_interrupt(agent, make_test_args(agent, resume="run", checkpoint_frequency=100), 5)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == files


def test_evaluation_and_saving_settings_may_change_on_resume():
    agent.train(make_test_args(agent, run_dir="run", total_timesteps=20))
    flags = "--eval-episodes 2 --capture-video --checkpoint-frequency 7 --snapshot-frequency 9"
    agent.main(["--resume", "run/checkpoint.pt", *flags.split()])
    assert len(read_scalars("run", "eval/episodic_return")) == 2
    assert len(list(Path("run/videos").iterdir())) == 1
    assert not read_scalars("run", "charts/replay_refill")


def test_a_copy_with_new_flags_resumes_an_earlier_run():
    start_run()
    new_fields = """
    max_grad_norm: float = 10.0
    notes: Path = Path("a.txt")
    sizes: tuple[int, ...] = (1, 2)
    # Hardware"""
    edited = import_edited_copy(agent, "edited", "\n    # Hardware", new_fields)
    edited.main(["--resume", "run", "--notes", "b.txt", "--sizes", "3", "4"])
    args = edited.parse_args(["--resume", "run"])
    assert (args.max_grad_norm, args.notes, args.sizes) == (10.0, Path("b.txt"), (3, 4))
    edited.main(["--resume", "run", "--total-timesteps", "210"])
    assert load_file("run")["step"] == 210


def test_a_copy_without_episodic_life_trains_and_resumes(capsys):
    edited = import_edited_copy(agent, "edited", "atari_wrappers.EpisodicLifeEnv(env)", "env")
    train_until_interrupt(edited, make_test_args(edited, run_dir="run"), 10)
    edited.main(["--resume", "run"])
    assert load_file("run")["step"] == 200
    assert "script has changed" not in capsys.readouterr().out
    agent.main(["--resume", "run"])
    assert "script has changed" in capsys.readouterr().out


def test_a_tilde_is_the_home_directory(monkeypatch, tmp_path):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    agent.train(make_test_args(agent, run_dir="~/run", total_timesteps=2))
    agent.main(["--resume=~/run", "--total-timesteps", "4"])
    assert load_file("home/run")["step"] == 4
    assert not Path("~").exists()


def test_non_finite_weights_stop_the_run_and_overwrite_nothing(monkeypatch):
    start_run(checkpoint_frequency=100, snapshot_frequency=100)
    shutil.copytree("run", "before")

    def diverge(online, *_):
        online.value[-1].bias.data.fill_(torch.nan)
        return {}

    monkeypatch.setattr(agent, "update_network", diverge)
    with pytest.raises(SystemExit, match="NaN or infinite at step 100"):
        agent.main(["--resume", "run"])
    assert have_same_weights("run", "before")
    assert load_file("run")["step"] == 2
    assert not list(Path("run").glob("model-*"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_trains_and_resumes(monkeypatch, error_number):
    def fail(*_):
        raise OSError(error_number, "no locks")

    monkeypatch.setattr("fcntl.flock", fail)
    start_run()
    Path("run/.lock").touch()  # as a killed process leaves it
    agent.main(["--resume", "run"])
    assert load_file("run")["step"] == 200
