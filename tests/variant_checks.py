"""What a sound Atari variant must do. A failure names the idea, in the tutorial's terms."""

import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np
import pytest
import torch
from stub_envs import CUE_ID, EPISODE_STEPS, SHORT_BREAKOUT_ID, make_cue_screen, make_outcome_screen
from support import TEST_SETTINGS, import_file, train_until_interrupt
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

GAMMA = 0.8
Q_TOLERANCE = 0.2  # admits noisy layers, whose error is about 0.1
LEARNING_SETTINGS = dict(
    total_timesteps=1100,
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
    total_timesteps=120,
    num_envs=1,
    buffer_size=60,
    train_frequency=8,
    batch_size=16,
    target_network_frequency=50,
)


def require(condition, message):
    if not condition:
        pytest.fail(message, pytrace=False)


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
        for name in ("train", "Args", "QNetwork", "make_network", "make_env"):
            if not hasattr(variant, name):
                raise pytest.UsageError(f"--script: {path} does not define {name}")
        yield variant


def format_import_error(path, error):
    message = " ".join(f"{type(error).__name__}: {error}".split())
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename) == path:
            return f"{message} (line {frame.lineno})"
    return message  # a SyntaxError names its own line


def make_variant_args(variant, **overrides):
    """Settings that the variant's Args lacks are omitted."""
    settings = TEST_SETTINGS | dict(env_id=CUE_ID, save_model=False) | overrides
    names = settings.keys() & {field.name for field in fields(variant.Args)}
    return variant.Args(**{name: settings[name] for name in names})


def make_run_dir():
    return Path(tempfile.mkdtemp(prefix="run-", dir="."))


def train_variant(path, **overrides):
    with import_variant(path) as variant:
        network = variant.train(make_variant_args(variant, **overrides))
        require(isinstance(network, variant.QNetwork), "train() must return the online QNetwork.")
        return network.cpu().eval()


def skip_without(owner, name):
    if not hasattr(owner, name):
        pytest.skip(f"the script has no {name}")


def list_true_q_values():
    """Return (description, the four screens, action, Q-value) for each decision in CueEnv."""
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


def make_observations():
    return torch.tensor(np.array([screens for _, screens, _, _ in list_true_q_values()]))


class TableNetwork(nn.Module):
    """Returns the given Q-values for a batch of that size."""

    def __init__(self, q_values):
        super().__init__()
        self.q_values = nn.Parameter(torch.tensor(q_values))

    def forward(self, obs):
        return self.q_values.clone()


def check_selection_and_evaluation(path):
    with import_variant(path) as variant:
        skip_without(variant, "double_q_target")
        # The tutorial's example, a state with another best action, and a terminal state.
        online = TableNetwork([[1.0, 5.0], [4.0, 3.0], [1.0, 5.0]])
        target = TableNetwork([[10.0, 2.0], [6.0, 7.0], [10.0, 2.0]])
        reward = torch.tensor([1.0, 0.0, -1.0])
        discount = torch.tensor([0.99, 0.99, 0])
        y = variant.double_q_target(online, target, reward, discount, make_observations()[:3])
    require(y.shape == (3,), f"For 3 transitions, y must have shape (3,), not {tuple(y.shape)}.")
    diagnoses = {
        10.9: "The target network both selects and evaluates the action. That is plain DQN.",
        5.95: "The online network both selects and evaluates the action.",
        1.99: "The roles are swapped: the target network selects, and the online one evaluates.",
    }
    diagnosis = diagnoses.get(round(y[0].item(), 2), "y is not the Double DQN target.")
    require(
        y.tolist() == pytest.approx([2.98, 5.94, -1]),
        f"{diagnosis}\nIn each state the online network selects the best next action, and the "
        "target network evaluates it (tutorial, section 5).\n"
        f"  online Q(s') = {online.q_values.tolist()}\n"
        f"  target Q(s') = {target.q_values.tolist()}\n"
        "  reward = [1, 0, -1], discount = [0.99, 0.99, 0]\n"
        f"  expected y = [2.98, 5.94, -1.0], got {[round(value, 2) for value in y.tolist()]}",
    )


@dataclass
class UpdateTrace:
    """What a few updates did with double_q_target. Parameters are identified by address."""

    trained_weights: list = field(default_factory=list)
    selectors: list = field(default_factory=list)
    evaluators: list = field(default_factory=list)
    evaluator_sums: list = field(default_factory=list)
    target_gradients: list = field(default_factory=list)

    def is_trained(self, network):
        trained_addresses = {weight.data_ptr() for weight in self.trained_weights}
        return all(weight.data_ptr() in trained_addresses for weight in network.parameters())


class TraceComplete(Exception):
    pass


def trace_updates(path):
    """Make 6 updates, with a copy to the target network after the third. The sixth y is NaN."""
    trace = UpdateTrace()

    def record_target(selector, evaluator, *args, **kwargs):
        y = double_q_target(selector, evaluator, *args, **kwargs)
        trace.selectors.append(selector)
        trace.evaluators.append(evaluator)
        trace.evaluator_sums.append(sum(weight.sum().item() for weight in evaluator.parameters()))
        if y.requires_grad:  # harmless if the update detaches it
            y.register_hook(trace.target_gradients.append)
        return y * torch.nan if len(trace.selectors) == 6 else y

    def record_step(optimizer, *_):
        trace.trained_weights = [w for group in optimizer.param_groups for w in group["params"]]
        if len(trace.selectors) == 6:
            raise TraceComplete

    with import_variant(path) as variant:
        skip_without(variant, "double_q_target")
        double_q_target = variant.double_q_target
        variant.double_q_target = record_target
        settings = dict(total_timesteps=100, train_frequency=8, target_network_frequency=64)
        with register_optimizer_step_post_hook(record_step), suppress(TraceComplete):
            variant.train(make_variant_args(variant, run_dir=make_run_dir(), **settings))
    require(trace.trained_weights, "The optimizer never takes a step (tutorial, section 4).")
    require(trace.selectors, "The update never computes the Double DQN target (section 5).")
    return trace


