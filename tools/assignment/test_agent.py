"""Run with `pytest`, or `pytest -k task_1` for one task."""

import agent
import numpy as np
import pytest
import torch
from torch import nn


class TableNetwork(nn.Module):
    """Maps the observation [i] to row i of a table."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(torch.tensor(rows, dtype=torch.float32))

    def forward(self, obs):
        return self.rows[obs[:, 0].long()]


def compute_target():
    online = TableNetwork([[1, 5, 0], [4, 3, 2], [1, 5, 0]])
    target = TableNetwork([[10, 2, 0], [6, 7, 1], [10, 2, 0]])
    reward = torch.tensor([1.0, 0.0, -1.0])
    discount = torch.tensor([0.99, 0.5, 0.0])  # the third transition is terminal
    return agent.double_q_target(online, target, reward, discount, torch.tensor([[0], [1], [2]]))


def test_task_1_gives_one_target_for_each_transition():
    assert compute_target().shape == (3,)


def test_task_1_separates_selection_from_evaluation():
    hint = "A first value of 10.9 or 5.95 comes from one network alone; 1.99 has the roles swapped."
    assert compute_target().tolist() == pytest.approx([2.98, 3, -1]), hint


def test_task_1_passes_no_gradient():
    assert not compute_target().requires_grad


@pytest.mark.parametrize(
    "aggregation, expected_q",
    [("mean", [[0, 2, 1], [-8, 2, 12]]), ("max", [[-1, 1, 0], [-18, -8, 2]])],
)
def test_task_2_aggregates_each_state_separately(aggregation, expected_q):
    value = torch.tensor([[1.0], [2.0]])
    advantage = torch.tensor([[1.0, 3.0, 2.0], [10.0, 20.0, 30.0]])
    network = agent.QNetwork(3, aggregation)
    network.compute_streams = lambda obs: (value, advantage)
    assert network(torch.zeros(2, 4, 84, 84, dtype=torch.uint8)).tolist() == expected_q


@pytest.mark.parametrize(
    "aggregation, expected_gradient",
    [("mean", [0.75, -0.25, -0.25, -0.25]), ("max", [1, 0, 0, -1])],
)
def test_task_2_trains_both_streams(aggregation, expected_gradient):
    value = torch.zeros(1, 1, requires_grad=True)
    advantage = torch.tensor([[1.0, 2.0, 3.0, 4.0]], requires_grad=True)
    network = agent.QNetwork(4, aggregation)
    network.compute_streams = lambda obs: (value, advantage)
    network(torch.zeros(1, 4, 84, 84, dtype=torch.uint8))[0, 0].backward()
    assert value.grad.tolist() == [[1]]
    assert advantage.grad.tolist() == [expected_gradient]


def select_actions(epsilon, seed=0):
    """Act in 8,000 environments. Action 2 is best in the even ones, and action 0 in the others."""
    network = TableNetwork([[0, 0, 1, 0, 0], [5, 4, 3, 2, 1]])
    obs = np.array([[0], [1]] * 4000, np.uint8)
    return agent.epsilon_greedy(network, obs, 5, epsilon, np.random.default_rng(seed))


def test_task_3_returns_one_integer_for_each_environment():
    actions = select_actions(epsilon=0.5)
    assert isinstance(actions, np.ndarray)
    assert (actions.shape, actions.dtype.kind) == ((8000,), "i")


def test_task_3_is_greedy_at_epsilon_0():
    assert select_actions(epsilon=0).tolist() == [2, 0] * 4000


@pytest.mark.parametrize(
    "epsilon, expected_frequencies", [(0.5, [0.1, 0.1, 0.6, 0.1, 0.1]), (1, [0.2] * 5)]
)
def test_task_3_explores_in_each_environment_independently(epsilon, expected_frequencies):
    frequencies = np.bincount(select_actions(epsilon)[::2], minlength=5) / 4000
    assert frequencies.tolist() == pytest.approx(expected_frequencies, abs=0.03)


def test_task_3_draws_its_random_numbers_from_rng():
    assert np.array_equal(select_actions(0.5, seed=1), select_actions(0.5, seed=1))
    assert not np.array_equal(select_actions(0.5, seed=1), select_actions(0.5, seed=2))


def test_all_tasks_together_train_on_breakout():
    args = agent.Args(total_timesteps=128, num_envs=2, learning_starts=0, async_envs=False)
    state = agent.TrainingState(args, agent.make_envs(args))
    *_, (_, metrics) = agent.run_training_loop(args, state)
    assert metrics["losses/td_loss"].isfinite()
    assert state.online.value[-1].bias.item() != 0  # it starts at 0
