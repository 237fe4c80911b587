"""The CSV export, and the baselines' files: TensorBoard's download and SB3's monitor.csv."""

from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from plot_support import EXPORT_HEADER, get_legends, load_points, load_runs, write_log
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from support import ROOT

from plots.plot_curves import POINT_COLUMNS, format_csv, main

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


def write_monitor_file(path, env_id="Pong-v4"):
    writer = ResultsWriter(path, header={"t_start": 0, "env_id": env_id})
    writer.write_row({"r": 1, "l": 40, "t": 0.1})
    writer.close()


@pytest.mark.parametrize("path", sorted(ROOT.glob("plots/data/*.csv")), ids=lambda path: path.name)
def test_a_published_export_is_written_again_unchanged(path):
    main([str(path), "--out", "curves.svg", "--csv", "games.csv"])
    assert Path("games.csv").read_text() == path.read_text()


@pytest.mark.parametrize("name", ["ddqn_atari", "=1+1", "'a", '_a|b, "$\\c$"', "NA", "größe"])
def test_the_export_reads_back_and_names_are_escaped(name):
    returns = [-21, 0.125, 1.125, 123.375, 1e-5, 1_234_567, 2.0**40]
    write_log("runs/a", list(enumerate(returns, 6_000_001)), exp_name=name, seed=-1)
    expected = load_points()[POINT_COLUMNS]
    text = format_csv(expected.rename(columns={"value": "return"}))
    assert ",=" not in text
    Path("games.csv").write_text(text, "utf-8")
    actual = load_points("games.csv")[POINT_COLUMNS]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-9, atol=0)


def test_an_export_of_another_tag_is_not_read_as_scores(capsys):
    write_log("runs/a", [(1, 1)], {"charts/SPS": [(5, 900)]})
    main(["runs", "--tag", "charts/SPS", "--out", "curves.svg", "--csv", "speed.csv"])
    assert list(load_runs("speed.csv", tag="charts/SPS").values()) == [[(5, 900)]]
    assert list(load_runs("speed.csv", "runs").values()) == [[(1, 1)]]
    assert "speed.csv: it has no charts/episodic_return" in capsys.readouterr().err


def test_seeds_of_separate_exports_are_averaged_but_not_with_a_run_directory():
    Path("data").mkdir()
    for seed in 7, 8:
        Path(f"data/{seed}.csv").write_text(f"{EXPORT_HEADER}Pong,Double DQN,{seed},1,1\n")
    write_log("runs/a", [(1, 1)])
    assert get_legends("runs", "data") == {
        "Pong": ["Double DQN, 2 seeds", "Double DQN [run directory], 1 seed"]
    }


def test_a_study_is_plotted_again_over_its_own_outputs(capsys):
    for seed in 1, 2:
        write_log(f"runs/{seed}", [(1, 1)], seed=seed)
        main(["runs", "--out=runs/curves.svg", "--csv=runs/games.csv", "--table=runs/table.csv"])
    assert "games.csv, an export beside the logs" in capsys.readouterr().err
    assert len(load_runs("runs/games.csv")) == 2
    assert len(load_runs("runs", "runs/games.csv")) == 4


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{SEMICOLON_HEADER}Pong;A b;1;10;0,125\r\nPong;A b;1;9000;\u22121234,5\r\n;;;;\r\n",
        'Return,step,seed,algorithm,env_id,note,,\n-1234.50,9000,1,"A b",Pong,x,,\n\n'
        ".125, 10,1,A\xa0b ,Pong,,,\n",
        f'{EXPORT_HEADER}Pong,A b,1,10.0,1.25E-01\nPong,A b,1,9000,"-1234,5"\n',
        f"{EXPORT_HEADER}Pong,A b,1,10,0.125\nPong,A b,1,9000,-1234.5".replace(",", "\t"),
    ],
)
def test_an_export_that_a_spreadsheet_saved_again_has_the_same_games(text, capsys):
    Path("games.csv").write_bytes(text.encode())
    assert load_runs("games.csv") == {("Pong", "A b", 1): [(10, 0.125), (9000, -1234.5)]}
    assert capsys.readouterr().err == ""


