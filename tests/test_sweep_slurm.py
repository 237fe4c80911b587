"""Whole studies on a real one-node Slurm."""

import shlex
import subprocess

import pytest
import sweep
from slurm import get_job_states, run_command, start_cluster
from support import load_file, wait_until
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
)

SINGLE_DIR = get_run_dir("ddqn")
DUELING_DIR = get_run_dir("dueling")


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    with start_cluster(monkeypatch):
        yield


def read_job_id(run_dir):
    return (run_dir / "slurm-job-id").read_text()


def shorten_requeue_delay(job_id):
    """slurmd rejects a restart within the second in which it revoked the job's credential."""
    run_command("scontrol", "update", f"JobId={job_id}", "StartTime=now+3")


def test_an_unknown_partition_is_named():
    message = get_failure_message(make_sweep_argv(partition="nowhere", cpus=1))
    assert "invalid partition specified: nowhere" in message


def test_a_warned_job_is_requeued_and_a_cancelled_job_is_submitted_again():
    argv = make_sweep_argv(partition="test", cpus=1, total_timesteps=8000)
    with start_sweep(argv) as process:
        wait_until(lambda: is_training(SINGLE_DIR) and is_training(DUELING_DIR))
        warned_id = read_job_id(SINGLE_DIR)
        cancelled_id = read_job_id(DUELING_DIR)
        process.terminate()
        run_command("scancel", "--signal=USR2", warned_id)
        run_command("scancel", cancelled_id)
        output, _ = process.communicate(timeout=60)
    assert "The jobs continue" in output
    wait_until(lambda: get_job_states() == {warned_id: "PENDING"})
    assert has_replay(SINGLE_DIR)
    assert has_replay(DUELING_DIR)

    shorten_requeue_delay(warned_id)
    sweep.main(argv)
    assert read_job_id(SINGLE_DIR) == warned_id
    assert read_job_id(DUELING_DIR) != cancelled_id
    for run_dir in (SINGLE_DIR, DUELING_DIR):
        assert load_file(run_dir)["step"] == 8000
        assert count_starts(run_dir) == 2
    assert (STUDY_DIR / "curves.png").exists()


def test_a_job_preempted_with_a_grace_time_saves_and_is_requeued():
    argv = make_sweep_argv(partition="test", cpus=1, agents="ddqn", total_timesteps=8000)
    with start_sweep(argv) as process:
        wait_until(lambda: is_training(SINGLE_DIR))
        job_id = read_job_id(SINGLE_DIR)
        run_command("sbatch", "--partition=urgent", "--cpus-per-task=4", "--wrap=true")
        wait_until(lambda: get_job_states() == {job_id: "PENDING"}, timeout=60)
        assert has_replay(SINGLE_DIR)
        shorten_requeue_delay(job_id)
        assert process.wait(timeout=180) == 0
    assert load_file(SINGLE_DIR)["step"] == 8000
    assert count_starts(SINGLE_DIR) == 2


def test_a_failed_job_is_not_requeued():
    SINGLE_DIR.mkdir(parents=True)
    (SINGLE_DIR / "model.pt").touch()  # the script refuses a directory that holds a run
    message = get_failure_message(make_sweep_argv(partition="test", cpus=1, agents="ddqn"))
    assert "already holds a run" in message
    assert "JobState=FAILED" in run_command("scontrol", "show", "job", read_job_id(SINGLE_DIR))


def test_a_sweep_inside_a_job_passes_on_the_account_but_not_the_allocation():
    argv = make_sweep_argv(partition="test", cpus=1, agents="ddqn", total_timesteps=1000)
    sweep_command = shlex.join(map(str, make_sweep_command(argv)))
    allocation = ["--mem-per-cpu=1G", "--ntasks=2", "--array=7"]
    command = ["sbatch", *allocation, f"--wrap=SBATCH_ACCOUNT=my-lab {sweep_command}"]
    subprocess.run(command, check=True)
    wait_until((STUDY_DIR / "table.md").exists, timeout=120)
    assert load_file(SINGLE_DIR)["step"] == 1000
    assert count_starts(SINGLE_DIR) == 1
    assert "Account=my-lab" in run_command("scontrol", "show", "job", read_job_id(SINGLE_DIR))
