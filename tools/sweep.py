"""Run a study of environments x agents x settings x seeds, on this machine or on Slurm.

    python tools/sweep.py --env-ids BreakoutNoFrameskip-v4 EnduroNoFrameskip-v4 --seeds 1 2 3
    python tools/sweep.py --agents ddqn my_variant.py --grid learning-rate=1e-4,2.5e-4

Any other flag goes to the agents that have it. All runs are validated, then started seed by seed.
Each executes a copy of its script (not of the modules that it imports) in its own directory. To
resume or extend a study, run the command again: it skips a run that has exited with status 0 for
this --total-timesteps and --eval-episodes, and waits for one whose .lock is held. The sweep ends
with curves.png, games.csv and table.md, which cover every run in --study-dir.

On this machine, runs share the threads and GPUs evenly. The thread count changes rounding, so a
resumed study need not repeat bit for bit. Ctrl-C, SIGTERM and SIGHUP stop each run at a checkpoint
(on Windows, its last periodic one). On Slurm they stop only the sweep; a job saves and is requeued
when it is preempted, and two minutes before its time limit.
"""

import argparse
import glob
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

import filelock
import psutil
import torch
import tyro

ROOT = Path(__file__).resolve().parent.parent
BUILT_IN_PATHS = {"ddqn": ROOT / "ddqn_atari.py", "dueling": ROOT / "dueling_ddqn_atari.py"}
BUILT_IN_NAMES = {path: name for name, path in BUILT_IN_PATHS.items()}
RESERVED_FIELDS = ("env_id", "seed", "run_dir", "resume", "evaluate")


class Agent:
    """A training script, in the one version that all its runs in the study use."""

    def __init__(self, path: Path, study_dir: Path) -> None:
        is_script = path.suffix == ".py" and path.is_file()
        require(is_script, f"--agents {path}: expected ddqn, dueling or an existing .py file.")
        self.path = path
        # The suffix separates a user's dueling.py from the built-in agent.
        name = path.name if path.stem.casefold() in BUILT_IN_PATHS else sanitize_name(path.stem)
        self.name = BUILT_IN_NAMES.get(path, name)
        self.source = self.read_source(study_dir)
        self.module = self.import_module()
        self.field_types = get_type_hints(self.module.Args)

    def read_source(self, study_dir: Path) -> bytes:
        pattern = f"*__{self.name}__*/{glob.escape(self.path.name)}"
        for copy in sorted(study_dir.glob(pattern)):
            is_started = {"checkpoint.pt", "slurm-job-id"} & set(os.listdir(copy.parent))
            if is_started and copy.read_bytes() != self.path.read_bytes():
                message = (
                    f"{self.path} differs from the version that this study started with, {copy}.\n"
                    "To run the new version, give it another name or --study-dir, or delete the "
                    f"old runs. If the edit changes no result, delete {study_dir / pattern}"
                )
                # Updating the checkout changes the built-in scripts, and must not end a study.
                require(self.path in BUILT_IN_NAMES, message)
                print(f"Warning: {message}\nContinuing with the study's version.")
                return copy.read_bytes()
        return self.path.read_bytes()

    def import_module(self) -> ModuleType:
        """Execute self.source, so that the code that validates a run is the code that trains it."""
        module = ModuleType(f"sweep_script_{self.name}")
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module  # dataclasses and tyro look the module up by name
        sys.path.append(str(self.path.parent))  # the script may import a module beside it
        try:
            exec(compile(self.source, self.path, "exec"), vars(module))
        except Exception as error:
            raise ValueError(f"cannot import {self.path}: {error!r}") from None
        for name in ("Args", "validate_args", "estimate_memory_gb"):
            require(hasattr(module, name), f"{self.path} lacks {name}. Edit a current script.")
        return module


