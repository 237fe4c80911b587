"""Which runs a command line gives, and which command lines are refused. Nothing trains here."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
import sweep
from support import ROOT
from sweep_support import get_failure_message, write_stub


def plan_runs(command):
    """Return {directory name after the env_id: the run's arguments}."""
    runs = sweep.build_runs(*sweep.parse_options(shlex.split(command)))
    return {run.directory.name.partition("__")[2]: run.arguments for run in runs}


def test_runs_start_seed_by_seed_and_a_repeat_runs_once():
    runs = plan_runs(f"--seeds 2 1 2 --agents ddqn dueling {shlex.quote(str(ROOT))}/ddqn_atari.py")
    assert list(runs) == ["ddqn__2", "dueling__2", "ddqn__1", "dueling__1"]


def test_a_flag_goes_to_the_agents_that_have_it():
    write_stub()
    runs = plan_runs("--agents ddqn dueling stub.py --aggregation max --failing_seed=2 --no-double")
    assert [name for name in runs if "--aggregation" in runs[name]] == ["dueling__1"]
    assert [name for name in runs if "--failing_seed=2" in runs[name]] == ["stub__1"]
    assert [name for name in runs if "--no-double" in runs[name]] == ["ddqn__1", "dueling__1"]


def test_a_grid_varies_the_flags_that_each_agent_has():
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


def test_the_spelling_of_a_grid_changes_no_directory():
    first = plan_runs("--agents ddqn --grid learning-rate=1e-4 tau=1")
    second = plan_runs("--agents ddqn --grid tau=1.0 --grid learning_rate=0.0001,1e-4")
    assert list(first) == list(second) == ["ddqn__learning-rate=0.0001__tau=1.0__1"]


def test_special_characters_are_replaced_in_names_and_preserved_in_arguments():
    shutil.copy(ROOT / "ddqn_atari.py", "my [v2]%j.py")
    flags = "'--wandb-entity=a $(b)' --grid exp-name=../x --env-id ALE/Pong-v5"
    argv = shlex.split(f"--agents 'my [v2]%j.py' {flags}")
    (run,) = sweep.build_runs(*sweep.parse_options(argv))
    assert run.directory.name == "ALE-Pong-v5__my--v2--j__exp-name=..-x__1"
    assert {"--wandb-entity=a $(b)", "--exp-name=../x"} <= set(run.arguments)


def test_a_copy_named_like_a_built_in_agent_gets_its_own_directory():
    write_stub("ddqn.py")
    assert list(plan_runs("--agents ddqn ddqn.py")) == ["ddqn__1", "ddqn.py__1"]


def test_a_built_in_agent_keeps_the_version_that_the_study_started_with(capsys):
    copy_path = Path("runs/study/Pong__ddqn__1/ddqn_atari.py")
    copy_path.parent.mkdir(parents=True)
    write_stub(copy_path)
    copy_path.with_name("checkpoint.pt").touch()
    (run,) = sweep.build_runs(*sweep.parse_options(["--agents", "ddqn", "--seeds", "2"]))
    assert run.source == copy_path.read_bytes()
    assert "Continuing with the study's version" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command, cause",
    [
        ("--env-ids PongNoFrameskip-v4 Pnog-v4", "--env-id Pnog-v4"),
        ("--no-such-flag 1", "none of the agents has the flag --no-such-flag"),
        ("--agents ddqn --aggregation max", "none of the agents has the flag --aggregation"),
        ("huber.py", "unexpected argument huber.py"),
        ("--gamma 2", "--gamma must be"),
        ("--run-dir x", "does not take --run-dir"),
        ("--env_id PongNoFrameskip-v4", "does not take --env-id"),
        ("--parallel 0", "--parallel must be at least 1"),
        ("--cpus 0", "--cpus must be at least 1"),
        ("--minutes 3", "--minutes must be at least 4"),
        ("--partition test --study-dir 100%j", "--study-dir cannot contain %"),
        ("--buffer-size 1000000000 --total-timesteps 1000000000", "GB of memory"),
        ("--agents duelling", "duelling: expected ddqn, dueling or an existing .py file"),
        ("--agents a/huber.py b/huber.py", "huber.py have the same name"),
        ("--agents ddqn a/ddqn_atari.py", "ddqn_atari.py have the same name"),
        ("--agents broken.py", "broken.py: SyntaxError"),
        ("--agents outdated.py", "outdated.py lacks validate_args"),
        ("--grid gamma", "--grid gamma: expected FLAG=VALUE,VALUE"),
        ("--grid gamma=0.9,", "--grid gamma=0.9,: expected FLAG=VALUE,VALUE"),
        ("--grid gamma=0.9 gamma=0.8", "--grid lists --gamma twice"),
        ("--grid gama=0.9", "none of the agents has the flag --gama"),
        ("--grid gamma=0.9,2", "--gamma must be"),
        ("--grid double=yes", "--double must be true or false, not yes"),
        ("--grid double=true --no-double", "--no-double is given both as a flag and in --grid"),
        ("--grid no-double=true", "none of the agents has the flag --no-double"),
        ("--grid seed=1,2", "does not take --seed"),
        ("--grid exp-name=a/b,a:b", "would share the directory"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(command, cause):
    for path in ("a/huber.py", "b/huber.py", "a/ddqn_atari.py"):
        write_stub(path)
    Path("broken.py").write_text("def train(")
    Path("outdated.py").write_text("class Args: ...")
    paths = set(Path().rglob("*"))
    assert cause in get_failure_message(command.split())
    assert set(Path().rglob("*")) == paths


@pytest.mark.parametrize("command", ["--aggregation median", "--grid aggregation=mean,median"])
def test_a_value_of_the_wrong_type_is_refused(command, capsys):
    with pytest.raises(SystemExit) as error:
        sweep.main(command.split())
    assert error.value.code == 2
    assert "invalid choice 'median'" in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_partition_without_submitit_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "submitit", None)  # as if it were not installed
    monkeypatch.delitem(sys.modules, "sweep_slurm", raising=False)
    assert "submitit" in get_failure_message(["--agents", "ddqn", "--partition", "test"])
