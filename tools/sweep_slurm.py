"""Run the runs of tools/sweep.py as Slurm jobs, through submitit."""

import argparse
import math
import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import submitit

if TYPE_CHECKING:
    from sweep import Run

POLL_SECONDS = 10
# The user's defaults, such as SBATCH_ACCOUNT, and the variables that locate the controller.
PRESERVED_PREFIXES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS")
# Preemption with a GraceTime sends SIGTERM to the tasks, but not to the batch script. Before 24.05,
# Slurm does not requeue a job that then exits. A cancelled or requeued job is not RUNNING.
BATCH_SETUP = f"""
export PYTHONPATH={shlex.quote(str(Path(__file__).parent))}"${{PYTHONPATH:+:$PYTHONPATH}}"
requeue_if_preempted() {{
  [ $? -ne 0 ] || return
  preempt_time=$(squeue --noheader --jobs="$SLURM_JOB_ID" --states=RUNNING --Format=PreemptTime)
  if [[ $preempt_time == *[0-9]* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
}}
trap requeue_if_preempted EXIT
"""


class Job:
    """What submitit calls on a node. Each call looks for a checkpoint, so a requeue resumes."""

    def __call__(self, run: "Run", thread_count: int) -> None:
        # Slurm sends SIGUSR2 to every process of the job, so the script must inherit SIG_IGN.
        handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        process = run.start_process(thread_count)
        signal.signal(signal.SIGUSR2, handler)
        if run.wait_for_exit(process) != 0:
            raise RuntimeError(f"exit status {process.returncode}: see {run.log_path}")

    def checkpoint(self, run: "Run", thread_count: int) -> submitit.helpers.DelayedSubmission:
        """Called by submitit on SIGUSR2, before it requeues the job."""
        for process in psutil.Process().children():  # Popen.wait() is not reentrant
            process.terminate()
            process.wait()
        return submitit.helpers.DelayedSubmission(self, run, thread_count)


def submit_job(run: "Run", options: argparse.Namespace) -> str:
    executor = submitit.SlurmExecutor(run.directory / "slurm", max_num_timeout=10_000)
    executor.update_parameters(
        job_name=run.directory.name,
        partition=options.partition,
        cpus_per_task=options.cpus,
        gpus_per_node=options.gpus or None,
        mem=f"{math.ceil(run.memory_gb + 1)}G",
        time=options.minutes,
        signal_delay_s=120,  # time to write the replay buffer to a shared disk
        stderr_to_stdout=True,
        additional_parameters={"requeue": True},
        srun_args=[f"--cpus-per-task={options.cpus}"],  # some versions of srun do not inherit it
        setup=[BATCH_SETUP],
    )
    preserved = [item for item in os.environ.items() if item[0].startswith(PRESERVED_PREFIXES)]
    with submitit.helpers.clean_env():  # if the sweep is a job, srun would inherit its allocation
        os.environ.update(preserved)
        try:
            job_id = executor.submit(Job(), run, options.cpus).job_id
        except submitit.core.utils.FailedJobError as error:
            raise OSError(f"could not submit {run.directory.name}: {error}") from None
    run.job_id_path.write_text(job_id)
    run.print_status(f"submitted as job {job_id}; log: {run.log_path}")
    return job_id


def find_queued_jobs(runs: list["Run"]) -> dict["Run", str]:
    """Return the job id of each pending or running run. Not every cluster has sacct: use squeue."""
    command = ["squeue", "--me", "--all", "--noheader", "--format=%i"]
    queued_ids = subprocess.check_output(command, text=True).split()
    job_ids = {run: run.job_id_path.read_text() for run in runs if run.job_id_path.exists()}
    return {run: job_id for run, job_id in job_ids.items() if job_id in queued_ids}


def run_jobs(runs: list["Run"], options: argparse.Namespace) -> None:
    jobs = find_queued_jobs(runs)
    for run, job_id in jobs.items():
        run.print_status(f"waiting for job {job_id}")
    waiting_runs = [run for run in runs if run not in jobs]
    try:
        while waiting_runs or jobs:
            for run in list(waiting_runs):
                if len(jobs) < (options.parallel or math.inf) and not run.is_active():
                    jobs[run] = submit_job(run, options)
                    waiting_runs.remove(run)
            time.sleep(POLL_SECONDS)
            with suppress(subprocess.CalledProcessError):  # a busy controller: retry next time
                for run in jobs.keys() - find_queued_jobs(list(jobs)):
                    run.print_status("finished" if run.is_finished() else f"job {jobs[run]} failed")
                    run.job_id_path.unlink()
                    del jobs[run]
    finally:
        if jobs:
            print("The jobs continue. To watch them and submit any others, run the same command.")
            print(f"To stop them at a checkpoint: scancel {' '.join(jobs.values())}")
