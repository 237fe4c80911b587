"""Which runs a command line gives, and which command lines are refused. Nothing trains here."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import sweep
from support import ROOT
from sweep_support import get_failure_message, write_variant


@pytest.fixture
def plan_runs(monkeypatch):
    """Return a function from a command line to {directory name after the game: the run's flags}."""
    runs = []

    def record_runs(options, planned_runs):
        runs[:] = planned_runs
        return []

    def plan(command):
        sweep.main(["--buffer-size=1000", *shlex.split(command)])
        return {run.run_dir.name.partition("__")[2]: run.arguments for run in runs}

    monkeypatch.setattr(sweep, "run_study", record_runs)
    monkeypatch.setattr(sweep, "write_report", lambda study_dir: True)
    return plan


def test_runs_start_seed_by_seed_and_a_repeat_runs_once(plan_runs):
    runs = plan_runs(f"--seeds 2 1 2 --agents ddqn dueling {shlex.quote(str(ROOT))}/ddqn_atari.py")
    assert list(runs) == ["ddqn__2", "dueling__2", "ddqn__1", "dueling__1"]


def test_a_flag_goes_to_the_agents_that_have_it(plan_runs):
    write_variant("huber.py")
    runs = plan_runs("--agents ddqn dueling huber.py --aggregation max --huber_delta=2 --no-double")
    assert [name for name in runs if "--aggregation" in runs[name]] == ["dueling__1"]
    assert [name for name in runs if "--huber_delta=2" in runs[name]] == ["huber__1"]
    assert all("--no-double" in arguments for arguments in runs.values())


def test_a_grid_varies_the_flags_that_each_agent_has(plan_runs):
    runs = plan_runs("--grid double=true,False aggregation=mean,max")
    assert list(runs) == [
        "ddqn__double=True__1",
        "ddqn__double=False__1",
        "dueling__aggregation=mean__double=True__1",
        "dueling__aggregation=max__double=True__1",
        "dueling__aggregation=mean__double=False__1",
        "dueling__aggregation=max__double=False__1",
    ]
    arguments = runs["dueling__aggregation=max__double=False__1"]
    assert {"--no-double", "--aggregation=max"} <= set(arguments)


def test_the_spelling_of_a_grid_changes_no_directory(plan_runs):
    first = plan_runs("--agents ddqn --grid learning-rate=1e-4 tau=1")
    second = plan_runs("--agents ddqn --grid tau=1.0 --grid learning_rate=0.0001,1e-4")
    assert list(first) == list(second) == ["ddqn__learning-rate=0.0001__tau=1.0__1"]


def test_text_stays_text(plan_runs):
    write_variant("my [v2]%j.py")
    runs = plan_runs(
        "--agents 'my [v2]%j.py' '--wandb-entity=a $(b)' --grid exp-name=../x --env-id ALE/Pong-v5"
    )
    (run_dir,) = Path("runs/study").glob("*__1")
    assert run_dir.name == "ALE-Pong-v5__my--v2--j__exp-name=..-x__1"
    (arguments,) = runs.values()
    assert {"--wandb-entity=a $(b)", "--exp-name=../x"} <= set(arguments)


def test_a_copy_named_like_a_built_in_agent_gets_its_own_directory(plan_runs):
    write_variant("ddqn.py")
    assert list(plan_runs("--agents ddqn ddqn.py")) == ["ddqn__1", "ddqn.py__1"]


def test_a_script_may_change_until_one_of_its_runs_starts(plan_runs):
    path = write_variant("huber[1].py")
    plan_runs("--agents huber[1].py")
    path.write_bytes(path.read_bytes() + b"# an edit\n")
    plan_runs("--agents huber[1].py")
    (copy_path,) = Path("runs/study").glob("*/*.py")
    assert copy_path.read_bytes() == path.read_bytes()

    copy_path.with_name("checkpoint.pt").touch()
    other_path = write_variant("other/huber[1].py")
    assert "differs from the version" in get_failure_message(["--agents", str(other_path)])


@pytest.mark.parametrize(
    "command, cause",
    [
        ("--env-ids PongNoFrameskip-v4 Pnog-v4 --buffer-size 1000", "--env-id Pnog-v4"),
        ("--no-such-flag 1", "none of the agents has the flag --no-such-flag"),
        ("--agents ddqn --aggregation max", "none of the agents has the flag --aggregation"),
        ("huber.py", "unexpected argument huber.py"),
        ("--gamma 2", "--gamma must be at most 1"),
        ("--run-dir x", "does not take --run-dir. Use --study-dir"),
        ("--env_id PongNoFrameskip-v4", "does not take --env-id. Use --env-ids"),
        ("--parallel 0", "--parallel must be at least 1"),
        ("--cpus 0", "--cpus must be at least 1"),
        ("--minutes 3", "--minutes must be at least 4"),
        ("--partition test --study-dir 100%j", "--study-dir cannot contain %"),
        ("--buffer-size 1000000000 --total-timesteps 1000000000", "GB of memory"),
        ("--agents duelling", "--agents duelling: expected ddqn, dueling or an existing .py file"),
        ("--agents a/huber.py b/huber.py", "huber.py have the same name"),
        ("--agents ddqn a/ddqn_atari.py", "ddqn_atari.py have the same name"),
        ("--agents broken.py", "broken.py: SyntaxError"),
        ("--agents outdated.py", "does not define validate_args, estimate_memory_gb"),
        ("--grid gamma", "--grid gamma: expected FLAG=VALUE,VALUE"),
        ("--grid gamma=0.9,", "--grid gamma=0.9,: expected FLAG=VALUE,VALUE"),
        ("--grid gamma=0.9 gamma=0.8", "--grid lists --gamma twice"),
        ("--grid gama=0.9", "none of the agents has the flag --gama"),
        ("--grid gamma=0.9,2 --buffer-size 1000", "--gamma must be at most 1"),
        ("--grid double=yes", "--double must be true or false, not yes"),
        ("--grid double=true --no-double", "--no-double is given both as a flag and in --grid"),
        ("--grid seed=1,2", "Use --seeds"),
        ("--grid exp-name=a/b,a:b --buffer-size 1000", "would share the directory"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(command, cause):
    for path in ("a/huber.py", "b/huber.py", "a/ddqn_atari.py"):
        write_variant(path)
    Path("broken.py").write_text("def train(")
    Path("outdated.py").write_text("class Args: ...")
    paths = set(Path().rglob("*"))
    assert cause in get_failure_message(command.split())
    assert set(Path().rglob("*")) == paths


@pytest.mark.parametrize("command", ["--aggregation median", "--grid aggregation=mean,median"])
def test_a_value_of_the_wrong_type_is_refused(command, capsys):
    with pytest.raises(SystemExit) as error:
        sweep.main(["--buffer-size=1000", *command.split()])
    assert error.value.code == 2
    assert "invalid choice 'median'" in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_only_a_partition_needs_submitit():
    code = "\n".join(
        [
            "import sys",
            "sys.modules['submitit'] = None",  # as if it were not installed
            "import sweep",
            "sweep.main(['--partition', 'test'])",
        ]
    )
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=ROOT / "tools", capture_output=True, text=True)
    assert result.stderr == "Error: --partition needs submitit: pip install submitit\n"
