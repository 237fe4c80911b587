"""Run a study of games x agents x settings x seeds, on this machine or on Slurm.

    python tools/sweep.py --env-ids BreakoutNoFrameskip-v4 EnduroNoFrameskip-v4 --seeds 1 2 3
    python tools/sweep.py --agents ddqn my_variant.py --grid learning-rate=1e-4,2.5e-4

It ends with curves.png, games.csv and table.md in the study directory. Any other flag goes to the
agents that have it. To resume a study, run the same command again.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import psutil
from sweep_agent import BUILT_IN_SCRIPTS, ROOT, load_agents
from sweep_copies import check_scripts_are_unchanged, save_script_copies
from sweep_flags import group_flags, parse_grid
from sweep_local import LocalLauncher
from sweep_plan import build_runs
from sweep_run import StudyRun, read_last_line
from sweep_status import get_active_states, is_finished
from sweep_supervisor import Launcher, Supervisor, print_message

from ddqn_atari import Args, InputError, defer_stop_signals, lock_file


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--env-ids",
        "--env-id",
        nargs="+",
        default=[Args.env_id],
        help=f"games, in the order to run them (default: {Args.env_id})",
    )
    parser.add_argument(
        "--agents",
        nargs="+",
        default=list(BUILT_IN_SCRIPTS),
        help="ddqn, dueling, or the path of a copy of either script (default: ddqn dueling)",
    )
    parser.add_argument("--seeds", "--seed", nargs="+", type=int, default=[1], help="default: 1")
    parser.add_argument(
        "--grid",
        nargs="+",
        action="extend",
        default=[],
        metavar="FLAG=VALUE,VALUE",
        help="run every combination of these values, such as gamma=0.9,0.99 double=true,false",
    )
    parser.add_argument("--study-dir", type=Path, default="runs/study", help="default: runs/study")
    parser.add_argument(
        "--parallel",
        type=int,
        help="most runs at once (default: what cores and memory allow, or all on Slurm)",
    )
    slurm = parser.add_argument_group("Slurm")
    slurm.add_argument("--partition", help="submit the runs to this partition")
    slurm.add_argument("--cpus", type=int, default=4, help="per job (default: 4)")
    slurm.add_argument("--gpus", type=int, choices=(0, 1), default=0, help="per job (default: 0)")
    slurm.add_argument(
        "--minutes",
        type=int,
        default=240,
        help="time limit, before which a job saves and is requeued (default: 240)",
    )
    return parser


def parse_options(argv: list[str]) -> tuple[argparse.Namespace, list[list[str]]]:
    """Return the sweep's own options, and the other flags, each with its values."""
    parser = build_parser()
    options = parser.parse_args([])
    script_flags = []
    # One flag at a time: argparse would take "--exp-name=a b" for a value of the flag before it.
    for flag in group_flags(argv):
        _, unknown_arguments = parser.parse_known_args(flag, options)
        if unknown_arguments:
            script_flags.append(unknown_arguments)
    options.study_dir = options.study_dir.expanduser().resolve()
    return options, script_flags


def validate_options(options: argparse.Namespace) -> None:
    if options.parallel is not None and options.parallel < 1:
        raise InputError(f"--parallel must be at least 1, not {options.parallel}.")
    if options.cpus < 1:
        raise InputError(f"--cpus must be at least 1, not {options.cpus}.")
    if options.minutes < 4:
        raise InputError("--minutes must be at least 4: a job stops up to 3 minutes early to save.")
    if not options.partition:
        return
    if not importlib.util.find_spec("submitit"):
        raise InputError("--partition needs submitit: pip install submitit")
    if any(character in str(options.study_dir) for character in "%\\\n"):
        raise InputError(
            "with --partition, --study-dir cannot contain %, a backslash or a newline: "
            f"Slurm interprets them in {str(options.study_dir)!r}."
        )
    if not shutil.which("sbatch"):
        raise InputError("--partition needs Slurm, but sbatch is not on the PATH.")


def make_launcher(options: argparse.Namespace, runs: list[StudyRun], active_count: int) -> Launcher:
    if options.partition:
        from sweep_slurm import SlurmLauncher  # imports submitit, which is optional

        return SlurmLauncher(
            options.parallel, options.partition, options.cpus, options.gpus, options.minutes
        )
    run_memory_gb = max(run.memory_gb for run in runs)
    available_gb = psutil.virtual_memory().available / 1e9 + run_memory_gb * active_count
    return LocalLauncher(len(runs), options.parallel, run_memory_gb, available_gb)


def run_study(options: argparse.Namespace, runs: list[StudyRun]) -> list[StudyRun]:
    """Start, resume or watch each unfinished run. Return the runs that failed."""
    active_states = get_active_states([run.run_dir for run in runs])
    remaining_runs = [run for run in runs if run.run_dir in active_states or not is_finished(run)]
    counts = f"{len(runs) - len(remaining_runs)} finished, {len(active_states)} active"
    print_message(f"{len(runs)} runs in {options.study_dir}: {counts}")
    if not remaining_runs:
        return []
    launcher = make_launcher(options, remaining_runs, len(active_states))
    with defer_stop_signals() as stop_signals:
        return Supervisor(remaining_runs, launcher).supervise_runs(stop_signals)


def write_report(study_dir: Path) -> bool:
    """Plot and tabulate every run in study_dir. Return whether all three files were written."""
    run_dirs = sorted(path for path in study_dir.iterdir() if path.is_dir())
    outputs = [
        f"--out={study_dir / 'curves.png'}",
        f"--csv={study_dir / 'games.csv'}",
        f"--table={study_dir / 'table.md'}",
    ]
    result = subprocess.run([sys.executable, ROOT / "plots/plot_curves.py", *run_dirs, *outputs])
    return result.returncode == 0


def format_failure(run: StudyRun) -> str:
    return f"Failed: {run.run_dir.name}: {read_last_line(run.log_path)}\n  Log: {run.log_path}"


def run_sweep(argv: list[str]) -> list[str]:
    """Return a message for each failure. Nothing is written until all input is validated."""
    options, script_flags = parse_options(argv)
    validate_options(options)
    grid = parse_grid(options.grid)
    agents = load_agents(options.agents)
    check_scripts_are_unchanged(agents, options.study_dir)
    runs = build_runs(options, agents, script_flags, grid)

    options.study_dir.mkdir(parents=True, exist_ok=True)
    with lock_file(options.study_dir / ".sweep.lock"):
        save_script_copies(agents, runs)
        failed_runs = run_study(options, runs)
        print_message(f"{len(runs) - len(failed_runs)} of {len(runs)} runs finished.")
        failures = [format_failure(run) for run in failed_runs]
        if not write_report(options.study_dir):
            failures.append("Failed: could not write all of curves.png, games.csv and table.md.")
    return failures


def main(argv: list[str]) -> None:
    try:
        failures = run_sweep(argv)
    except (InputError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(sys.argv[1:])
