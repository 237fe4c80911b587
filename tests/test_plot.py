"""The figure and the command line of plot_curves.py."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from plot_support import EXPORT_HEADER, load_runs, make_figure, write_log
from support import ROOT

from plots.plot_curves import assign_styles, main, write_atomically


def get_visible_lines(axes):
    """Return (line, steps, values) for each line that has data, without its NaN values."""
    lines = []
    for line in axes.lines:
        points = line.get_xydata()
        steps, values = points[np.isfinite(points[:, 1])].T
        if len(steps):
            lines.append((line, steps, values))
    return lines


@pytest.mark.parametrize("window, expected", [(100, 249.5), (10, 294.5)])
def test_the_average_covers_the_last_window_games(window, expected):
    write_log("runs/a", [(step, step) for step in range(300)])
    ((line, _, _),) = get_visible_lines(*make_figure(window=window).axes)
    assert line.get_xydata()[[0, -1]].tolist() == [[0, 0], [299, expected]]


def test_a_constant_score_is_flat_to_both_ends():
    write_log("runs/a", [(step, 5) for step in range(10, 300)])
    ((_, steps, values),) = get_visible_lines(*make_figure().axes)
    assert (steps[0], steps[-1]) == (10, 299)
    assert set(values) == {5}


def test_the_mean_and_band_cover_only_the_steps_that_every_seed_covers():
    write_log("runs/a", [(999, 10), (100_000, 10)], seed=1)
    write_log("runs/b", [(0, 10), (50_000, 10)], seed=2)
    write_log("runs/c", [(1000, 100), (20_000, 100)], seed=3)
    (axes,) = make_figure().axes
    *seed_lines, (mean_line, mean_steps, means) = get_visible_lines(axes)
    assert (mean_steps[0], mean_steps[-1]) == (1000, 20_000)
    assert set(means) == {40}
    (band,) = axes.collections
    assert band.get_paths()[0].get_extents().extents.tolist() == [1000, 10, 20_000, 100]
    assert [steps[-1] for _, steps, _ in seed_lines] == [100_000, 50_000]
    for line, _, values in seed_lines:
        assert set(values) == {10}
        assert line.get_linewidth() < mean_line.get_linewidth()
        assert line.get_marker() == "None"


def test_seeds_without_a_common_step_are_plotted_separately():
    write_log("runs/a", [(10, 1)])
    write_log("runs/b", [(20, 2), (30, 2)], seed=2)
    lines = get_visible_lines(*make_figure().axes)
    summaries = {(line.get_marker(), steps[0], steps[-1]) for line, steps, _ in lines}
    assert summaries == {("o", 10, 10), ("None", 10, 10), ("None", 20, 30)}


def test_max_step_limits_both_axes_and_omits_a_panel_without_earlier_games(capsys):
    write_log("runs/short", [(1000, 1), (2000, 2)], env_id="BreakoutNoFrameskip-v4")
    (axes,) = make_figure("runs", ROOT / "plots/data/comparison.csv", max_step=50_000).axes
    assert axes.get_title() == "BreakoutNoFrameskip-v4"
    assert 50_000 <= axes.get_xlim()[1] < 55_000
    assert axes.get_ylim()[1] < 10
    assert sorted(steps[-1] for _, steps, _ in get_visible_lines(axes)) == [2000, 50_000, 50_000]
    assert "Double DQN, seed 2: it starts at step 106,184" in capsys.readouterr().err


def test_the_two_agents_keep_their_colours_among_other_variants():
    labels = ["DQN", "Double DQN, 1,024 units", "Double DQN", "Double DQN [x]"]
    labels += ["Dueling Double DQN (tau=1)", *(f"variant {index}" for index in range(20))]
    styles = assign_styles(labels * 2)
    assert styles["Double DQN"] == ("-", "#0072B2")
    assert styles["Dueling Double DQN (tau=1)"] == ("-", "#D55E00")
    assert len(set(styles.values())) == 25


@pytest.mark.parametrize("env_count", [1, 4])
def test_the_legend_fits_with_ten_variants_that_differ_in_five_settings(env_count):
    names = "learning_rate", "target_network_frequency", "buffer_size", "batch_size", "script_hash"
    for env_index in range(env_count):
        for index in range(10 if env_index == 0 else 1):
            settings = dict.fromkeys(names, 10_000_000 + index)
            write_log(f"runs/{env_index}/{index}", [(1, 1), (2, 2)], env_id=env_index, **settings)
    figure = make_figure()
    figure.draw_without_rendering()
    assert len(figure.axes) == env_count
    for axes in figure.axes:
        assert axes.bbox.width / figure.dpi > 4.5
        assert axes.bbox.height / figure.dpi > 2.8
        legend_box = axes.get_legend().get_window_extent()
        assert all(figure.bbox.contains(x, y) for x, y in legend_box.corners())
        assert not legend_box.overlaps(axes.xaxis.label.get_window_extent())
        assert not any(legend_box.overlaps(other.bbox) for other in figure.axes)


@pytest.mark.parametrize(
    "out, expected_path, signature",
    [("runs", "runs.png", b"\x89PNG"), ("new/a.PDF", "new/a.PDF", b"%PDF")],
)
def test_the_reported_path_is_the_written_one(capsys, out, expected_path, signature):
    write_log("runs/a", [(1, 1), (2, 2)], exp_name="_$\\invalid$")
    main(["runs", "--out", out])
    assert capsys.readouterr().out == f"Wrote {Path(expected_path)}\n"
    assert Path(expected_path).read_bytes().startswith(signature)


def test_a_failed_write_preserves_the_existing_file(monkeypatch):
    def write_until_disk_is_full(path, data):
        path.write_text("partial contents")
        raise OSError(errno.ENOSPC, "No space left on device")

    write_log("runs/a", [(1, 1)])
    path = Path("output/curves.svg")
    write_atomically(path, b"previous contents")
    monkeypatch.setattr(Path, "write_bytes", write_until_disk_is_full)
    with pytest.raises(SystemExit, match="No space left"):
        main(["runs", "--out", str(path)])
    assert path.read_text() == "previous contents"
    assert list(path.parent.iterdir()) == [path]


def test_a_tilde_is_the_home_directory(monkeypatch, tmp_path):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    write_atomically(Path("~/games.csv"), f"{EXPORT_HEADER}Pong,A,1,1,1\n".encode())
    main(["~/games.csv", "--out=~/curves.svg"])
    assert sorted(path.name for path in Path().rglob("*")) == ["curves.svg", "games.csv", "home"]


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--window 0", "must be positive integers"),
        ("--max-step 0", "must be positive integers"),
        ("--max-step 4", "--max-step is before the first value, at step 5"),
        ("--table table.xlsx", "--table must end in"),
        ("--out curves.gifv", "'gifv' is not supported"),
        ("--csv a.csv --table a.csv", "must be different files"),
        ("--table games.csv", "games.csv is an input"),
        ("download.csv --csv download.csv", "download.csv is an input"),
        ("download.csv --tag loss --csv games.csv", "games.csv is an input"),
        (". --tag loss --csv games.csv", "games.csv is an input"),
        ("notes.csv --csv notes.csv", "notes.csv is an input"),
        ("missing", "missing"),
        ("--tag losses/q_values", "no input has values of losses/q_values"),
    ],
)
def test_invalid_arguments_are_rejected_before_anything_is_written(capsys, flags, cause):
    inputs = {
        "games.csv": EXPORT_HEADER + "Pong,A,1,5,1\n",
        "notes.csv": f"note,{EXPORT_HEADER}first run,Pong,B,1,5,1\n",
        "download.csv": "Wall time,Step,Value\n1,1,1\n",
    }
    for name, text in inputs.items():
        Path(name).write_text(text)
    with pytest.raises(SystemExit) as exit_info:
        main(["games.csv", *flags.split()])
    assert cause in f"{exit_info.value} {capsys.readouterr().err}"
    assert {path.name: path.read_text() for path in Path().iterdir()} == inputs


def test_an_export_can_be_extended_in_place_and_max_step_does_not_truncate_it():
    Path("games.csv").write_text(EXPORT_HEADER + "Pong,A,1,5,1\nPong,A,1,50,2\n")
    write_log("runs/a", [(1, 3)])
    main(["runs", "games.csv", "--csv", "games.csv", "--max-step", "10", "--out", "curves.svg"])
    assert list(load_runs("games.csv").values()) == [[(5, 1), (50, 2)], [(1, 3)]]


def test_the_file_runs_when_copied_alone():
    shutil.copy(ROOT / "plots/plot_curves.py", ".")
    write_log("runs/a", [(1, 1)], {"losses/q_values": [(1, 0.5), (2, 0.25)]})
    flags = ["--tag", "losses/q_values", "--csv", "q.csv"]
    subprocess.run([sys.executable, "-E", "plot_curves.py", "runs", *flags], check=True)
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert Path("q.csv").read_text().endswith("Pong,Double DQN,1,2,0.25\n")
