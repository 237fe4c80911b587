"""The figure and the command line of plot_curves.py."""

import errno
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from plot_support import EXPORT_HEADER, get_panels, load_runs, write_log
from support import ROOT

from plots.curves.drawing import assign_styles, plot_curves
from plots.plot_curves import main


def plot_panel(**options):
    (axes,) = get_panels(plot_curves(load_runs(), **options))
    return axes


def get_visible_data(line):
    steps, values = line.get_data()
    return steps[np.isfinite(values)], values[np.isfinite(values)]


@pytest.mark.parametrize("options, expected", [({}, 249.5), ({"window": 10}, 294.5)])
def test_the_average_covers_the_last_window_games(options, expected):
    write_log("runs/a", [(step, step) for step in range(300)])
    (line,) = plot_panel(**options).lines
    assert line.get_xydata()[[0, -1]].tolist() == [[0, 0], [299, expected]]


def test_a_constant_score_is_flat_to_both_ends():
    write_log("runs/a", [(step, 5) for step in range(10, 300)])
    (line,) = plot_panel().lines
    steps, values = line.get_data()
    assert (steps[0], steps[-1]) == (10, 299)
    assert set(values) == {5}


def test_the_mean_and_band_cover_only_the_steps_that_every_seed_covers():
    write_log("runs/a", [(0, 10), (100_000, 10)], seed=1)
    write_log("runs/b", [(0, 10), (50_000, 10)], seed=2)
    write_log("runs/c", [(1000, 100), (20_000, 100)], seed=3)
    axes = plot_panel()
    mean_line, *seed_lines = axes.lines
    steps, values = mean_line.get_data()
    assert (steps[0], steps[-1]) == (1000, 20_000)
    assert set(values) == {40}
    (band,) = axes.collections
    assert band.get_paths()[0].get_extents().extents.tolist() == [1000, 10, 20_000, 100]
    assert [get_visible_data(line)[0][-1] for line in seed_lines] == [100_000, 50_000]
    for line in seed_lines:
        assert set(get_visible_data(line)[1]) == {10}
        assert line.get_linewidth() < mean_line.get_linewidth()


def test_seeds_without_a_common_step_are_drawn_separately():
    write_log("runs/a", [(10, 1)])
    write_log("runs/b", [(20, 2), (30, 2)], seed=2)
    mean_line, single_game, two_games = plot_panel().lines
    assert len(mean_line.get_xdata()) == 0
    assert single_game.get_marker() == "o"
    assert set(get_visible_data(two_games)[1]) == {2}


def test_the_two_agents_keep_their_colours_among_other_variants():
    labels = ["CleanRL DQN", "DQN", "Double DQN", "Double DQN [x]", "Dueling Double DQN (tau=1)"]
    styles = assign_styles(labels + [f"variant {index}" for index in range(20)])
    assert styles["Double DQN"] == ("-", "#0072B2")
    assert styles["Dueling Double DQN (tau=1)"] == ("-", "#D55E00")
    assert len(set(styles.values())) == 25
    assert assign_styles(["Dueling Double DQN"]) == {"Dueling Double DQN": ("-", "#D55E00")}


@pytest.mark.parametrize("env_count", [1, 4])
def test_the_legend_fits_with_ten_variants_that_differ_in_five_settings(env_count):
    names = "learning_rate", "target_network_frequency", "buffer_size", "batch_size", "script_hash"
    for env_index in range(env_count):
        for index in range(10):
            settings = dict.fromkeys(names, 10_000_000 + index)
            write_log(f"runs/{env_index}/{index}", [(1, 1), (2, 2)], env_id=env_index, **settings)
    figure = plot_curves(load_runs())
    figure.draw_without_rendering()
    panels = get_panels(figure)
    assert len(panels) == env_count
    for axes in panels:
        assert axes.bbox.width / figure.dpi > 4.5
        assert axes.bbox.height / figure.dpi > 2.8
        assert len({line.get_color() for line in axes.lines}) >= 9
        legend_box = axes.get_legend().get_window_extent()
        assert all(figure.bbox.contains(x, y) for x, y in legend_box.corners())
        assert legend_box.width < axes.bbox.width
        assert not any(legend_box.overlaps(panel.get_tightbbox()) for panel in panels)


@pytest.mark.parametrize(
    "out, expected_path, signature",
    [
        ("new/name", "new/name.png", b"\x89PNG"),
        ("runs", "runs.png", b"\x89PNG"),
        ("a.PDF", "a.PDF", b"%PDF"),
        ("a.svg", "a.svg", b"<?"),
    ],
)
def test_the_reported_path_is_the_written_one(capsys, out, expected_path, signature):
    write_log("runs/a", [(1, 1), (2, 2)], exp_name="_$\\invalid$")
    main(["runs", "--out", out])
    assert capsys.readouterr().out == f"Drew 2 games in {Path(expected_path)}\n"
    assert Path(expected_path).read_bytes().startswith(signature)


@pytest.mark.parametrize(
    "flag, name", [("--out", "a.svg"), ("--csv", "a.csv"), ("--table", "a.md")]
)
def test_a_failed_write_preserves_the_existing_file(monkeypatch, flag, name):
    def write_until_disk_is_full(path, data):
        with path.open("wb") as file:
            file.write(data[:10])
        if name in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    write_log("runs/a", [(1, 1)])
    Path("output").mkdir()
    path = Path("output", name)
    path.write_text("previous contents")
    monkeypatch.setattr(Path, "write_bytes", write_until_disk_is_full)
    with pytest.raises(SystemExit, match=f"cannot write .*{name}: No space left"):
        main(["runs", flag, str(path)])
    assert path.read_text() == "previous contents"
    assert list(Path("output").iterdir()) == [path]


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--window 0", "--window must be a positive integer"),
        ("--table table.xlsx", "--table must end in"),
        ("--out curves.gifv", "--out must end in"),
        ("--out .", "--out must be a file"),
        ("--csv a.csv --table a.csv", "must be different files"),
        ("--table games.csv", "--table would overwrite the input games.csv"),
        ("download.csv --csv download.csv", "--csv would overwrite the input download.csv"),
        ("missing", "no file or directory missing"),
        ("--tag losses/q_values", "no losses/q_values in games.csv"),
    ],
)
def test_invalid_arguments_are_rejected_before_anything_is_written(capsys, flags, cause):
    Path("games.csv").write_text(EXPORT_HEADER + "Pong,A,1,1,1\n")
    Path("download.csv").write_text("Wall time,Step,Value\n1,1,1\n")
    with pytest.raises(SystemExit) as exit_info:
        main(["games.csv", *flags.split()])
    assert cause in f"{exit_info.value} {capsys.readouterr().err}"
    assert sorted(path.name for path in Path().iterdir()) == ["download.csv", "games.csv"]


def test_the_file_runs_as_a_script_from_any_directory():
    write_log("runs/a", [(1, 1)], {"losses/q_values": [(1, 0.5), (2, 0.25)]})
    command = [sys.executable, ROOT / "plots/plot_curves.py", "runs", "--tag", "losses/q_values"]
    output = subprocess.check_output(command, text=True)
    assert output == "Drew 2 values of losses/q_values in curves.png\n"
