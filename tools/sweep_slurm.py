"""Submit a study's runs as Slurm jobs, through submitit."""

import math
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import submitit
from sweep_job import Job
from sweep_run import JOB_ID_FILE, StudyRun
from sweep_status import get_queue_states
from sweep_supervisor import print_message

TOOLS_DIR = Path(__file__).resolve().parent
# The user's defaults, such as SBATCH_ACCOUNT, and the variables that locate the controller.
PRESERVED_PREFIXES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS")

# Preemption with a GraceTime sends SIGTERM to the tasks, but not to the batch script. Before 24.05,
# Slurm does not requeue a job that then exits. A cancelled or requeued job is not RUNNING.
BATCH_SETUP = f"""
export PYTHONPATH={shlex.quote(str(TOOLS_DIR))}"${{PYTHONPATH:+:$PYTHONPATH}}"
requeue_if_preempted() {{
  [ $? -ne 0 ] || return
  preempt_time=$(squeue --noheader --jobs="$SLURM_JOB_ID" --states=RUNNING --Format=PreemptTime)
  if [[ $preempt_time == *[0-9]* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
}}
trap requeue_if_preempted EXIT
"""


@contextmanager
def hide_parent_job() -> Iterator[None]:
    """If the sweep is itself a job, srun would inherit its memory, task count and CPU binding."""
    preserved_variables = {
        name: value for name, value in os.environ.items() if name.startswith(PRESERVED_PREFIXES)
    }
    with submitit.helpers.clean_env():
        os.environ.update(preserved_variables)
        yield


class SlurmLauncher:
    poll_interval = 10.0

    def __init__(
        self, parallel: int | None, partition: str, cpu_count: int, gpu_count: int, minutes: int
    ) -> None:
        self.slot_count = parallel or sys.maxsize
        self.thread_count = cpu_count
        self.parameters = dict(
            partition=partition,
            cpus_per_task=cpu_count,
            gpus_per_node=gpu_count or None,
            time=minutes,
            signal_delay_s=120,  # time to write the replay buffer to a shared disk
            stderr_to_stdout=True,
            additional_parameters={"requeue": True},
            srun_args=[f"--cpus-per-task={cpu_count}"],  # some versions of srun do not inherit it
            setup=[BATCH_SETUP],
        )

    def start_run(self, run: StudyRun) -> None:
        executor = submitit.SlurmExecutor(run.run_dir / "slurm", max_num_timeout=10_000)
        memory = f"{math.ceil(run.memory_gb + 1)}G"
        executor.update_parameters(job_name=run.run_dir.name, mem=memory, **self.parameters)
        try:
            with hide_parent_job():
                job = executor.submit(Job(run, self.thread_count))
        except submitit.core.utils.FailedJobError as error:
            raise OSError(f"could not submit {run.run_dir.name}: {error}") from None
        (run.run_dir / JOB_ID_FILE).write_text(job.job_id)

    def handle_stop(self, runs: list[StudyRun]) -> None:
        queued_dirs = get_queue_states([run.run_dir for run in runs])
        job_ids = [(run_dir / JOB_ID_FILE).read_text() for run_dir in queued_dirs]
        if job_ids:
            print_message(
                "The jobs continue. To watch them, run the same command. "
                f"To stop them at a checkpoint: scancel {' '.join(job_ids)}"
            )