def check_target_gradient(path):
    require(
        not trace_updates(path).target_gradients,
        "A gradient flows through the target y. The update must move Q(s, a) toward y, and treat "
        "y as a constant (tutorial, section 4).",
    )


def check_target_network(path):
    trace = trace_updates(path)
    require(
        not any(map(trace.is_trained, trace.evaluators)),
        "In the update, the network that evaluates the next action is the one being trained. It "
        "must be the target network, a separate and frozen copy (tutorial, section 4).",
    )
    require(
        all(map(trace.is_trained, trace.selectors)),
        "In the update, the network that selects the next action is not the online network. With "
        "the target network in both roles, this is plain DQN (tutorial, section 5).",
    )
    before_copy, after_copy = set(trace.evaluator_sums[:3]), set(trace.evaluator_sums[3:])
    require(
        len(before_copy) == len(after_copy) == 1 and before_copy != after_copy,
        "The target network must follow the online network every --target-network-frequency "
        "steps, and stay frozen in between (tutorial, section 4).",
    )
    require(
        any(weight.isnan().any() for weight in trace.trained_weights),
        "The Double DQN target is computed, but the loss does not depend on it (section 5).",
    )


def check_aggregation(path):
    value = torch.tensor([[1.0], [2.0]])
    advantage = torch.tensor([[1.0, 3.0], [10.0, 20.0]])
    obs = make_observations()[:2]
    with import_variant(path) as variant:
        skip_without(variant.QNetwork, "compute_streams")
        expected_q = {"mean": [[0, 2], [-3, 7]], "max": [[-1, 1], [-8, 2]]}
        for aggregation in expected_q if hasattr(variant.Args, "aggregation") else ["mean"]:
            network = variant.make_network(make_variant_args(variant, aggregation=aggregation), 2)
            shapes = [tuple(stream.shape) for stream in network.compute_streams(obs)]
            require(
                shapes == [(2, 1), (2, 2)],
                "The streams must give one value for each state, and then one advantage for each "
                f"action (tutorial, section 6). For 2 states and 2 actions they are {shapes}.",
            )
            network.compute_streams = lambda _: (value.clone(), advantage.clone())
            q = network(obs).tolist()
            require(
                q == expected_q[aggregation],
                f"Q must be the state's value plus the action's advantage, less the {aggregation} "
                "of that state's advantages (tutorial, section 7).\n"
                f"  V = {value.tolist()}, A = {advantage.tolist()}\n"
                f"  expected Q = {expected_q[aggregation]}, got {q}",
            )


@torch.no_grad()
def check_batch_independence(path):
    def compute_q(obs):
        torch.manual_seed(0)  # a noisy layer draws the same noise in each call
        return network(obs)

    with import_variant(path) as variant:
        network = variant.make_network(make_variant_args(variant), 3).eval()
    obs = make_observations()
    single_q = torch.cat([compute_q(state.unsqueeze(0)) for state in obs])
    difference = (compute_q(obs) - single_q).abs().max()
    require(
        difference <= 1e-4 * single_q.abs().max(),
        f"A state's Q-values change by up to {difference:.2g} with the rest of its batch. A mean, "
        "a maximum or a normalization mixes different states (tutorial, section 7).",
    )


def check_q_values(path, **overrides):
    network = train_variant(path, run_dir=make_run_dir(), **LEARNING_SETTINGS | overrides)
    q_values = network(make_observations())
    report = ""
    errors = []
    for q, (description, _, action, expected) in zip(q_values, list_true_q_values(), strict=True):
        errors.append(abs(q[action].item() - expected))
        report += f"  {description:<38} expected {expected:.2f}, learned {q[action]:.2f}\n"
    require(
        np.max(errors) < Q_TOLERANCE,
        f"The Q-values are not within {Q_TOLERANCE} of the true ones (gamma = {GAMMA}):\n{report}"
        "Above 1, or high after a wrong choice: the target bootstraps from terminal states.\n"
        "Right only near the reward: check the discount, next_obs and the target network.\n"
        "Equal for both choices: obs, action and reward come from different steps.\n"
        "All near 0: check the loss, the optimizer step and the stored rewards.",
    )


def check_resume(path):
    expected_weights = train_variant(path, run_dir=make_run_dir(), **RESUME_SETTINGS).state_dict()
    run_dir = make_run_dir()
    with import_variant(path) as variant:
        args = make_variant_args(variant, run_dir=run_dir, **RESUME_SETTINGS)
        train_until_interrupt(variant, args, iteration=85)
    weights = train_variant(path, resume=run_dir, **RESUME_SETTINGS).state_dict()
    require(
        all(torch.equal(weights[name], expected_weights[name]) for name in expected_weights),
        "A stopped and resumed run ends with other weights than an uninterrupted run.\n"
        "Look for state that changes during training and is not saved: an array missing from "
        "ReplayBuffer.get_saved_arrays, or a value missing from save_checkpoint or "
        "load_checkpoint. Of the random generators, state.rng and torch's are saved: not "
        "np.random's or random's.",
    )
