"""What a sound Atari variant must do. The checks use only its train, Args and QNetwork."""

import signal
import sys
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TEST_SETTINGS, import_file
from variant_envs import (
    CUE_GAME_ID,
    EPISODE_STEPS,
    SHORT_BREAKOUT_ID,
    InterruptingGame,
    make_cue_screen,
    make_outcome_screen,
)

GAMMA = 0.8
Q_TOLERANCE = 0.1
LEARNING_SETTINGS = dict(
    env_id=CUE_GAME_ID,
    total_timesteps=1400,
    num_envs=4,
    learning_starts=200,
    train_frequency=4,
    batch_size=16,
    target_network_frequency=100,
    learning_rate=2.5e-4,
    tau=1.0,
    start_e=1.0,
    end_e=1.0,
    gamma=GAMMA,
)
# The replay buffer wraps around before the stop, and the two networks differ at the stop.
RESUME_SETTINGS = dict(
    env_id=SHORT_BREAKOUT_ID,
    total_timesteps=240,
    buffer_size=100,
    train_frequency=8,
    batch_size=16,
    target_network_frequency=100,
)


@contextmanager
def import_variant(path):
    """Import the file anew, so that no global variable survives from an earlier run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)  # for modules beside it
        patch.setitem(sys.modules, path.stem, None)  # restores the entry that import_file replaces
        try:
            variant = import_file(path)
        except (Exception, SystemExit) as error:
            cause = format_import_error(path, error)
            raise pytest.UsageError(f"--script: cannot import {path}: {cause}") from None
        for name in ("train", "Args", "QNetwork"):
            if not hasattr(variant, name):
                raise pytest.UsageError(f"--script: {path} does not define {name}")
        yield variant


def format_import_error(path, error):
    message = " ".join(f"{type(error).__name__}: {error}".split())
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename) == path:
            return f"{message} (line {frame.lineno})"
    return message  # a SyntaxError names its own line


def train_variant(path, **overrides):
    """Train, and return the network in evaluation mode. Settings that Args lacks are omitted."""
    with import_variant(path) as variant:
        settings = TEST_SETTINGS | overrides
        names = settings.keys() & {field.name for field in fields(variant.Args)}
        network = variant.train(variant.Args(**{name: settings[name] for name in names}))
        if not isinstance(network, variant.QNetwork):
            pytest.fail("train() must return the online QNetwork.", pytrace=False)
        return network.eval()


def make_run_dir():
    return Path(tempfile.mkdtemp(prefix="run-", dir="."))


def check_q_values(path):
    network = train_variant(path, run_dir=make_run_dir(), **LEARNING_SETTINGS)
    report_lines = []
    errors = []
    for description, screens, action, expected in list_true_q_values():
        learned = network(torch.tensor(np.array([screens])))[0, action].item()
        errors.append(abs(learned - expected))
        report_lines.append(f"  {description:<38} expected {expected:.2f}, learned {learned:.2f}")
    if not np.max(errors) < Q_TOLERANCE:
        report = "\n".join(report_lines)
        pytest.fail(
            f"The Q-values are not within {Q_TOLERANCE} of the true ones (gamma = {GAMMA}):\n"
            f"{report}\n"
            "Above 1, or high after a wrong choice: the target bootstraps from terminal states.\n"
            "Right only near the reward: check the discount, next_obs and the target network.\n"
            "Equal for both choices: obs, action and reward come from different steps.\n"
            "All near 0: check the loss, the optimizer step and the stored rewards.",
            pytrace=False,
        )


def list_true_q_values():
    """Return (description, the four screens, action, Q-value) for each decision in CueGame."""
    cases = []
    for cue in (0, 1):
        for is_correct in (True, False):
            action = 1 + cue if is_correct else 2 - cue
            choice = "correct" if is_correct else "wrong"
            screens = [make_cue_screen(cue)] * 4
            for remaining_steps in reversed(range(EPISODE_STEPS)):
                description = f"cue {cue}, {choice} choice, reward delay {remaining_steps}:"
                cases.append((description, screens, action, is_correct * GAMMA**remaining_steps))
                screens = [*screens[1:], make_outcome_screen(is_correct)]
    return cases


def check_batch_independence(path):
    network = train_variant(path, run_dir=make_run_dir(), env_id=CUE_GAME_ID)
    obs = torch.tensor(np.array([screens for _, screens, _, _ in list_true_q_values()]))
    with torch.no_grad():
        batch_q = network(obs)
        single_q = torch.cat([network(state.unsqueeze(0)) for state in obs])
    difference = (batch_q - single_q).abs().max()
    if not difference <= 1e-4 * single_q.abs().max():
        pytest.fail(
            f"A state's Q-values change by up to {difference:.2g} with the rest of its batch.\n"
            "Look in QNetwork.forward for a mean, max or normalization over dimension 0, or over "
            "all dimensions. The dueling baseline needs dim=1, keepdim=True.",
            pytrace=False,
        )


def check_resume(path):
    InterruptingGame.frame_count = 0
    expected_weights = train_variant(path, run_dir=make_run_dir(), **RESUME_SETTINGS).state_dict()
    run_dir = make_run_dir()
    train_until_frame(path, run_dir, InterruptingGame.frame_count * 2 // 3)
    weights = train_variant(path, resume=run_dir, **RESUME_SETTINGS).state_dict()
    if not all(torch.equal(weights[name], expected_weights[name]) for name in expected_weights):
        pytest.fail(
            "A stopped and resumed run ends with other weights than an uninterrupted run.\n"
            "Look for state that changes during training and is not saved: an array missing from "
            "ReplayBuffer.get_saved_arrays, or a value missing from save_checkpoint or "
            "load_checkpoint. Of the random generators, only state.rng is saved: not torch's, "
            "np.random's or random's.",
            pytrace=False,
        )


def train_until_frame(path, run_dir, interrupt_frame):
    InterruptingGame.frame_count = 0
    InterruptingGame.interrupt_frame = interrupt_frame
    # A background shell starts its commands with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        train_variant(path, run_dir=run_dir, **RESUME_SETTINGS)
    except KeyboardInterrupt:
        if InterruptingGame.frame_count < interrupt_frame:
            raise  # the user's own Ctrl-C
    else:
        pytest.fail("After Ctrl-C, train() must save and raise KeyboardInterrupt.", pytrace=False)
    finally:
        InterruptingGame.interrupt_frame = None
        signal.signal(signal.SIGINT, previous_handler)
