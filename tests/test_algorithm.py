import copy

import numpy as np
import pytest
import torch
from torch import nn

import dueling_ddqn_atari as agent


class ConstantNetwork(nn.Module):
    """A network with fixed outputs."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(torch.tensor(rows, dtype=torch.float32))

    def forward(self, obs):
        return self.rows.expand(len(obs), -1)


def make_frames(count):
    return torch.randint(
        256, (count, 4, 84, 84), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )


def test_online_network_selects_and_target_network_evaluates(script):
    y = script.double_q_target(
        ConstantNetwork([[1, 5]]),
        ConstantNetwork([[10, 2]]),
        torch.ones(2),
        torch.tensor([0.99, 0]),
        make_frames(2),
    )
    assert y.tolist() == pytest.approx([2.98, 1])
    assert not y.requires_grad


@pytest.mark.parametrize(
    "double, terminated, y", [(True, False, 2.98), (False, False, 10.9), (True, True, 1)]
)
def test_update_moves_the_taken_action_towards_the_target(double, terminated, y):
    online = ConstantNetwork([[1, 5]])
    target = ConstantNetwork([[10, 2]])
    batch = (
        make_frames(1),
        torch.tensor([1]),
        torch.ones(1),
        torch.tensor([terminated]),
        make_frames(1),
    )
    optimizer = torch.optim.SGD(online.parameters(), 0.1)
    metrics = agent.update_network(online, target, optimizer, batch, agent.Args(double=double))
    gradient = np.clip(2 * (5 - y), -10, 10)
    assert online.rows[0].tolist() == pytest.approx([1, 5 - 0.1 * gradient])
    assert metrics["losses/td_loss"].item() == pytest.approx((5 - y) ** 2)
    assert target.rows.grad is None


@pytest.mark.parametrize(
    "aggregation, q", [("mean", [[0, 2], [-3, 7]]), ("max", [[-1, 1], [-8, 2]])]
)
def test_advantages_are_centred_within_each_state(aggregation, q):
    network = agent.QNetwork(2, aggregation)
    network.value = ConstantNetwork([[1], [2]])
    network.advantage = ConstantNetwork([[1, 3], [10, 20]])
    assert network(make_frames(2)).tolist() == q


def test_network_has_the_shape_of_the_papers(script):
    network = script.QNetwork(9)
    trunk = 8_224 + 32_832 + 36_928
    hidden = 3137 * 512
    expected = trunk + hidden + 513 * 9 + (hidden + 513 if script is agent else 0)
    assert sum(weight.numel() for weight in network.parameters()) == expected
    assert network(make_frames(3)).shape == (3, 9)
    assert network(make_frames(3)).abs().max() < 0.1


def test_network_scales_pixels_and_does_not_modify_its_input(script):
    network = script.QNetwork(4)
    trunk_inputs = []
    network.trunk.register_forward_pre_hook(lambda _, inputs: trunk_inputs.append(inputs[0]))
    obs = make_frames(2).float().contiguous(memory_format=torch.channels_last)
    before = copy.deepcopy(obs)
    network(obs)
    assert torch.equal(obs, before)
    assert torch.allclose(trunk_inputs[0], before / 255)


@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
def test_each_environment_explores_independently(epsilon):
    actions = agent.epsilon_greedy(
        ConstantNetwork([[0, 0, 1, 0]]), np.zeros((8000, 1)), 4, epsilon, np.random.default_rng(0)
    )
    frequencies = np.bincount(actions, minlength=4) / 8000
    assert frequencies == pytest.approx(
        epsilon / 4 + (1 - epsilon) * np.array([0, 0, 1, 0]), abs=0.02
    )


def test_epsilon_decays_linearly():
    epsilons = [agent.compute_epsilon(1, 0.2, 100, step) for step in (0, 50, 100, 999)]
    assert epsilons == pytest.approx([1, 0.6, 0.2, 0.2])
    assert agent.compute_epsilon(1, 0.2, duration=0, step=0) == 0.2