def test_a_step_that_may_have_been_rounded_is_read_with_a_warning(capsys):
    Path("games.csv").write_text(EXPORT_HEADER + "Pong,A,1,1.23E+06,3\n")
    assert list(load_runs("games.csv").values()) == [[(1_230_000, 3)]]
    assert "step in E notation may have been rounded" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text, cause",
    [
        (EXPORT_HEADER + "Pong,A,1,10.000,3\n", "row 2: step is '10.000': ambiguous"),
        (SEMICOLON_HEADER + "Pong;A;1;10;1.234\n", "row 2: return is '1.234': ambiguous"),
        (SEMICOLON_HEADER + "Pong;A;1;10;1.234,5\n", "row 2: .* without thousands separators"),
        (EXPORT_HEADER + 'Pong,A,1,10,"1,234"\n', "row 2: return is '1,234': ambiguous"),
        (EXPORT_HEADER + "Pong,A,1.5,10,1\n", "row 2: seed is '1.5': expected int"),
        (EXPORT_HEADER + "Pong,A,1,10,#REF!\n", "row 2: return is '#REF!': expected float"),
        (EXPORT_HEADER + "Pong,A,1,1,1\n\nPong,,1,10,3\n", "row 4: algorithm"),
        (EXPORT_HEADER + "Pong,A,1,1\n", "row 2: return is ''"),
        (EXPORT_HEADER + "Enduro,DQN,1,1000,1,377\n", "Expected 5 fields in line 2, saw 6"),
        (EXPORT_HEADER, "no input has values"),
        (EXPORT_HEADER + "Pong,größe,1,1,1\n", "as UTF-8 CSV"),
        (DOWNLOAD + "Total,52000,1260.6\n", "row 4: wall time is 'Total'"),
        ("a,b\n1,2\n", "row 1: expected env_id,algorithm,seed,step"),
        ("", "cannot read"),
        ('#{"env_id": "Pong"}\na,b\n', "row 2: expected the columns r,l,t"),
        ('#{"env_id": "Pong"}\nr,l,t\n1,x,1\n', "row 3: l is 'x'"),
    ],
)
def test_an_invalid_or_ambiguous_file_is_rejected(text, cause):
    Path("games.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(SystemExit, match=cause):
        main(["games.csv"])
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
    assert load_runs(name) == {expected: [(1000, 1.125), (2000, 2.5e-5)]}


def test_a_file_without_an_env_id_joins_the_only_panel_unless_one_is_given(capsys):
    Path("baseline.csv").write_bytes(DOWNLOAD.encode())
    write_log("runs/a", [(1, 1)])
    assert set(load_points("runs", "baseline.csv").env_id) == {"Pong"}
    assert "baseline.csv records no env_id: using Pong" in capsys.readouterr().err
    assert set(load_points("runs", "baseline.csv", env_id="Qbert").env_id) == {"Pong", "Qbert"}


@pytest.mark.parametrize("path", ["sb3", "sb3/1.monitor.csv"])
def test_the_monitor_files_of_a_vector_environment_are_one_run(path):
    expected = step_randomly(make_vec_env("CartPole-v1", 3, seed=0, monitor_dir="sb3"), 12)
    assert load_runs(path) == {("CartPole-v1", "SB3 sb3", 0): expected}


def test_a_vec_monitor_file_counts_the_steps_of_all_environments():
    envs = VecMonitor(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2), "sb3/monitor.csv")
    episodes = step_randomly(envs, 6)
    games = load_runs("sb3", env_id="CartPole-v1")["CartPole-v1", "SB3 sb3", 0]
    assert len(games) == len(episodes)
    assert games[-1][0] == sum(score for _, score in episodes)  # CartPole pays 1 per step


@pytest.mark.parametrize("env_id", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5"])
def test_monitor_lengths_become_agent_steps_under_an_atari_id(env_id):
    gym.register_envs(ale_py)
    expected = step_randomly(make_atari_env(env_id, 1, seed=0, monitor_dir="sb3"), 2)
    (games,) = load_runs("sb3").values()
    assert [score for _, score in games] == [score for _, score in expected]
    # Monitor also counts the no-op and FIRE actions that the wrappers take during a reset.
    assert 1 <= games[-1][0] / expected[-1][0] < 1.7


@pytest.mark.parametrize("env_id, expected", [("SpaceInvaders-v4", 10), ("HalfCheetah-v4", 40)])
def test_only_an_atari_id_has_its_monitor_lengths_divided(env_id, expected):
    write_monitor_file("runs/0", env_id)
    assert load_points().step.tolist() == [expected]


@pytest.mark.parametrize(
    "prefixes, expected",
    [
        (["dqn/seed1/0", "ppo/seed2/0"], [("SB3 dqn", 1), ("SB3 ppo", 2)]),
        (["dqn/seed1/0", "dqn/seed2/0"], [("SB3 dqn", 1), ("SB3 dqn", 2)]),
        (["dqn_seed1/0", "dqn_seed1/eval"], [("SB3 dqn", 1), ("SB3 dqn/eval", 1)]),
        (["a/DQN_1/0", "b/DQN_1/0"], [("SB3 a/DQN_1", 0), ("SB3 b/DQN_1", 0)]),
    ],
)
def test_a_monitor_label_is_the_path_below_the_common_parent_less_its_seed(prefixes, expected):
    for prefix in prefixes:
        write_monitor_file(f"runs/{prefix}")
    assert [(label, seed) for _, label, seed in load_runs()] == expected


def test_a_monitor_file_without_games_is_skipped_with_a_warning(capsys):
    write_monitor_file("runs/dqn")
    Monitor(gym.make("CartPole-v1"), "runs/no_episodes").close()
    assert len(load_runs()) == 1
    assert "no_episodes: it has no charts/episodic_return" in capsys.readouterr().err


def test_numbered_monitor_files_of_different_environments_are_rejected():
    write_monitor_file("runs/0", env_id="Pong-v4")
    write_monitor_file("runs/1", env_id="Qbert-v4")
    with pytest.raises(ValueError, match="more than one env_id"):
        load_runs()