class Run:
    """One run's command and files. Its state is in its directory, where any sweep can read it."""

    def __init__(self, agent: Agent, args: Any, arguments: list[str], directory: Path) -> None:
        self.directory = directory
        self.script_path = agent.path
        self.source = agent.source
        self.memory_gb = agent.module.estimate_memory_gb(args)
        # Explicit even at their defaults, because --resume would keep the saved values.
        self.goal = f"--total-timesteps={args.total_timesteps} --eval-episodes={args.eval_episodes}"
        self.arguments = arguments + self.goal.split()
        self.copy_path = directory / agent.path.name
        self.log_path = directory / "output.log"
        self.finished_path = directory / "finished"  # holds the goal of an exit with status 0
        self.job_id_path = directory / "slurm-job-id"  # exists until a sweep sees the job end

    def is_finished(self) -> bool:
        return self.finished_path.exists() and self.finished_path.read_text() == self.goal

    def is_active(self) -> bool:
        with ExitStack() as stack:
            return not acquire_lock(self.directory / ".lock", stack)

    def start_process(self, thread_count: int, gpu: str = "") -> subprocess.Popen:
        """Start or resume the script, in a new session: only the sweep decides when it stops."""
        flag = "--resume" if (self.directory / "checkpoint.pt").exists() else "--run-dir"
        command = [sys.executable, "-u", str(self.copy_path), flag, str(self.directory)]
        if thread_count == 1:  # worker processes need a spare core; a later --async-envs overrides
            command.append("--no-async-envs")
        # The copy may import a module beside the original.
        import_paths = filter(None, [str(self.script_path.parent), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count))
        if gpu:
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        self.finished_path.unlink(missing_ok=True)
        with self.log_path.open("ab") as log:
            return subprocess.Popen(
                command + self.arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_for_exit(self, process: subprocess.Popen) -> int:
        if process.wait() == 0:
            self.finished_path.write_text(self.goal)
        return process.returncode

    def print_status(self, status: str) -> None:
        line = f"{time.strftime('%H:%M:%S')} {self.directory.name}: {status}\n"
        with suppress(OSError):  # a closed terminal must not prevent the checkpoints
            print(line, end="", flush=True)  # one write, so that threads do not interleave

    def format_failure(self) -> str:
        log = self.log_path.read_text("utf-8", "replace") if self.log_path.exists() else ""
        last_line = log.strip().rpartition("\n")[2]
        return f"Failed: {self.directory.name}: {last_line}\n  Log: {self.log_path}"


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def acquire_lock(path: Path, stack: ExitStack) -> bool:
    """Hold the lock until stack exits. Return False if another process holds it."""
    try:
        stack.enter_context(filelock.FileLock(path, timeout=0, fallback_to_soft=False))
    except OSError as error:  # any error but a timeout means a file system without locks
        return not isinstance(error, filelock.Timeout)
    return True


def parse_options(argv: list[str]) -> tuple[argparse.Namespace, list[list[str]]]:
    """Return the sweep's options, and the scripts' flags, each in a list with its values."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--env-ids", "--env-id", nargs="+", default=["BreakoutNoFrameskip-v4"], help="%(default)s")
    add("--agents", nargs="+", default=["ddqn", "dueling"], help="ddqn, dueling or .py files")
    add("--seeds", "--seed", nargs="+", type=int, default=[1], help="default: 1")
    add("--grid", nargs="+", action="extend", default=[], help="such as tau=0.5,1 cuda=true,false")
    add("--study-dir", type=Path, default="runs/study", help="default: runs/study")
    add("--parallel", type=int, help="most runs at once (default: what fits, or all on Slurm)")
    add("--partition", help="run on this Slurm partition (needs: pip install submitit)")
    add("--cpus", type=int, default=4, help="per Slurm job (default: 4)")
    add("--gpus", type=int, choices=(0, 1), default=0, help="per Slurm job (default: 0)")
    add("--minutes", type=int, default=240, help="time limit per Slurm job (default: 240)")

    flags: list[list[str]] = []
    for argument in argv:
        if argument.startswith("--") or not flags:
            flags.append([])
        flags[-1].append(argument)
    options = parser.parse_args([])
    # One flag at a time: argparse would take "--exp-name=a b" for a value of the flag before it.
    unknown_flags = [parser.parse_known_args(flag, options)[1] for flag in flags]
    options.study_dir = options.study_dir.expanduser().resolve()
    for name, minimum in {"parallel": 1, "cpus": 1, "minutes": 4}.items():
        value = getattr(options, name)
        require(value is None or value >= minimum, f"--{name} must be at least {minimum}.")
    return options, [flag for flag in unknown_flags if flag]


def parse_field_name(text: str) -> str:
    """Return "learning_rate" for "--learning-rate", or for "learning-rate=1e-4"."""
    return text.removeprefix("--").partition("=")[0].replace("-", "_")


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def sanitize_name(text: str) -> str:
    """Replace the characters that a file system, a shell or Slurm could interpret."""
    return re.sub(r"[^\w.+=-]", "-", text)


def load_agents(arguments: list[str], study_dir: Path) -> list[Agent]:
    paths: dict[str, Path] = {}  # by the name that labels the curve; a file system may fold case
    for argument in arguments:
        path = BUILT_IN_PATHS.get(argument) or Path(argument).expanduser().resolve()
        first_path = paths.setdefault(sanitize_name(path.stem).casefold(), path)
        require(first_path == path, f"--agents: {first_path} and {path} have the same name.")
    return [Agent(path, study_dir) for path in paths.values()]


def parse_grid(entries: list[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for entry in entries:
        name = parse_field_name(entry)
        require(name not in grid, f"--grid lists {format_flag(name)} twice.")
        grid[name] = [value.strip() for value in entry.partition("=")[2].split(",")]
        require(name and all(grid[name]), f"--grid {entry}: expected FLAG=VALUE,VALUE.")
    return grid


def find_field(flag: str, fields: set[str] | dict[str, Any]) -> str | None:
    """Return the one of fields that flag sets, if any."""
    name = parse_field_name(flag)
    return next((field for field in (name, name.removeprefix("no_")) if field in fields), None)


def validate_flags(agents: list[Agent], flags: list[list[str]], grid: dict[str, list[str]]) -> None:
    fields = {field for agent in agents for field in agent.field_types}
    for flag, *_ in flags:
        require(flag.startswith("--"), f"unexpected argument {flag}: expected a flag.")
        require(find_field(flag, fields), f"none of the agents has the flag {flag}.")
        require(not find_field(flag, grid), f"{flag} is given both as a flag and in --grid.")
    for name in grid:
        require(name in fields, f"--grid: none of the agents has the flag {format_flag(name)}.")
    for name in [*grid, *(parse_field_name(flag[0]) for flag in flags)]:
        message = f"a sweep does not take {format_flag(name)}. Use --env-ids, --seeds, --study-dir."
        require(name not in RESERVED_FIELDS, message)


def format_argument(agent: Agent, name: str, value: str) -> str:
    if agent.field_types[name] is not bool:
        return f"{format_flag(name)}={value}"
    is_boolean = value.lower() in ("true", "false")
    require(is_boolean, f"--grid: {format_flag(name)} must be true or false, not {value}.")
    return format_flag(name if value.lower() == "true" else f"no_{name}")


def build_runs(options: argparse.Namespace, flags: list[list[str]]) -> list[Run]:
    """Return the runs in starting order, each validated by its own script. Writes nothing."""
    grid = parse_grid(options.grid)
    agents = load_agents(options.agents, options.study_dir)
    validate_flags(agents, flags, grid)
    runs: dict[str, Run] = {}
    args_by_name: dict[str, Any] = {}
    for seed, env_id, agent in itertools.product(options.seeds, options.env_ids, agents):
        fields = [field for field in grid if field in agent.field_types]
        axes = [[format_argument(agent, field, value) for value in grid[field]] for field in fields]
        agent_flags = [flag for flag in flags if find_field(flag[0], agent.field_types)]
        for values in itertools.product(*axes):
            arguments = [f"--env-id={env_id}", f"--seed={seed}", *sum(agent_flags, []), *values]
            args = tyro.cli(agent.module.Args, args=arguments, prog=agent.path.name)
            # Sorted fields and parsed values, so that the spelling of --grid changes no name.
            settings = [f"{key.replace('_', '-')}={getattr(args, key)}" for key in sorted(fields)]
            name = sanitize_name("__".join([env_id, agent.name, *settings, str(seed)]))
            is_unique = args_by_name.setdefault(name.casefold(), args) == args
            require(is_unique, f"two different runs would share the directory {name}.")
            directory = options.study_dir / name
            resume = directory if (directory / "checkpoint.pt").exists() else None
            try:
                agent.module.validate_args(replace(args, resume=resume))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            runs[name] = Run(agent, args, arguments, directory)
    return list(runs.values())


def validate_local_runs(runs: list[Run]) -> None:
    total_gb = psutil.virtual_memory().total / 1e9
    for run in runs:
        message = f"{run.directory.name} needs {run.memory_gb:.1f} GB of memory"
        require(run.memory_gb < total_gb, f"{message}, of {total_gb:.1f}. Lower --buffer-size.")
        message = "Slurm jobs may be queued. Pass --partition, or delete the */slurm-job-id files."
        require(not run.job_id_path.exists(), message)


def run_locally(runs: list[Run], options: argparse.Namespace) -> None:
    active_runs = [run for run in runs if run.is_active()]
    run_gb = max(run.memory_gb for run in runs)
    memory_limit = int(psutil.virtual_memory().available / 1e9 / run_gb) + len(active_runs)
    core_count = torch.get_num_threads()
    worker_count = max(1, min(options.parallel or core_count, memory_limit, len(runs)))
    thread_count = max(1, core_count // worker_count)
    print(f"{worker_count} at a time, with {thread_count} of {core_count} threads each", flush=True)

    all_gpus = ",".join(map(str, range(torch.cuda.device_count())))
    gpu_cycle = itertools.cycle(os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(","))
    worker_gpus: dict[int, str] = defaultdict(lambda: next(gpu_cycle))  # "" if there is no GPU
    stop_event = threading.Event()

    def execute_run(run: Run) -> None:
        if run.is_active():
            run.print_status("waiting for the process that holds its .lock")
        while run.is_active() and not stop_event.is_set():
            stop_event.wait(0.5)
        if stop_event.is_set():
            return
        process = run.start_process(thread_count, worker_gpus[threading.get_ident()])
        run.print_status(f"started; log: {run.log_path}")
        while process.poll() is None:
            if stop_event.wait(0.05):
                process.terminate()
                run.print_status("stopping at a checkpoint. To resume, run the same command.")
                break
        exit_status = run.wait_for_exit(process)
        run.print_status("finished" if exit_status == 0 else f"exited with status {exit_status}")

    with ThreadPoolExecutor(worker_count) as pool:
        try:
            # Active runs go first, so that each occupies a worker while it holds its memory.
            list(pool.map(execute_run, sorted(runs, key=lambda run: run not in active_runs)))
        finally:
            stop_event.set()


def write_report(study_dir: Path) -> bool:
    """Plot and tabulate every run in study_dir. Return whether all three files were written."""
    # Given study_dir itself, the plot would read the previous games.csv as well.
    run_dirs = sorted(str(path) for path in study_dir.iterdir() if path.is_dir())
    outputs = ["--out=curves.png", "--csv=games.csv", "--table=table.md"]
    command = [sys.executable, str(ROOT / "plots/plot_curves.py"), *run_dirs, *outputs]
    return subprocess.run(command, cwd=study_dir).returncode == 0


def run_sweep(argv: list[str]) -> None:
    options, flags = parse_options(argv)
    runs = build_runs(options, flags)
    pending_runs = [run for run in runs if not run.is_finished()]
    if options.partition:
        import sweep_slurm  # imports submitit, which is optional

        is_literal = not set(str(options.study_dir)) & set("%\\\n")
        require(is_literal, "on Slurm, --study-dir cannot contain %, a backslash or a newline.")
    else:
        validate_local_runs(pending_runs)

    with ExitStack() as stack:
        is_locked = acquire_lock(options.study_dir / ".sweep.lock", stack)
        require(is_locked, f"another sweep is using {options.study_dir}.")
        for run in runs:
            run.directory.mkdir(parents=True, exist_ok=True)
            if not run.copy_path.exists() or run.copy_path.read_bytes() != run.source:
                run.copy_path.write_bytes(run.source)
        print(f"{len(pending_runs)} of {len(runs)} runs to do in {options.study_dir}", flush=True)
        if pending_runs:
            execute_runs = sweep_slurm.run_jobs if options.partition else run_locally
            execute_runs(pending_runs, options)
        failures = [run.format_failure() for run in runs if not run.is_finished()]
        print(f"{len(runs) - len(failures)} of {len(runs)} runs finished.", flush=True)
        if not write_report(options.study_dir):
            failures.append("Failed: could not write all of curves.png, games.csv and table.md.")
    if failures:
        sys.exit("\n".join(failures))


def main(argv: list[str]) -> None:
    try:
        run_sweep(argv)
    except (ValueError, OSError, ImportError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    for number in signal.Signals:
        is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as under nohup
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and not is_ignored:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    main(sys.argv[1:])
