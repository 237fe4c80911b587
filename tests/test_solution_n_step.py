import numpy as np
import pytest
from solution_support import import_small_solution, locate_step, make_random_replay
from support import have_same_weights, make_test_args, record_calls


@pytest.fixture(scope="module")
def solution(tmp_path_factory):
    return import_small_solution("n_step", tmp_path_factory.mktemp("n_step"))


def compute_n_step_transition(steps, t, n_step, gamma):
    """Return reward, discount and next_obs for steps[t]. The last step has no next state yet."""
    reward = 0.0
    discount = 1.0
    for step in steps[:-1][t : t + n_step]:
        if step.truncated:
            break
        reward += discount * step.reward
        if step.terminated:
            return reward, 0.0, None
        discount *= gamma
        t += 1
    return reward, discount, steps[t].obs


@pytest.mark.parametrize("n_step", [1, 2, 3, 5, 20])
def test_samples_are_those_of_a_plain_list(solution, n_step):
    for seed in range(60):
        replay, histories, sampleable_steps = make_random_replay(solution, seed)
        if not sampleable_steps:
            continue
        batch = replay.sample(300, n_step, 0.9, np.random.default_rng(seed))
        samples = list(zip(*(tensor.tolist() for tensor in batch), strict=True))
        assert {locate_step(action) for action in batch[1]} == sampleable_steps
        for obs, action, reward, discount, next_obs in samples[:50]:
            env_index, t = locate_step(action)
            steps = histories[env_index]
            *expected, expected_next_obs = compute_n_step_transition(steps, t, n_step, 0.9)
            assert obs == steps[t].obs
            assert [reward, discount] == pytest.approx(expected, abs=1e-5)
            assert discount == 0 or next_obs == expected_next_obs


def test_no_return_spans_the_end_of_a_refill(solution, monkeypatch):
    settings = dict(num_envs=1, learning_starts=8, train_frequency=8)
    solution.train(make_test_args(solution, run_dir="run", total_timesteps=8, **settings))
    calls = record_calls(monkeypatch, solution, "refill_replay")
    solution.train(make_test_args(solution, resume="run", total_timesteps=16, **settings))
    ((_, state),) = calls
    replay = state.replay
    assert not replay.terminated.any()
    # Rows 3 to 10 are the refill, and rows 11 to 18 follow the checkpoint.
    replay.actions[:, 0] = np.arange(replay.row_count)
    _, rows, _, discounts, _ = replay.sample(300, 3, 0.5, np.random.default_rng(0))
    expected = dict.fromkeys([*range(3, 8), *range(11, 16)], 0.125)
    expected |= {8: 0.25, 9: 0.5, 16: 0.25, 17: 0.5}
    assert dict(zip(rows.tolist(), discounts.tolist(), strict=True)) == expected


def test_one_step_returns_give_the_weights_of_the_original_script(solution, agent):
    solution.train(make_test_args(solution, run_dir="patched", n_step=1))
    agent.train(make_test_args(agent, run_dir="original"))
    assert have_same_weights("patched", "original")


def test_zero_steps_are_rejected(solution):
    with pytest.raises(ValueError, match="--n-step must be at least 1"):
        solution.train(make_test_args(solution, n_step=0))
