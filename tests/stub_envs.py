"""Environments that a script plays through its own make_env, as registered Gymnasium ids."""

from types import SimpleNamespace

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv

FRAMES_PER_STEP = 4
EPISODE_STEPS = 4


class CueEnv(gym.Env):
    """A task with known Q-values, behind the interface that the Atari wrappers use.

    The first screen shows whether action 1 or 2 is correct. The next screens show whether the
    choice was correct. If so, the episode's last step has a reward of 1. No later action has an
    effect, so exploration adds neither bias nor variance to n-step returns.

    A checkpoint does not hold its game in progress, so exact resumes need the real emulator.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}
    observation_space = gym.spaces.Box(0, 255, (84, 84), "uint8")
    action_space = gym.spaces.Discrete(3)
    ale = SimpleNamespace(lives=lambda: 1)

    def __init__(self, **atari_options):
        pass

    def get_action_meanings(self):
        return ["NOOP", "LEFT", "RIGHT"]

    def clone_state(self, include_rng=False):
        return ale_py.ALEState()

    def restore_state(self, state):
        pass

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        self.frame_count = 0  # since the choice
        return make_cue_screen(self.cue), {}

    def step(self, action):
        if self.frame_count == 0:
            if action == 0:  # NOOP ends the game, so that NoopResetEnv returns to a first screen
                return make_cue_screen(self.cue), 0.0, True, False, {}
            self.is_correct = action == self.cue + 1
        self.frame_count += 1
        terminated = self.frame_count == EPISODE_STEPS * FRAMES_PER_STEP
        reward = float(terminated and self.is_correct)
        return make_outcome_screen(self.is_correct), reward, terminated, False, {}


def make_cue_screen(band_index):
    screen = np.zeros((84, 84), np.uint8)
    screen[21 * band_index : 21 * band_index + 21] = 255
    return screen


def make_outcome_screen(is_correct):
    return make_cue_screen(2 + is_correct)


class FrequentRewardEnv(AtariEnv):
    """The real emulator, with an additional reward every third step."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        reward += float(info["episode_frame_number"] % 12 == 0)
        return obs, reward, terminated, truncated, info


CUE_ID = "CueNoFrameskip-v0"
gym.register(CUE_ID, CueEnv, kwargs={"game": "cue"})

# With this time limit, even a small replay buffer holds both lost lives and time-outs.
SHORT_BREAKOUT_ID = "ShortBreakoutNoFrameskip-v0"
gym.register(
    SHORT_BREAKOUT_ID,
    FrequentRewardEnv,
    kwargs=gym.spec("BreakoutNoFrameskip-v4").kwargs | {"max_num_frames_per_episode": 160},
)
