"""A real one-node Slurm on the loopback interface, with its own configuration, key and ports."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from support import wait_until

# A job in the partition "urgent" preempts the jobs in "test".
CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={state_dir}/munge.socket,cred_expire=5
StateSaveLocation={state_dir}
SlurmdSpoolDir={state_dir}/spool
SlurmctldPidFile={state_dir}/slurmctld.pid
SlurmdPidFile={state_dir}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={address} CPUs=4 RealMemory=16000
PartitionName=test Nodes=ALL Default=YES State=UP PriorityTier=1 GraceTime=3600
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def get_job_states():
    rows = run_command("squeue", "--noheader", "--format=%i %T").splitlines()
    return dict(row.split() for row in rows)


def write_config(state_dir):
    host = socket.gethostname().split(".")[0]
    address = socket.gethostbyname(host)  # NoInAddrAny binds the daemons to this address
    if not address.startswith("127."):
        pytest.skip(f"needs a host name that resolves to a loopback address, not {address}")
    config = CONFIG.format(
        state_dir=state_dir,
        host=host,
        address=address,
        controller_port=find_free_port(),
        node_port=find_free_port(),
    )
    path = Path(state_dir, "slurm.conf")
    path.write_text(config)
    return path


@contextmanager
def start_daemon(*command):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def start_munge(state_dir):
    Path(state_dir, "munge.key").write_bytes(os.urandom(128))
    paths = [
        f"--socket={state_dir}/munge.socket",
        f"--key-file={state_dir}/munge.key",
        f"--pid-file={state_dir}/munge.pid",
        f"--seed-file={state_dir}/munge.seed",
    ]
    with start_daemon("munged", "--foreground", "--force", *paths):
        wait_until(Path(state_dir, "munge.socket").exists, timeout=20)
        yield


@contextmanager
def start_cluster(monkeypatch):
    programs = ("slurmctld", "slurmd", "munged", "sbatch")
    if not all(map(shutil.which, programs)) or os.geteuid() != 0:
        pytest.skip("needs slurmctld, slurmd, munge and root")
    with tempfile.TemporaryDirectory() as state_dir, ExitStack() as stack:
        monkeypatch.setenv("SLURM_CONF", str(write_config(state_dir)))
        stack.enter_context(start_munge(state_dir))
        stack.enter_context(start_daemon("slurmctld", "-D"))
        stack.enter_context(start_daemon("slurmd", "-D"))
        sinfo = ["sinfo", "--noheader", "--partition=test", "--format=%T"]
        wait_until(lambda: run_command(*sinfo) == "idle", timeout=60)
        try:
            yield
        finally:
            run_command("scancel", "--user=root")
            wait_until(lambda: not get_job_states(), timeout=60)
