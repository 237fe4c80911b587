"""Whole studies on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import sweep
import sweep_local
from support import load_file, wait_until
from sweep_run import StudyRun, read_last_line
from sweep_support import (
    STUDY_DIR,
    count_starts,
    get_failure_message,
    get_run_dir,
    has_replay,
    is_training,
    make_sweep_argv,
    make_sweep_command,
    start_sweep,
    write_variant,
)

from plots.curves.reading import read_games

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends POSIX signals")
SINGLE_DIR = get_run_dir("ddqn")
DUELING_DIR = get_run_dir("dueling")


def test_a_study_is_stopped_resumed_and_then_skipped(capsys):
    argv = make_sweep_argv(parallel=2, aggregation="max", eval_episodes=1)
    with start_sweep(argv) as process:
        wait_until((SINGLE_DIR / "output.log").exists)
        assert ".sweep.lock" in get_failure_message(argv)
        wait_until(lambda: is_training(SINGLE_DIR))
        process.terminate()
        output, _ = process.communicate(timeout=60)
    assert "Stopping at a checkpoint" in output
    assert process.returncode == 143
    assert load_file(SINGLE_DIR)["step"] < 4000
    assert has_replay(SINGLE_DIR)

    sweep.main(argv)
    assert "2 of 2 runs finished" in capsys.readouterr().out
    assert load_file(SINGLE_DIR)["step"] == 4000
    assert load_file(DUELING_DIR)["step"] == 4000
    assert load_file(DUELING_DIR)["settings"]["aggregation"] == "max"
    assert read_games([STUDY_DIR / "games.csv"])["algorithm"].nunique() == 2
    assert "Dueling Double DQN" in (STUDY_DIR / "table.md").read_text("utf-8")
    assert "--gamma cannot change" in get_failure_message([*argv, "--gamma=0.5"])

    (STUDY_DIR / "curves.png").unlink()
    (STUDY_DIR / "curves.png").mkdir()
    assert "could not write all of curves.png" in get_failure_message(argv)
    assert "2 finished" in capsys.readouterr().out
    assert count_starts(SINGLE_DIR) == 2


def test_closing_the_terminal_saves_the_runs():
    master_fd, terminal_fd = os.openpty()
    command = make_sweep_command(make_sweep_argv(agents="ddqn", total_timesteps=50_000))
    # The pseudo-terminal becomes the controlling terminal, so closing it sends SIGHUP.
    process = subprocess.Popen(command, preexec_fn=lambda: os.login_tty(terminal_fd))
    os.close(terminal_fd)
    try:
        wait_until(lambda: is_training(SINGLE_DIR))
    finally:
        os.close(master_fd)
        process.wait(timeout=60)
    assert load_file(SINGLE_DIR)["step"] < 50_000
    assert has_replay(SINGLE_DIR)


def test_a_running_process_is_adopted_and_a_failed_run_does_not_stop_it():
    with start_sweep(make_sweep_argv(parallel=1, total_timesteps=8000)) as process:
        wait_until(lambda: is_training(SINGLE_DIR))
        process.kill()
    (DUELING_DIR / "model.pt").touch()  # the script refuses a directory that holds a run
    assert psutil.pid_exists(int((SINGLE_DIR / "process-id").read_text()))
    message = get_failure_message(make_sweep_argv(parallel=2, total_timesteps=8000))
    assert str(DUELING_DIR / "output.log") in message
    assert "already holds a run" in message
    assert SINGLE_DIR.name not in message
    assert load_file(SINGLE_DIR)["step"] == 8000
    assert count_starts(SINGLE_DIR) == 1


def test_a_copy_runs_over_a_grid_and_an_edit_never_enters_the_study():
    path = write_variant("my scripts/huber.py")
    Path("my scripts/my_layers.py").touch()
    path.write_text("import my_layers\n" + path.read_text("utf-8"), "utf-8")
    source = path.read_bytes()
    argv = make_sweep_argv(agents=path, grid="huber-delta=0.5,2", parallel=1, total_timesteps=1000)
    run_dirs = [get_run_dir(f"huber__huber-delta={delta}") for delta in (0.5, 2.0)]

    with start_sweep(argv) as process:
        wait_until((run_dirs[0] / "output.log").exists)
        path.write_text("raise RuntimeError('an unfinished edit')")
        assert process.wait(timeout=180) == 0
    assert [load_file(run_dir)["settings"]["huber_delta"] for run_dir in run_dirs] == [0.5, 2]
    labels = set(read_games([STUDY_DIR / "games.csv"])["algorithm"])
    assert labels == {"huber (huber_delta=0.5)", "huber (huber_delta=2.0)"}
    assert (STUDY_DIR / "curves.png").stat().st_size > 0

    path.write_bytes(source.replace(b"max_norm=10", b"max_norm=1"))
    for seed in ("1", "2"):  # a finished seed, and a new one
        message = get_failure_message([*argv, "--seeds", seed])
        assert "differs from the version that this study started with" in message
        assert str(run_dirs[0] / "huber.py") in message
    assert (run_dirs[0] / "huber.py").read_bytes() == source


@pytest.mark.parametrize(
    "run_count, available_gb, slot_count, thread_count",
    [(20, 100, 8, 1), (20, 9, 2, 4), (3, 100, 3, 2)],
)
def test_runs_share_the_cores_and_the_memory(
    monkeypatch, run_count, available_gb, slot_count, thread_count
):
    monkeypatch.setattr(sweep_local.torch, "get_num_threads", lambda: 8)
    launcher = sweep_local.LocalLauncher(run_count, None, 4, available_gb)
    assert launcher.slot_count == slot_count
    assert launcher.thread_count == thread_count


def test_runs_share_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(sweep_local.torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    source = "import os, time\nprint(os.environ['CUDA_VISIBLE_DEVICES'])\ntime.sleep(60)"
    launcher = sweep_local.LocalLauncher(3, 3, 1, 10)
    runs = [StudyRun(Path("probe.py"), Path(name).resolve(), [], 1, False, 1) for name in "abc"]
    for run in runs:
        run.run_dir.mkdir()
        run.script_copy_path.write_text(source)
        launcher.start_run(run)
    wait_until(lambda: all(read_last_line(run.log_path) for run in runs))
    launcher.handle_stop(runs)
    assert [read_last_line(run.log_path) for run in runs] == ["3", "5", "3"]
