"""Studies on a real one-node Slurm."""

import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import sweep
import sweep_slurm
from slurm import get_job_states, run_command, start_cluster
from support import load_file, make_test_argv, wait_until
from sweep_support import (
    STUDY_DIR,
    get_failure_message,
    get_run_dir,
    hold_runs,
    make_stub_argv,
    make_sweep_command,
    read_starts,
    start_sweep,
    wait_for_start,
    write_stub,
)

pytestmark = pytest.mark.slow
SLURM_FLAGS = "--partition test --cpus 1"
FIRST_DIR = get_run_dir(seed=1)
SECOND_DIR = get_run_dir(seed=2)


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    monkeypatch.setattr(sweep_slurm, "POLL_SECONDS", 0.5)
    monkeypatch.setattr(sweep, "write_report", lambda study_dir: True)  # a stub logs no games
    write_stub()
    with start_cluster(monkeypatch):
        yield


def read_job_ids(run_dir):
    return sorted(path.name.partition("_")[0] for path in run_dir.glob("slurm/*_submission.sh"))


def shorten_requeue_delay(job_id):
    """slurmd rejects a restart within the second in which it revoked the job's credential."""
    run_command("scontrol", "update", f"JobId={job_id}", "StartTime=now+3")


def test_an_unknown_partition_is_named():
    message = get_failure_message(make_stub_argv("--partition nowhere"))
    assert "invalid partition specified: nowhere" in message


def test_a_warned_job_is_requeued_and_a_cancelled_job_is_submitted_again():
    argv = make_stub_argv(f"{SLURM_FLAGS} --seeds 1 2")
    with hold_runs(), start_sweep(argv) as process:
        wait_for_start(FIRST_DIR, SECOND_DIR)
        (warned_id,) = read_job_ids(FIRST_DIR)
        (cancelled_id,) = read_job_ids(SECOND_DIR)
        process.terminate()
        assert f"scancel {warned_id} {cancelled_id}" in process.communicate(timeout=60)[0]
        run_command("scancel", "--signal=USR2", warned_id)
        run_command("scancel", cancelled_id)
        wait_until(lambda: get_job_states() == {warned_id: "PENDING"})
    assert (FIRST_DIR / "saved").exists()
    assert (SECOND_DIR / "saved").exists()

    shorten_requeue_delay(warned_id)
    sweep.main(argv)
    assert read_job_ids(FIRST_DIR) == [warned_id]
    assert len(read_job_ids(SECOND_DIR)) == 2
    for run_dir in (FIRST_DIR, SECOND_DIR):
        assert [start["argv"][0] for start in read_starts(run_dir)] == ["--run-dir", "--resume"]


def test_a_job_preempted_with_a_grace_time_saves_and_is_requeued():
    with ThreadPoolExecutor() as pool:
        with hold_runs():
            future = pool.submit(sweep.main, make_stub_argv(SLURM_FLAGS))
            wait_for_start(FIRST_DIR)
            (job_id,) = read_job_ids(FIRST_DIR)
            run_command("sbatch", "--partition=urgent", "--cpus-per-task=4", "--wrap=true")
            wait_until(lambda: get_job_states() == {job_id: "PENDING"}, timeout=60)
        assert (FIRST_DIR / "saved").exists()
        shorten_requeue_delay(job_id)
        future.result(timeout=180)
    assert len(read_starts(FIRST_DIR)) == 2


def test_parallel_limits_the_jobs_and_a_failed_job_is_not_requeued(capsys):
    argv = make_stub_argv(f"{SLURM_FLAGS} --seeds 1 2 --parallel 1 --failing-seed 1")
    assert "cannot write model.pt" in get_failure_message(argv)
    (job_id,) = read_job_ids(FIRST_DIR)
    assert "JobState=FAILED" in run_command("scontrol", "show", "job", job_id)
    output = capsys.readouterr().out
    assert output.index(f"job {job_id} failed") < output.index(f"{SECOND_DIR.name}: submitted")
    assert "1 of 2 runs finished" in output


def test_a_sweep_inside_a_job_passes_on_the_account_but_not_the_allocation():
    settings = dict(total_timesteps=1000, train_frequency=500, end_e=1, agents="ddqn")
    argv = make_test_argv(study_dir=STUDY_DIR, **settings) + SLURM_FLAGS.split()
    sweep_command = shlex.join(make_sweep_command(argv))
    allocation = ["--mem-per-cpu=1G", "--ntasks=2", "--array=7"]
    command = ["sbatch", *allocation, f"--wrap=SBATCH_ACCOUNT=my-lab {sweep_command}"]
    subprocess.run(command, check=True)
    wait_until((STUDY_DIR / "table.md").exists)
    assert load_file(get_run_dir("ddqn"))["step"] == 1000
    (job_id,) = read_job_ids(get_run_dir("ddqn"))
    assert "Account=my-lab" in run_command("scontrol", "show", "job", job_id)
