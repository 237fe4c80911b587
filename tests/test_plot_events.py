"""Reading event files, and deciding which runs share a curve."""

from pathlib import Path

import pytest
from plot_support import EXPORT_HEADER, get_legends, load_runs, write_log
from torch.utils.tensorboard import SummaryWriter

from plots.curves.reading import read_games, read_run


def test_every_game_of_a_long_log_is_read_once():
    write_log("runs/a", [(step // 2, step % 7) for step in range(10_500)], exp_name="dqn_atari")
    (event_file,) = Path("runs/a").iterdir()
    games = read_games([Path("runs"), Path("runs/a"), event_file])
    assert len(games) == 10_500
    assert games["return"].sum() == 3 * 10_500
    assert set(games["algorithm"]) == {"CleanRL DQN"}


def test_a_log_truncated_at_any_byte_gives_its_complete_games():
    games = [(1, 1), (2, 2), (3, 3)]
    write_log("run", games)
    (event_file,) = Path("run").iterdir()
    data = event_file.read_bytes()
    results = set()
    for length in range(len(data) + 1):
        event_file.write_bytes(data[:length])
        results.add(tuple(read_run(Path("run"))[1]))
    assert results == {tuple(games[:count]) for count in range(4)}


def test_a_flipped_bit_in_any_byte_is_rejected():
    write_log("runs/a", [(1, 9)], {"losses/td_loss": [(1, 0.5)]})
    (event_file,) = Path("runs/a").iterdir()
    data = event_file.read_bytes()
    for index in range(len(data)):
        damaged = bytearray(data)
        damaged[index] ^= 1 << index % 8
        event_file.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{event_file.name} is damaged.*checksum"):
            load_runs()


def test_a_resume_discards_what_was_logged_after_its_checkpoint():
    evaluation = {"eval/episodic_return": [(31, 99)]}
    write_log("runs/a", [(10, 1), (20, 2), (30, 3)], evaluation, purge_step=1, total_timesteps=30)
    refill = {"charts/replay_refill": [(20, 1)]}
    write_log("runs/a", [(25, 4)], refill, purge_step=21, total_timesteps=50, script_hash="0a")
    evaluation = {"eval/episodic_return": [(51, 7), (52, 8)]}
    write_log("runs/a", [(40, 5)], evaluation, purge_step=21, total_timesteps=50, new_field=1)
    (run,) = load_runs()
    assert run.points == [(10, 1), (20, 2), (40, 5)]
    assert run.settings["total_timesteps"] == "30"
    assert run.evaluation_returns == [7, 8]
    assert run.has_refilled_replay


def test_a_resume_from_step_0_replaces_the_first_attempt():
    write_log("runs/a", [(10, 1)], purge_step=1)
    SummaryWriter("runs/a", purge_step=1).close()  # killed before it logged its settings
    Path("runs/a/events.out.tfevents.0.host").touch()  # killed before its first flush
    write_log("runs/a", [(10, 2)], purge_step=1, cuda=False)
    assert [run.points for run in load_runs()] == [[(10, 2)]]
    assert read_run(Path("runs/a"))[1] == [(10, 2)]


def test_an_evaluation_in_its_own_event_file_belongs_to_the_run():
    write_log("runs/a", [(10, 1)], purge_step=1)
    with SummaryWriter("runs/a") as writer:
        writer.add_scalar("eval/episodic_return", 5, 11)
    assert [run.evaluation_returns for run in load_runs()] == [[5]]


@pytest.mark.parametrize("purge_step", [None, 1])
@pytest.mark.parametrize("changes", [dict(seed=2), dict(learning_rate=0.5), dict(env_id="Qbert")])
def test_separate_runs_in_one_directory_stay_separate(purge_step, changes):
    write_log("runs", [(1, 1)], purge_step=purge_step)
    write_log("runs", [(2, 2)], purge_step=purge_step, **changes)
    assert [run.points for run in load_runs()] == [[(1, 1)], [(2, 2)]]
    with pytest.raises(ValueError, match="found 2 runs"):
        read_run(Path("runs"))


def test_an_event_file_can_be_the_path():
    write_log("runs", [(1, 1)])
    (event_file,) = Path("runs").iterdir()
    write_log("runs", [(2, 2)])
    assert [run.points for run in load_runs(event_file)] == [[(1, 1)]]
    assert len(load_runs()) == 2


def test_a_log_without_the_tag_names_the_available_tags(capsys):
    with SummaryWriter("runs/DQN_1") as writer:
        writer.add_scalar("rollout/ep_rew_mean", 3, 100)
        writer.add_scalar("train/loss", 0.5, 100, new_style=True)
        writer.add_text("notes", "not a scalar")
    with pytest.raises(ValueError, match="no finished game in runs"):
        load_runs()
    warning = capsys.readouterr().err
    assert "DQN_1: it has no charts/episodic_return" in warning
    assert "Available tags: rollout/ep_rew_mean, train/loss." in warning
    (run,) = load_runs(tag="train/loss", env_id="Pong")
    assert (run.env_id, run.label, run.points) == ("Pong", "DQN_1", [(100, 0.5)])


def test_every_path_that_contributes_nothing_is_named(capsys):
    write_log("runs/a", [(1, 1)])
    write_log("runs/no_games", [], seed=2)
    Path("empty_directory").mkdir()
    Path("no_rows.csv").write_text(EXPORT_HEADER)
    Path("runs/unrelated.csv").write_text("a,b\n1,2\n")
    assert len(load_runs("runs", "empty_directory", "no_rows.csv")) == 1
    warnings = capsys.readouterr().err
    for name in "no_games", "empty_directory", "no_rows.csv", "unrelated.csv":
        assert name in warnings


def test_non_finite_values_are_dropped_with_a_warning(capsys):
    write_log("runs/a", [], {"loss": [(1, 1), (2, float("nan")), (3, float("inf"))]})
    assert load_runs(tag="loss")[0].points == [(1, 1)]
    assert "ignoring 2 NaN or infinite values" in capsys.readouterr().err


def test_only_runs_that_differ_in_nothing_but_the_seed_share_a_curve():
    all_changes = [
        {},
        dict(seed=2),
        dict(learning_rate=0.5),
        dict(double=False),
        dict(env_id="Enduro"),
        dict(env_id="Enduro"),
    ]
    for index, changes in enumerate(all_changes):
        write_log(f"runs/{index}", [(1, 1), (2, 2)], **changes)
    assert get_legends(load_runs()) == {
        "Enduro": ["Double DQN, 1 seed", "Double DQN [5], 1 seed"],
        "Pong": [
            "DQN, 1 seed",
            "Double DQN (learning_rate=0.1), 2 seeds",
            "Double DQN (learning_rate=0.5), 1 seed",
        ],
    }


@pytest.mark.parametrize(
    "first, second, expected_details",
    [
        ({}, dict(precision="fp32", track=True, snapshot_frequency=9, cuda_graphs=True), ["", ""]),
        ({}, dict(precision="bf16"), [" (precision=fp32)", " (precision=bf16)"]),
        ({}, dict(script_hash="0a"), ["", " (script_hash=0a)"]),
        (dict(script_hash="0a"), dict(script_hash="0a"), ["", ""]),
        (
            dict(script_hash="0a"),
            dict(script_hash="0b"),
            [" (script_hash=0a)", " (script_hash=0b)"],
        ),
        (
            dict(total_timesteps=1000, exploration_fraction=0.5),
            dict(total_timesteps=6_000_000, exploration_fraction=0.04),
            [" (total_timesteps=1000)", " (total_timesteps=6000000)"],
        ),
        (
            dict(total_timesteps=10, exploration_fraction=0.5),
            dict(total_timesteps=20, exploration_fraction=0.1),
            [
                " (exploration_fraction=0.5, total_timesteps=10)",
                " (exploration_fraction=0.1, total_timesteps=20)",
            ],
        ),
    ],
)
def test_labels_name_the_settings_that_affect_learning(first, second, expected_details):
    write_log("runs/a", [(1, 1)], seed=1, **first)
    write_log("runs/b", [(1, 1)], seed=2, **second)
    expected = [f"Double DQN{detail}" for detail in expected_details]
    assert [run.label for run in load_runs()] == expected
