"""How a sweep starts, stops and resumes runs on this machine."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import sweep
from support import load_file, make_test_argv, wait_until
from sweep_support import (
    STUDY_DIR,
    get_failure_message,
    get_run_dir,
    hold_runs,
    make_stub_argv,
    make_sweep_command,
    read_games_column,
    read_starts,
    start_sweep,
    wait_for_start,
    write_stub,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends POSIX signals")
RUN_DIRS = [get_run_dir(seed=seed) for seed in (1, 2, 3)]


@pytest.fixture
def stub_path(monkeypatch):
    monkeypatch.setattr(sweep, "write_report", lambda study_dir: True)  # a stub logs no games
    return write_stub()


def count_starts():
    return [len(read_starts(run_dir)) for run_dir in RUN_DIRS]


def test_a_study_of_the_built_in_agents_ends_with_a_report():
    settings = dict(total_timesteps=1000, train_frequency=500, end_e=1, aggregation="max")
    sweep.main(make_test_argv(study_dir=STUDY_DIR, **settings))
    assert load_file(get_run_dir("ddqn"))["step"] == 1000
    assert load_file(get_run_dir("dueling"))["settings"]["aggregation"] == "max"
    assert len(read_games_column("algorithm")) == 2
    assert "Dueling Double DQN" in (STUDY_DIR / "table.md").read_text("utf-8")
    assert (STUDY_DIR / "curves.png").stat().st_size > 0


def test_a_failed_report_fails_the_sweep():
    write_stub()
    assert "could not write all of curves.png" in get_failure_message(make_stub_argv())


def test_a_finished_run_is_skipped_until_its_goal_changes(stub_path, capsys):
    sweep.main(make_stub_argv())
    output = capsys.readouterr().out
    assert f"{RUN_DIRS[0].name}: started" in output
    assert f"{RUN_DIRS[0].name}: finished" in output
    sweep.main(make_stub_argv("--seeds 1 2"))
    assert count_starts() == [1, 1, 0]

    sweep.main(make_stub_argv("--total-timesteps 200"))
    sweep.main(make_stub_argv("--total-timesteps 200 --eval-episodes 30"))
    starts = read_starts(RUN_DIRS[0])
    assert [start["argv"][0] for start in starts] == ["--run-dir", "--resume", "--resume"]
    assert "--total-timesteps=200" in starts[1]["argv"]


def test_a_changed_setting_is_refused_before_any_run_starts(stub_path):
    sweep.main(make_stub_argv())
    message = get_failure_message(make_stub_argv("--seeds 2 1 --gamma 0.5"))
    assert f"{RUN_DIRS[0].name}: --gamma cannot change" in message
    assert count_starts() == [1, 0, 0]


def test_a_run_that_fails_after_its_last_checkpoint_is_not_finished(stub_path):
    message = get_failure_message(make_stub_argv("--seeds 1 2 --parallel 1 --failing-seed 1"))
    assert "cannot write model.pt" in message
    assert str(RUN_DIRS[0] / "output.log") in message
    assert RUN_DIRS[1].name not in message
    sweep.main(make_stub_argv("--seeds 1 2"))
    assert count_starts() == [2, 1, 0]


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_saves_the_started_runs_and_starts_no_other(stub_path, number):
    def restore_interrupt():  # a background shell starts its commands with SIGINT ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    argv = make_stub_argv("--seeds 1 2 3 --parallel 2")
    with hold_runs(), start_sweep(argv, preexec_fn=restore_interrupt) as process:
        wait_for_start(*RUN_DIRS[:2])
        assert "another sweep is using" in get_failure_message(argv)
        process.send_signal(number)
        assert process.wait(timeout=60) == 128 + number
    assert [(run_dir / "saved").exists() for run_dir in RUN_DIRS] == [True, True, False]
    sweep.main(argv)
    assert count_starts() == [2, 2, 1]


@pytest.mark.slow
def test_closing_the_terminal_saves_the_runs(stub_path):
    master_fd, terminal_fd = os.openpty()
    command = make_sweep_command(make_stub_argv())
    with hold_runs():
        # The pseudo-terminal becomes the controlling terminal, so closing it sends SIGHUP.
        process = subprocess.Popen(command, preexec_fn=lambda: os.login_tty(terminal_fd))
        os.close(terminal_fd)
        wait_for_start(RUN_DIRS[0])
        os.close(master_fd)
        process.wait(timeout=60)
    assert (RUN_DIRS[0] / "saved").exists()


@pytest.mark.slow
def test_under_nohup_a_hangup_stops_nothing(stub_path):
    def ignore_hangup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    with start_sweep(make_stub_argv(), preexec_fn=ignore_hangup) as process:
        with hold_runs():
            wait_for_start(RUN_DIRS[0])
            process.send_signal(signal.SIGHUP)
        assert "1 of 1 runs finished" in process.communicate(timeout=60)[0]


def test_an_active_run_occupies_a_worker_and_is_resumed_only_after_it_exits(stub_path, capsys):
    RUN_DIRS[1].mkdir(parents=True)
    command = [sys.executable, stub_path, "--run-dir", RUN_DIRS[1]]
    with ThreadPoolExecutor() as pool:
        with hold_runs():
            process = subprocess.Popen(command)
            wait_for_start(RUN_DIRS[1])
            future = pool.submit(sweep.main, make_stub_argv("--seeds 1 2 --parallel 1"))
            wait_until(lambda: "waiting for the process" in capsys.readouterr().out)
            assert count_starts() == [0, 1, 0]
        assert process.wait(timeout=60) == 0
        future.result(timeout=60)
    assert count_starts() == [1, 2, 0]


def test_a_sweep_works_on_a_file_system_without_locks(stub_path, monkeypatch):
    def refuse_lock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse_lock)
    sweep.main(make_stub_argv())
    sweep.main(make_stub_argv("--total-timesteps 200"))
    assert count_starts() == [2, 0, 0]


def test_a_run_with_a_slurm_job_is_not_started_locally(stub_path):
    RUN_DIRS[0].mkdir(parents=True)
    (RUN_DIRS[0] / "slurm-job-id").write_text("7")
    assert "Pass --partition" in get_failure_message(make_stub_argv())


def test_an_edit_does_not_reach_a_study_in_progress(stub_path):
    with ThreadPoolExecutor() as pool:
        with hold_runs():
            future = pool.submit(sweep.main, make_stub_argv("--seeds 1 2 --parallel 1"))
            wait_for_start(RUN_DIRS[0])
            stub_path.write_text("raise RuntimeError('an unfinished edit')")
        future.result(timeout=60)
    assert count_starts() == [1, 1, 0]


def test_an_edited_script_is_refused_until_its_copies_are_deleted(stub_path):
    sweep.main(make_stub_argv())
    stub_path.write_text(stub_path.read_text() + "# an edit\n")
    for seed in (1, 2):  # a finished seed, and a new one
        message = get_failure_message(make_stub_argv(f"--seeds {seed}"))
        assert "differs from the version that this study started with" in message
        assert str(RUN_DIRS[0] / "stub.py") in message
    (RUN_DIRS[0] / "stub.py").unlink()
    sweep.main(make_stub_argv("--seeds 1 2"))
    assert count_starts() == [1, 1, 0]
    assert (RUN_DIRS[0] / "stub.py").read_text() == stub_path.read_text()


def test_a_script_that_failed_before_its_first_checkpoint_may_be_edited(stub_path):
    source = stub_path.read_text()
    stub_path.write_text(source.replace("import fcntl", "import misspelt"))
    assert "No module named 'misspelt'" in get_failure_message(make_stub_argv())
    stub_path.write_text(source)
    sweep.main(make_stub_argv())
    assert count_starts() == [1, 0, 0]


def test_a_script_imports_a_module_beside_it(stub_path):
    path = write_stub("my scripts/stub.py")
    path.write_text("import my_layers\n" + path.read_text())
    Path("my scripts/my_layers.py").touch()
    sweep.main([*make_stub_argv(), "--agents", str(path)])
    assert count_starts() == [1, 0, 0]


@pytest.mark.parametrize(
    "flags, available_gb, thread_count",
    [("", 1, "2"), ("", 0.0025, "4"), ("--parallel 1", 1, "8")],
)
def test_runs_share_the_threads(stub_path, monkeypatch, flags, available_gb, thread_count):
    memory = SimpleNamespace(total=1e9, available=available_gb * 1e9)
    monkeypatch.setattr(sweep.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(sweep.torch, "get_num_threads", lambda: 8)
    sweep.main(make_stub_argv(f"--seeds 1 2 3 {flags}"))
    assert {read_starts(run_dir)[0]["OMP_NUM_THREADS"] for run_dir in RUN_DIRS} == {thread_count}


@pytest.mark.parametrize("visible, expected", [(None, ["0", "0", "1"]), ("3,5", ["3", "3", "5"])])
def test_runs_share_the_visible_gpus(stub_path, monkeypatch, visible, expected):
    monkeypatch.setattr(sweep.torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with ThreadPoolExecutor() as pool:
        with hold_runs():
            future = pool.submit(sweep.main, make_stub_argv("--seeds 1 2 3 --parallel 3"))
            wait_for_start(*RUN_DIRS)
        future.result(timeout=60)
    gpus = [read_starts(run_dir)[0]["CUDA_VISIBLE_DEVICES"] for run_dir in RUN_DIRS]
    assert sorted(gpus) == expected
