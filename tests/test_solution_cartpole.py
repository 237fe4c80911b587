from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from plot_support import get_legends
from solution_support import apply_solution
from support import have_same_weights, load_file, make_test_args, train_until_interrupt


@pytest.fixture(scope="module")
def solution(tmp_path_factory):
    return apply_solution("cartpole", tmp_path_factory.mktemp("cartpole"))


@pytest.mark.slow
def test_the_default_run_learns_and_can_be_evaluated_and_plotted(solution):
    solution.main(["--run-dir", "run", "--no-cuda"])
    scores = solution.evaluate_file(Path("run/model.pt"), solution.Args(cuda=False))
    assert np.mean(scores) > 100  # random actions score about 22
    (legend_entry,) = get_legends("run")["CartPole-v1"]
    assert "cartpole" in legend_entry


def test_a_stopped_run_resumes_to_the_same_weights(solution, monkeypatch):
    # With a short time limit, games in progress reach it after the resume.
    monkeypatch.setattr(gym.spec("CartPole-v1"), "max_episode_steps", 12)
    solution.train(make_test_args(solution, run_dir="uninterrupted"))
    train_until_interrupt(solution, make_test_args(solution, run_dir="resumed"), iteration=55)
    solution.train(make_test_args(solution, resume="resumed"))
    assert have_same_weights("uninterrupted", "resumed")
    assert load_file("uninterrupted")["scores"] == load_file("resumed")["scores"]


def test_another_task_is_rejected(solution):
    with pytest.raises(ValueError, match="only CartPole"):
        solution.train(make_test_args(solution, env_id="Acrobot-v1"))
