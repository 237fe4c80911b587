"""The CSV export, and the baselines' files: TensorBoard's download and SB3's monitor.csv."""

from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from plot_support import EXPORT_HEADER, get_legends, load_runs, write_log
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from support import ROOT

from plots import plot_curves
from plots.curves.reading import read_games

SEMICOLON_HEADER = EXPORT_HEADER.replace(",", ";")
DOWNLOAD = "Wall time,Step,Value\r\n1700000000.123,1000,1.125\r\n1700000009.5,2000,2.5e-05\r\n"


def step_randomly(envs, episode_count):
    """Return the (agent step, return) of each episode, with steps counted as SB3 counts them."""
    rng = np.random.default_rng(0)
    envs.reset()
    step = 0
    episodes = []
    while len(episodes) < episode_count:
        *_, infos = envs.step(rng.integers(envs.action_space.n, size=envs.num_envs))
        step += envs.num_envs
        episodes += [(step, info["episode"]["r"]) for info in infos if "episode" in info]
    envs.close()
    return sorted(episodes)


def write_monitor_file(path, env_id="Pong"):
    writer = ResultsWriter(path, header={"t_start": 0, "env_id": env_id})
    writer.write_row({"r": 1, "l": 10, "t": 0.1})
    writer.close()


@pytest.mark.parametrize("path", sorted(ROOT.glob("plots/data/*.csv")), ids=lambda path: path.name)
def test_a_published_export_is_written_again_unchanged(path):
    plot_curves.main([str(path), "--csv", "games.csv"])
    assert Path("games.csv").read_text() == path.read_text()


@pytest.mark.parametrize("name", ["ddqn_atari", "=1+1", "'a", '_a|b,  "$\\c$"', "NA", "größe"])
def test_the_export_reads_back_and_names_stay_text(name):
    returns = [-21, 0.125, 1.125, 123.375, 1e-5, 1_234_567, 2.0**40]
    write_log("runs/a", list(enumerate(returns, 6_000_001)), exp_name=name, seed=-1)
    plot_curves.main(["runs", "--csv", "games.csv"])
    expected = read_games([Path("runs")])
    pd.testing.assert_frame_equal(read_games([Path("games.csv")]), expected, rtol=1e-9, atol=0)
    text = Path("games.csv").read_text("utf-8")
    assert text.startswith(EXPORT_HEADER)
    assert ",=" not in text


def test_an_export_of_another_tag_is_not_read_as_scores(capsys):
    write_log("runs/a", [(1, 1)], {"charts/SPS": [(5, 900)]})
    plot_curves.main(["runs", "--csv", "games.csv"])
    plot_curves.main(["runs", "--tag", "charts/SPS", "--csv", "speed.csv"])
    (run,) = load_runs("speed.csv", "games.csv", tag="charts/SPS")
    assert run.points == [(5, 900)]
    assert "games.csv: it has no charts/SPS" in capsys.readouterr().err
    with pytest.raises(ValueError, match="must name the columns"):
        load_runs("speed.csv")


def test_a_run_is_plotted_beside_a_directory_of_exports_and_not_averaged_into_them():
    Path("data").mkdir()
    Path("data/games.csv").write_text(EXPORT_HEADER + "Pong,Double DQN,7,1,1\n")
    write_log("runs/a", [(1, 1)])
    assert get_legends(load_runs("runs", "data")) == {
        "Pong": ["Double DQN, 1 seed", "Double DQN [run directory], 1 seed"]
    }


def test_a_study_is_not_plotted_twice_because_of_its_own_outputs(capsys):
    write_log("runs/a", [(1, 1)])
    plot_curves.main(["runs", "--csv", "runs/games.csv", "--table", "runs/table.csv"])
    assert len(load_runs("runs")) == 1
    assert "games.csv, an export beside the logs" in capsys.readouterr().err
    assert len(load_runs("runs", "runs/games.csv")) == 2


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{SEMICOLON_HEADER}Pong;A b;1;10;0,125\r\nPong;A b;1;1.000.000;1.234,5\r\n;;;;\r\n",
        'Return,step,seed,algorithm,env_id,note\n1234.50,1000000,1,"A b",Pong,x\n\n'
        ".125, 10,1,A\xa0b ,Pong,\n",
        f'{EXPORT_HEADER}Pong,A b,1E+00,10.0,1.25E-01,\nPong,A b,1,"1,000,000","1,234.5",,\n',
        f"{EXPORT_HEADER}Pong,A b,1,10,0.125\nPong,A b,1,1 000 000,1234.5".replace(",", "\t"),
    ],
)
def test_an_export_that_a_spreadsheet_saved_again(text, capsys):
    Path("games.csv").write_bytes(text.encode())
    assert read_games([Path("games.csv")]).to_numpy().tolist() == [
        ["Pong", "A b", 1, 10, 0.125],
        ["Pong", "A b", 1, 1_000_000, 1234.5],
    ]
    assert capsys.readouterr().err == ""


def test_a_unicode_minus_sign_is_read():
    Path("games.csv").write_text(SEMICOLON_HEADER + "Pong;A;1;10;\N{MINUS SIGN}20,5\n", "utf-8")
    assert load_runs("games.csv")[0].points == [(10, -20.5)]


