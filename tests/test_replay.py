import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dueling_ddqn_atari import ReplayBuffer

episode = st.tuples(
    st.sampled_from([1, 2, 3, 7]), st.sampled_from(["terminated", "truncated", "both"])
)


def generate_steps(episodes, first_frame):
    """One environment's endless steps: (stack of frame numbers, terminated, truncated)."""
    frame = first_frame
    while True:
        for length, ending in episodes:
            stack = [frame] * 4
            for remaining in reversed(range(length)):
                yield (
                    stack,
                    not remaining and ending != "truncated",
                    not remaining and ending != "terminated",
                )
                frame += 1
                stack = [*stack[1:], frame]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    envs=st.lists(st.lists(episode, min_size=1, max_size=5), min_size=1, max_size=3),
    size=st.integers(6, 16),
    steps=st.integers(2, 45),
    skipped=st.integers(0, 5),
)
@example(
    envs=[[(length, "terminated") for length in (1, 2, 3, 7)]] * 2, size=16, steps=40, skipped=0
)
def test_samples_are_exactly_those_of_a_plain_list(envs, size, steps, skipped):
    games = [generate_steps(episodes, 80 * env) for env, episodes in enumerate(envs)]
    history = [[next(game) for game in games] for _ in range(skipped + steps)]
    history = history[skipped:]  # may begin in mid-episode
    replay = ReplayBuffer(size, len(envs))
    for t, row in enumerate(history):
        stacks, terminated, truncated = map(np.array, zip(*row, strict=True))
        obs = np.broadcast_to(stacks.astype(np.uint8)[..., None, None], (len(envs), 4, 84, 84))
        action_ids = 10 * t + np.arange(len(envs))  # the action identifies the transition
        replay.add(obs, action_ids, action_ids / 2, terminated, truncated)

    stored_steps = range(max(0, steps - 1 - math.ceil(size / len(envs))), steps - 1)
    expected = {
        10 * t + env
        for t in stored_steps
        for env in range(len(envs))
        if history[t][env][1:] != (False, True)
    }
    sampled_ids = set()
    rng = np.random.default_rng(0)
    for _ in range(15 * len(expected)):
        (obs,), (action,), (reward,), (terminated,), (next_obs,) = replay.sample(1, rng)
        t, env = divmod(action.item(), 10)
        assert (obs[:, 5, 7].tolist(), terminated.item(), reward.item()) == (
            *history[t][env][:2],
            action.item() / 2,
        )
        assert terminated or next_obs[:, 5, 7].tolist() == history[t + 1][env][0]
        sampled_ids.add(action.item())
    assert sampled_ids == expected


@pytest.mark.parametrize("batch_size", [8, 2000])
def test_a_batch_preserves_pixels_and_skips_truncated_steps(batch_size):
    rng = np.random.default_rng(0)
    replay = ReplayBuffer(100)
    frames = rng.integers(256, size=(13, 84, 84), dtype=np.uint8)
    for t in range(10):
        replay.add(
            frames[None, t : t + 4],
            np.array([t]),
            np.zeros(1),
            np.array([False]),
            np.array([t == 8]),
        )
    obs, action, _, _, next_obs = replay.sample(batch_size, rng)
    assert len(action) == batch_size and action.max() < 8
    for i, t in enumerate(action[:8].tolist()):
        assert np.array_equal(obs[i], frames[t : t + 4]) and np.array_equal(
            next_obs[i], frames[t + 1 : t + 5]
        )


def test_a_transition_costs_one_frame():
    tracemalloc.start()
    ReplayBuffer(5000, 4)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 7056 < peak_bytes / 5000 < 7100


def test_misuse_names_the_expected_dtype_or_size():
    replay = ReplayBuffer(10)
    obs = np.zeros((1, 4, 84, 84), np.uint8)
    outcome = np.zeros(1, int), np.zeros(1), np.zeros(1, bool), np.zeros(1, bool)
    with pytest.raises(AssertionError, match="uint8, not float64"):
        replay.add(obs / 255, *outcome)
    for _ in range(2):
        with pytest.raises(AssertionError, match="at least 2 steps"):
            replay.sample(1, np.random.default_rng(0))
        replay.add(obs, *outcome)
    assert len(replay.sample(1, np.random.default_rng(0))) == 5
