import gymnasium as gym
import numpy as np
import pytest
from support import make_test_args, read_scalars, record_calls

BREAKOUT = "BreakoutNoFrameskip-v4"


def play_one_game(env, policy):
    """Return the rewards, the number of episodes, and what the resets reported."""
    env.reset(seed=0)
    rewards = []
    episode_count = 0
    games = []
    while not games:
        _, reward, terminated, truncated, _ = env.step(policy())
        rewards.append(reward)
        if terminated or truncated:
            episode_count += 1
            games = env.reset()[1].get("games")
    return rewards, episode_count, games


def limit_frames(monkeypatch, frame_count):
    monkeypatch.setitem(gym.spec(BREAKOUT).kwargs, "max_num_frames_per_episode", frame_count)


@pytest.mark.parametrize(
    "env_id, sticky", [("ALE/Enduro-v5", 0.25), ("Enduro-v4", 0), ("EnduroNoFrameskip-v4", 0)]
)
def test_a_step_is_four_frames_under_every_id(agent, env_id, sticky, capsys):
    env = agent.make_env(env_id)
    obs, _ = env.reset(seed=0)
    before = env.unwrapped.ale.getFrameNumber()
    env.step(1)
    assert env.unwrapped.ale.getFrameNumber() - before == 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky
    assert (obs.shape, obs.dtype) == ((4, 84, 84), np.uint8)
    agent.train(make_test_args(agent, env_id=env_id, total_timesteps=1, num_envs=1))
    assert f"sticky actions: {sticky:.0%}" in capsys.readouterr().out


def test_breakout_has_five_episodes_one_reset_and_one_score(agent, monkeypatch):
    env = agent.make_env(BREAKOUT)
    resets = record_calls(monkeypatch, env.unwrapped, "reset")
    rewards, episode_count, games = play_one_game(env, lambda: 0)  # never presses FIRE
    assert (episode_count, len(games), len(resets) - 1) == (5, 1, 1)
    assert len(rewards) < 1000


def test_rewards_are_clipped_and_scores_are_not(agent):
    rng = np.random.default_rng(0)
    rewards, _, [(score, _)] = play_one_game(
        agent.make_env("SpaceInvadersNoFrameskip-v4"), lambda: rng.integers(6)
    )
    assert set(rewards) == {0, 1}
    assert score >= 5 * sum(rewards)


@pytest.mark.parametrize("steps_into_reset", [1, 2, 3])
def test_a_game_that_ends_inside_reset_is_reported_once(agent, monkeypatch, steps_into_reset):
    def play_until_life_lost():
        env = agent.make_env(BREAKOUT)
        env.reset(seed=0)
        while not env.step(0)[2]:
            pass
        return env

    limit_frames(
        monkeypatch,
        play_until_life_lost().unwrapped.ale.getEpisodeFrameNumber() + 4 * steps_into_reset - 1,
    )
    env = play_until_life_lost()
    assert len(env.reset()[1]["games"]) == 1
    assert env.unwrapped.ale.lives() == 5
    assert "games" not in env.step(0)[4] and "games" not in env.reset()[1]


def test_training_stores_timeouts_as_truncations_and_logs_each_game_once(agent, monkeypatch):
    limit_frames(monkeypatch, 60)
    add_calls = record_calls(monkeypatch, agent.ReplayBuffer, "add")
    agent.train(make_test_args(agent, run_dir="run"))
    truncation_count = sum(truncated.sum() for *_, truncated in add_calls)
    assert truncation_count > 10 and not any(terminated.any() for *_, terminated, _ in add_calls)
    assert len(read_scalars("run", "charts/episodic_return")) == truncation_count
    for (*_, truncated), (_, obs, *_) in zip(add_calls, add_calls[1:], strict=False):
        assert (obs[truncated] == obs[truncated][:, :1]).all()  # no action is spent on the reset