def test_a_step_that_may_have_been_rounded_is_read_with_a_warning(capsys):
    Path("games.csv").write_text(EXPORT_HEADER + "Pong,A,1,1.23E+06,3\n")
    assert load_runs("games.csv")[0].points == [(1_230_000, 3)]
    assert "1.23E+06 may have been rounded" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text, cause",
    [
        (SEMICOLON_HEADER + "Pong;A;1;10.000;3\n", "row 2: step is '10.000': .* 10 or 10000"),
        (SEMICOLON_HEADER + "Pong;A;1;10;1.234\n", "row 2: return is '1.234': .* 1.234 or 1234"),
        (EXPORT_HEADER + 'Pong,A,1,10,"1,234"\n', "row 2: return is '1,234'"),
        (EXPORT_HEADER + "Pong,A,1.5,10,1\n", "row 2: seed is '1.5': expected an integer"),
        (EXPORT_HEADER + "Pong,A,1,10,#REF!\n", "row 2: return is '#REF!': expected a number"),
        (EXPORT_HEADER + "Pong,A,1,1,1\n\nPong,,1,10,3\n", "row 4: algorithm"),
        (EXPORT_HEADER + "Pong,A,1,1\n", "row 2: return is ''"),
        (EXPORT_HEADER + "Enduro,DQN,1,1000,1,377\n", "row 2: expected 5 fields, found 6"),
        (EXPORT_HEADER, "no finished game"),
        (EXPORT_HEADER + "Pong,größe,1,1,1\n", "not a UTF-8 CSV"),
        ("a,b\n1,2\n", "must name the columns"),
        ("", "must name the columns"),
        ('#{"env_id": \nr,l,t\n', "row 1: expected #{"),
        ('#{"env_id": "Pong"}\nr,l,t\n1,x,1\n', "row 3: l is 'x'"),
    ],
)
def test_an_invalid_or_ambiguous_file_is_rejected(text, cause):
    Path("games.csv").write_text(text, encoding="latin-1")
    with pytest.raises(SystemExit, match=cause):
        plot_curves.main(["games.csv"])
    assert not Path("curves.png").exists()


@pytest.mark.parametrize(
    "name, expected",
    [
        ("Qbert-v4__dqn_atari__2__1700000000.csv", ("Qbert-v4", "CleanRL DQN", 2)),
        ("run-ALE_Pong-v5__my_dqn__3__17-tag-charts_return.csv", ("ALE/Pong-v5", "my_dqn", 3)),
        ("baseline_seed4.csv", ("Unknown game", "baseline", 4)),
        ("lr_0.001.csv", ("Unknown game", "lr_0.001", 0)),
    ],
)
def test_a_tensorboard_download_is_identified_by_its_name(name, expected):
    Path(name).write_bytes(DOWNLOAD.encode())
    (run,) = load_runs(name)
    assert (run.env_id, run.label, run.seed) == expected
    assert run.points == [(1000, 1.125), (2000, 2.5e-5)]


def test_a_file_without_a_game_joins_the_only_panel_unless_env_id_is_given(capsys):
    Path("baseline.csv").write_bytes(DOWNLOAD.encode())
    write_log("runs/a", [(1, 1)])
    assert list(get_legends(load_runs("runs", "baseline.csv"))) == ["Pong"]
    assert "baseline.csv records no game: plotting it under Pong" in capsys.readouterr().err
    assert list(get_legends(load_runs("runs", "baseline.csv", env_id="Qbert"))) == ["Pong", "Qbert"]


@pytest.mark.parametrize("path", ["sb3", "sb3/1.monitor.csv"])
def test_the_monitor_files_of_a_vector_environment_are_one_run(path):
    expected = step_randomly(make_vec_env("CartPole-v1", 3, seed=0, monitor_dir="sb3"), 12)
    (run,) = load_runs(path)
    assert (run.env_id, run.label) == ("CartPole-v1", "SB3 sb3")
    assert run.points == expected


def test_a_vec_monitor_file_counts_the_steps_of_all_environments():
    envs = VecMonitor(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2), "sb3/monitor.csv")
    episodes = step_randomly(envs, 6)
    (run,) = load_runs("sb3", env_id="CartPole-v1")
    assert run.env_id == "CartPole-v1"
    assert len(run.points) == len(episodes)
    assert run.points[-1][0] == sum(score for _, score in episodes)  # CartPole pays 1 per step


def test_monitor_frames_become_agent_steps_under_a_no_frameskip_id():
    gym.register_envs(ale_py)
    envs = make_atari_env("BreakoutNoFrameskip-v4", 2, seed=0, monitor_dir="sb3")
    expected = step_randomly(envs, 4)
    (run,) = load_runs("sb3")
    assert sorted(score for _, score in run.points) == sorted(score for _, score in expected)
    # Monitor also counts the no-op and FIRE frames that the wrappers play during a reset.
    assert 1 <= run.points[-1][0] / expected[-1][0] < 1.2


def test_monitor_runs_are_averaged_only_if_their_names_differ_in_the_seed_alone(capsys):
    for prefix in "dqn_seed1/0", "dqn_seed2/0", "dqn_seed2/eval", "lr_1/0", "lr_2/0":
        write_monitor_file(f"runs/{prefix}")
    Monitor(gym.make("CartPole-v1"), "runs/no_episodes").close()
    assert get_legends(load_runs()) == {
        "Pong": ["SB3 dqn, 2 seeds", "SB3 dqn/eval, 1 seed", "SB3 lr_1, 1 seed", "SB3 lr_2, 1 seed"]
    }
    assert "no_episodes.monitor.csv: it has no values" in capsys.readouterr().err


def test_numbered_monitor_files_of_different_games_are_rejected():
    write_monitor_file("runs/0", env_id="Pong")
    write_monitor_file("runs/1", env_id="Qbert")
    with pytest.raises(ValueError, match="1.monitor.csv records Qbert, but .* records Pong"):
        load_runs()
