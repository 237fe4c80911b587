"""The generated assignment works without the checkout, and its tests grade each task."""

import os
import re
import subprocess
import sys
from pathlib import Path

import make_assignment
import pytest
from plot_support import load_runs
from support import import_file, read_scalars, write_edited_copy

import dueling_ddqn_atari


def run_in_assignment(*argv):
    environment = os.environ | {"PYTHONPATH": ""}
    command = [sys.executable, *argv]
    return subprocess.run(command, cwd="course", env=environment, capture_output=True, text=True)


def list_failures():
    output = run_in_assignment("-m", "pytest", "-q", "--tb=no").stdout
    return output, re.findall(r"^FAILED test_agent.py::test_(task_\d|all)", output, re.MULTILINE)


def test_the_unsolved_form_holds_no_answer_and_no_unused_flag():
    make_assignment.main(["course"])
    source = Path("course/agent.py").read_text("utf-8")
    for path in Path("course").iterdir():
        assert not re.search(r"\.argmax\(|baseline\b|\bis_greedy", path.read_text("utf-8"))
    assert source.count("raise NotImplementedError") == 3
    assert not re.search("checkpoint|wandb|tqdm|filelock|cuda_graphs|Part 2", source)
    assert "opencv" in Path("course/requirements.txt").read_text()
    assert hasattr(import_file(Path("course/agent.py"), "assignment_agent"), "main")


@pytest.mark.slow
def test_the_unsolved_form_fails_every_test():
    make_assignment.main(["course"])
    output, failures = list_failures()
    assert set(failures) == {"task_1", "task_2", "task_3", "all"}
    assert "passed" not in output


@pytest.mark.slow
def test_the_solved_form_passes_its_tests():
    make_assignment.main(["course", "--solved"])
    result = run_in_assignment("-m", "pytest", "-q")
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_each_mistake_fails_the_tests_of_its_task():
    make_assignment.main(["course", "--solved"])
    mistakes = [
        ("next_value = target(next_obs)", "next_value = online(next_obs)"),
        ("advantage.mean(dim=1, keepdim=True)", "advantage.mean()"),
        ("rng.random(len(obs)) >= epsilon", "np.full(len(obs), rng.random() >= epsilon)"),
    ]
    write_edited_copy("course/agent.py", "course/agent", *mistakes)
    assert set(list_failures()[1]) == {"task_1", "task_2", "task_3"}


@pytest.mark.slow
def test_the_solved_form_trains_the_weights_of_the_script():
    make_assignment.main(["course", "--solved"])
    flags = "--total-timesteps 600 --num-envs 2 --learning-starts 500 --batch-size 4 --no-cuda"
    assert run_in_assignment("agent.py", *flags.split()).returncode == 0
    dueling_ddqn_atari.main([*flags.split(), "--run-dir=script", "--eval-episodes=0"])
    (run_dir,) = Path("course/runs").iterdir()
    weights = dueling_ddqn_atari.load_model(run_dir / "model.pt").state_dict()
    expected_weights = dueling_ddqn_atari.load_model("script/model.pt").state_dict()
    assert all(weights[name].equal(expected_weights[name]) for name in expected_weights)
    for tag in "charts/episodic_return", "charts/episodic_length", "losses/td_loss":
        assert read_scalars(run_dir, tag) == read_scalars("script", tag) != []
    assert list(load_runs(run_dir)) == [("BreakoutNoFrameskip-v4", "agent", 1)]


def test_existing_work_is_not_overwritten():
    Path("agent.py").write_text("a student's work")
    with pytest.raises(SystemExit, match="agent.py exists"):
        make_assignment.main(["."])
    assert [path.read_text() for path in Path().iterdir()] == ["a student's work"]
