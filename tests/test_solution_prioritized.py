import numpy as np
import pytest
import torch
from solution_support import (
    import_small_solution,
    locate_step,
    make_one_pixel_replay,
    make_random_replay,
)
from support import (
    count_updates,
    have_same_weights,
    make_test_args,
    read_scalars,
    record_calls,
    train_until_interrupt,
    write_edited_copy,
)
from variant_checks import check_resume


@pytest.fixture(scope="module")
def solution(tmp_path_factory):
    return import_small_solution("prioritized", tmp_path_factory.mktemp("prioritized"))


def add_steps(replay, step_count):
    """Add steps without an episode end to a replay buffer of one-pixel frames."""
    zeros = np.zeros(replay.num_envs, int)
    no_end = np.zeros(replay.num_envs, bool)
    for _ in range(step_count):
        replay.add(np.zeros((replay.num_envs, 4), np.int64), zeros, zeros, no_end, no_end)


@pytest.fixture
def replay(solution):
    """Four transitions, in rows 3 and 4, with priorities 1, 2, 3 and 4."""
    replay = make_one_pixel_replay(solution, 20, 2)
    add_steps(replay, 3)
    indices = (np.array([3, 3, 4, 4]), np.array([0, 1, 0, 1]))
    replay.update_priorities(indices, torch.tensor([1.0, 4.0, 9.0, 16.0]), alpha=0.5)
    return replay


def test_transitions_are_sampled_in_proportion_to_their_priorities(replay):
    rows, envs = replay.sample_indices(100_000, np.random.default_rng(0))
    frequencies = np.bincount(2 * (rows - 3) + envs) / 100_000
    assert frequencies == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.005)


@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_importance_weights_follow_the_formula(replay, beta):
    rows, envs = replay.sample_indices(100, np.random.default_rng(0))
    *_, weights = replay.get_batch((rows, envs), beta)
    probabilities = np.array([[0.1, 0.2], [0.3, 0.4]])[rows - 3, envs]
    expected = (4 * probabilities) ** -beta
    assert weights.numpy() == pytest.approx(expected / expected.max(), rel=1e-5)


def test_a_new_transition_gets_the_highest_priority(replay):
    add_steps(replay, 1)
    assert replay.priorities[5] == pytest.approx([4, 4])


def test_a_td_error_of_zero_keeps_a_positive_priority(replay):
    replay.update_priorities((np.array([3]), np.array([0])), torch.zeros(1), alpha=1)
    assert replay.priorities[3, 0] > 0


def test_samples_are_those_of_a_plain_list(solution):
    for seed in range(100):
        replay, histories, sampleable_steps = make_random_replay(solution, seed)
        if not sampleable_steps:
            continue
        indices = replay.sample_indices(300, np.random.default_rng(seed))
        obs, actions, _, _, next_obs, _ = replay.get_batch(indices, beta=1)
        assert set(map(locate_step, actions)) == sampleable_steps
        for i, (env_index, t) in enumerate(map(locate_step, actions)):
            steps = histories[env_index]
            assert obs[i].tolist() == steps[t].obs
            assert steps[t].terminated or next_obs[i].tolist() == steps[t + 1].obs


def test_the_loss_is_weighted_and_each_td_error_is_returned(solution):
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    obs = torch.ones(2, 1)
    reward = torch.tensor([1.0, -2.0])
    weight = torch.tensor([1.0, 0.25])
    batch = (obs, torch.zeros(2, dtype=torch.long), reward, torch.ones(2), obs, weight)
    optimizer = torch.optim.SGD(network.parameters(), lr=1)
    metrics = solution.update_network(network, network, optimizer, batch, solution.Args())
    assert metrics["losses/abs_td_error"].tolist() == [1, 2]
    assert network.weight.item() == pytest.approx(1 * 1 + 0.25 * -2)


def test_a_stopped_run_extends_into_a_larger_buffer_and_a_finished_run_refills(
    solution, monkeypatch
):
    train_until_interrupt(solution, make_test_args(solution, run_dir="run"), iteration=70)
    calls = record_calls(monkeypatch, solution.ReplayBuffer, "get_batch")
    solution.train(make_test_args(solution, resume="run", total_timesteps=280))
    replay, _, last_beta, _ = calls[-1]
    assert replay.row_count == 280 // 2 + 4
    assert replay.priorities[3:70].all()
    assert last_beta == 1

    solution.train(make_test_args(solution, resume="run", total_timesteps=360))
    assert read_scalars("run", "charts/replay_refill") == [(280, 1)]
    assert count_updates("run") == (360 - 40) // 40
    assert read_scalars("run", "losses/abs_td_error")[-1][1] > 0


def test_unsaved_priorities_fail_the_resume_check(solution):
    path = write_edited_copy(solution.__file__, "my_variant", ("[self.priorities, ", "["))
    with pytest.raises(pytest.fail.Exception, match="get_saved_arrays"):
        check_resume(path)


@pytest.mark.gpu
def test_cuda_graphs_give_the_same_weights(solution):
    settings = dict(cuda=True, train_frequency=8)
    solution.train(make_test_args(solution, run_dir="graphed", cuda_graphs=True, **settings))
    solution.train(make_test_args(solution, run_dir="plain", cuda_graphs=False, **settings))
    assert have_same_weights("graphed", "plain")
