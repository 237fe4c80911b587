"""The script as a process: signals, closed terminals, dead workers and failed writes."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import imageio.v2 as imageio
import psutil
import pytest
from support import (
    ROOT,
    count_updates,
    load_file,
    make_test_args,
    make_test_argv,
    press_ctrl_c,
    train_until_interrupt,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses process groups and rlimits")
RUN_DIR = Path("my run")
PIPES = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def get_saved_step():
    return load_file(RUN_DIR)["step"] if (RUN_DIR / "checkpoint.pt").exists() else 0


def has_saved_replay():
    return (RUN_DIR / f"replay-{get_saved_step()}.bin").exists()


@contextmanager
def start_long_run(agent, prefix=(), streams=PIPES, **overrides):
    settings = dict(
        total_timesteps=10**6, buffer_size=3000, async_envs=True, checkpoint_frequency=100
    )
    argv = make_test_argv(run_dir=RUN_DIR, **settings | overrides)
    command = [*prefix, sys.executable, agent.__file__, *argv]
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        try:
            wait_until(lambda: get_saved_step() > 0 or process.poll() is not None)
            yield process
        finally:
            process.kill()


def limit_file_size(byte_count):
    return ["prlimit", f"--fsize={byte_count}"]


@pytest.mark.parametrize("name, exit_status", [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_signal_to_the_process_group_leaves_a_run_that_resumes(agent, name, exit_status):
    with start_long_run(agent) as process:
        with pytest.raises(SystemExit, match="another run holds my run/.lock"):
            agent.main(["--resume", "my run"])
        os.killpg(process.pid, getattr(signal, name))
        output, _ = process.communicate(timeout=60)  # returns once the workers have exited too
    assert process.returncode == exit_status
    assert "Traceback" not in output
    assert ("--resume 'my run'" in output) == has_saved_replay() == (name != "SIGKILL")
    total = get_saved_step() + 80
    agent.main(["--resume", "my run", "--total-timesteps", str(total)])
    assert count_updates(RUN_DIR) == len(range(80, total + 1, 40))
    assert not list(RUN_DIR.glob("*.partial"))


@pytest.mark.slow
def test_closing_the_terminal_saves_the_run(agent):
    primary, terminal = os.openpty()
    streams = dict(stdin=terminal, stdout=terminal, stderr=terminal)
    prefix = ["env", "--default-signal=HUP"]  # pytest itself may run under nohup
    with start_long_run(agent, prefix, streams) as process:
        os.close(primary)  # every write now fails with EIO
        os.killpg(process.pid, signal.SIGHUP)
        process.wait(60)
    os.close(terminal)
    assert has_saved_replay()


@pytest.mark.slow
def test_under_nohup_the_run_continues(agent):
    with start_long_run(agent, prefix=["nohup"]) as process:
        step = get_saved_step()
        os.killpg(process.pid, signal.SIGHUP)
        wait_until(lambda: get_saved_step() > step + 200 or process.poll() is not None)
        assert process.poll() is None


@pytest.mark.slow
def test_ctrl_c_saves_although_it_closed_the_output_pipe(agent):
    with start_long_run(agent) as process:
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        process.wait(60)
    assert has_saved_replay() and process.returncode != 1


@pytest.mark.slow
def test_a_dead_worker_ends_the_run_with_a_message(agent):
    with start_long_run(agent) as process:
        psutil.Process(process.pid).children()[-1].kill()
        output, _ = process.communicate(timeout=60)
    assert "emulator process died" in output
    assert "Traceback" not in output


def test_a_failed_checkpoint_write_keeps_the_previous_one(agent):
    agent.train(make_test_args(agent, run_dir="run"))
    argv = ["--resume", "run", "--total-timesteps", "210"]
    command = [*limit_file_size(10**5), sys.executable, agent.__file__, *argv]
    result = subprocess.run(command, **PIPES)
    assert result.stdout.splitlines()[-1].endswith("File too large")
    assert "Traceback" not in result.stdout
    assert load_file("run")["step"] == 200
    assert not list(Path("run").glob("*.partial"))


def test_a_failed_replay_write_costs_neither_weights_nor_updates(agent, monkeypatch):
    train_until_interrupt(agent, make_test_args(agent, run_dir="run"), 10)
    fsync = os.fsync

    def fail_for_the_replay(descriptor):
        if "replay-" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(28, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "fsync", fail_for_the_replay)
        train_until_interrupt(agent, make_test_args(agent, resume="run"), 40)
    assert load_file("run")["step"] == 100
    agent.main(["--resume", "run"])
    assert count_updates("run") == len(range(80, 201, 40))


@pytest.mark.slow
@pytest.mark.parametrize("byte_count", [100, 20_000])
def test_a_failed_video_write_is_an_error(agent, byte_count):
    agent.train(make_test_args(agent, run_dir="run", total_timesteps=2))
    argv = ["--evaluate", "run/model.pt", "--eval-episodes", "1", "--capture-video"]
    command = [*limit_file_size(byte_count), sys.executable, agent.__file__, *argv]
    result = subprocess.run(command, **PIPES)
    assert result.returncode == 1
    assert "Error: " in result.stdout and "Traceback" not in result.stdout


@pytest.mark.parametrize("iteration", [1, 20])
def test_ctrl_c_during_a_recording_exits_without_an_error(agent, iteration):
    agent.train(make_test_args(agent, run_dir="run", total_timesteps=2))
    with press_ctrl_c(agent, iteration), pytest.raises(SystemExit) as error:
        agent.main(["--evaluate", "run/model.pt", "--eval-episodes", "1", "--capture-video"])
    assert error.value.code == 130


@pytest.mark.slow
@pytest.mark.parametrize("name, exit_status", [("SIGINT", 130), ("SIGTERM", 143)])
def test_an_interrupted_recording_is_playable(name, exit_status):
    shutil.copytree(ROOT / "pretrained", ".", dirs_exist_ok=True)
    argv = ["--evaluate", "enduro.pt", "--eval-episodes", "1", "--capture-video"]
    command = ["env", "--default-signal=INT", sys.executable, ROOT / "dueling_ddqn_atari.py", *argv]
    with subprocess.Popen(command, start_new_session=True, **PIPES) as process:
        wait_until(lambda: any(path.stat().st_size for path in Path().glob("videos/*.mp4")))
        os.killpg(process.pid, getattr(signal, name))
        output, _ = process.communicate(timeout=60)
    assert process.returncode == exit_status and "Error" not in output
    with imageio.get_reader(*Path("videos").iterdir()) as video:
        assert video.count_frames() > 0
