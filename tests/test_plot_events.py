"""Reading event files, and deciding which runs share a curve."""

import sys
from pathlib import Path

import pytest
from plot_support import EXPORT_HEADER, get_legends, load_points, load_runs, write_events, write_log
from torch.utils.tensorboard import SummaryWriter

from plots.plot_curves import build_label, read_records, read_run


def test_every_game_of_a_long_log_is_read_once():
    games = [(step // 2, step % 7) for step in range(10_500)]
    event_file = write_log("runs/a", games, exp_name="dqn_atari")
    assert load_runs("runs", "runs/a", event_file) == {("Pong", "CleanRL DQN", 1): sorted(games)}


def test_a_resumed_log_of_summary_writer_is_one_run():
    for purge_step, games in (1, [(10, 1), (20, 2)]), (11, [(25, 3)]):
        with SummaryWriter("run", purge_step=purge_step) as writer:
            writer.add_text("hyperparameters", "|param|value|\n|-|-|\n|seed|4|\n|name|a|b|")
            for step, score in games:
                writer.add_scalar("charts/episodic_return", score, step, new_style=step == 25)
    settings, games = read_run(Path("run"))
    assert settings == {"seed": "4", "name": "a|b"}
    assert games.to_dict("list") == {"step": [10, 25], "value": [1, 3]}


def test_a_log_truncated_at_any_byte_gives_its_complete_records(capsys):
    event_file = write_log("run", [(1, 1), (2, 2), (3, 3)])
    data = event_file.read_bytes()
    records = tuple(read_records(event_file))
    results = set()
    for length in range(len(data) + 1):
        event_file.write_bytes(data[:length])
        results.add(tuple(read_records(event_file)))
    assert results == {records[:count] for count in range(6)}
    assert capsys.readouterr().err == ""


def test_a_log_that_ends_in_zero_bytes_gives_its_intact_games_and_warns(capsys):
    event_file = write_log("runs/a", [(1, 1), (2, 2)])
    data = event_file.read_bytes()
    last_record_size = 16 + len(list(read_records(event_file))[-1])
    for lost_count in 0, 5, last_record_size - 9, last_record_size - 1, last_record_size:
        event_file.write_bytes(data[: len(data) - lost_count] + bytes(4096))
        (games,) = load_runs().values()
        assert games == ([(1, 1)] if lost_count else [(1, 1), (2, 2)])
        assert "ends in zero bytes" in capsys.readouterr().err


def test_a_flipped_bit_never_changes_a_record():
    event_file = write_log("run", [(1, 9)], {"losses/td_loss": [(1, 0.5)]})
    data = event_file.read_bytes()
    records = list(read_records(event_file))
    error_count = 0
    for index in range(len(data)):
        corrupt_data = bytearray(data)
        corrupt_data[index] ^= 1 << index % 8
        event_file.write_bytes(corrupt_data)
        try:
            assert list(read_records(event_file)) == records
        except ValueError as error:
            assert f"{event_file.name} is corrupt" in str(error)
            error_count += 1
    # An intact record proves its length, so the 4 bytes of the length's checksum are not needed.
    assert error_count == len(data) - 4 * len(records)


def test_a_resume_discards_what_was_logged_after_its_checkpoint():
    evaluation = {"eval/episodic_return": [(31, 99)]}
    write_log("runs/a", [(10, 1), (20, 2), (30, 3)], evaluation, purge_step=1, total_timesteps=30)
    write_log("runs/a", [(25, 4)], purge_step=21, total_timesteps=50, script_hash="0a")
    write_log("runs/a", [(40, 5)], purge_step=21, total_timesteps=50, new_field=1)
    assert load_points()[["step", "value"]].to_numpy().tolist() == [[10, 1], [20, 2], [40, 5]]
    assert read_run(Path("runs/a"))[0]["total_timesteps"] == "30"


def test_a_restart_from_step_0_replaces_the_first_attempt():
    write_log("runs/a", [(10, 1)], purge_step=1, script_hash="0a")
    write_events("runs/a", {}, purge_step=1)  # killed before it logged its settings
    Path("runs/a/events.out.tfevents.0.host").touch()  # killed before its first flush
    write_log("runs/a", [(10, 2)], purge_step=1, script_hash="0b", cuda=False)
    assert list(load_runs().values()) == [[(10, 2)]]
    assert read_run(Path("runs/a"))[0]["script_hash"] == "0b"


@pytest.mark.parametrize("purge_step", [None, 1])
@pytest.mark.parametrize("changes", [dict(seed=2), dict(learning_rate=0.5), dict(env_id="Qbert")])
def test_separate_runs_in_one_directory_stay_separate(purge_step, changes):
    event_file = write_log("runs", [(1, 1)], purge_step=purge_step)
    write_log("runs", [(2, 2)], purge_step=purge_step, **changes)
    assert list(load_runs().values()) == [[(1, 1)], [(2, 2)]]
    assert list(load_runs(event_file).values()) == [[(1, 1)]]
    with pytest.raises(ValueError, match="found 2 runs"):
        read_run(Path("runs"))


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks need a privilege")
def test_symlinks_give_each_run_once():
    write_log("elsewhere/b", [(2, 2)], seed=2)
    event_file = write_log("runs/a", [(1, 1)]).resolve()
    Path("runs/a/a_wandb").mkdir()
    links = {
        "runs/b": "elsewhere/b",
        "runs/latest": "runs/a",
        "runs/a/cycle": "runs",
        "runs/a/events.out.tfevents.0.link": event_file,
        f"runs/a/a_wandb/{event_file.name}": event_file,
    }
    for link, target in links.items():
        Path(link).symlink_to(Path(target).resolve())
    points = load_points()
    assert [source.name for source in points.source] == ["a", "b"]
    assert points.value.tolist() == [1, 2]


def test_logs_without_settings_are_labelled_by_their_paths(capsys):
    for name in "small/DQN_1", "large/DQN_1", "tuned/DQN_1":
        write_events(f"runs/{name}", {"rollout/ep_rew_mean": [(100, 3)], "loss": [(100, 1)]})
    with pytest.raises(ValueError, match="no input has values of charts/episodic_return"):
        load_runs()
    assert "Values for --tag: rollout/ep_rew_mean, loss." in capsys.readouterr().err
    labels = [label for _, label, _ in load_runs(tag="loss")]
    assert labels == ["large/DQN_1", "small/DQN_1", "tuned/DQN_1"]


def test_every_path_that_contributes_nothing_is_named(capsys):
    write_log("runs/a", [(1, 1)])
    write_log("runs/no_games", [], seed=2)
    write_events("runs/no_settings", {})
    Path("empty_directory").mkdir()
    Path("no_rows.csv").write_text(EXPORT_HEADER)
    Path("runs/unrelated.csv").write_text("a,b\n1,2\n")
    assert len(load_runs("runs", "empty_directory", "no_rows.csv")) == 1
    warnings = capsys.readouterr().err
    for name in "no_games", "no_settings", "empty_directory", "no_rows.csv", "unrelated.csv":
        assert name in warnings


def test_non_finite_values_are_dropped_with_a_warning(capsys):
    write_log("runs/a", [], {"loss": [(1, 1), (2, float("nan")), (3, float("inf"))]})
    assert list(load_runs(tag="loss").values()) == [[(1, 1)]]
    assert "ignoring 2 NaN or infinite values" in capsys.readouterr().err


def test_only_runs_that_differ_in_nothing_but_the_seed_share_a_curve():
    all_changes = [{}, dict(seed=2), dict(learning_rate=0.5), dict(double=False)]
    for index, changes in enumerate(all_changes + [dict(env_id="Enduro")] * 3):
        write_log(f"runs/{index}/run", [(1, 1), (2, 2)], **changes)
    assert get_legends() == {
        "Enduro": [f"Double DQN{suffix}, 1 seed" for suffix in ("", " [5/run]", " [6/run]")],
        "Pong": [
            "DQN, 1 seed",
            "Double DQN (learning_rate=0.1), 2 seeds",
            "Double DQN (learning_rate=0.5), 1 seed",
        ],
    }


@pytest.mark.parametrize(
    "first, second, expected",
    [
        ({}, dict(seed="2", track="True", snapshot_frequency="9"), "Double DQN"),
        ({}, dict(script_hash="0a"), "Double DQN (script_hash=0a)"),
        (dict(precision="fp32"), dict(precision="bf16"), "Double DQN (precision=bf16)"),
        ({}, dict(exp_name="huber", double="False"), "huber, no Double Q"),
        (
            dict(total_timesteps="2000000", exploration_fraction="0.12"),
            dict(total_timesteps="6000000", exploration_fraction="0.04"),
            "Double DQN (total_timesteps=6000000)",
        ),
        (
            dict(total_timesteps="10", exploration_fraction="0.5"),
            dict(total_timesteps="20", exploration_fraction="0.1"),
            "Double DQN (exploration_fraction=0.1, total_timesteps=20)",
        ),
    ],
)
def test_a_label_names_the_differing_settings_that_affect_learning(first, second, expected):
    common = dict(env_id="Pong", exp_name="ddqn_atari", seed="1")
    assert build_label(common | second, [common | first, common | second]) == expected
