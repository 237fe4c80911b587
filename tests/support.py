"""Settings for short runs, and readers for their output."""

import importlib.util
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parent.parent
TEST_SETTINGS = dict(
    total_timesteps=200,
    num_envs=2,
    learning_starts=40,
    train_frequency=40,
    batch_size=4,
    target_network_frequency=80,
    eval_episodes=0,
    async_envs=False,
    cuda=False,
)


def make_test_args(script, **overrides):
    return script.Args(**TEST_SETTINGS | overrides)


def make_test_argv(**overrides):
    argv = []
    for name, value in (TEST_SETTINGS | overrides).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            argv += [f"--{flag}", str(value)]
    return argv


def read_scalars(run_dir, tag):
    log = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    events = log.Scalars(tag) if tag in log.Tags()["scalars"] else []
    return [(event.step, event.value) for event in events]


def load_file(run_dir, name="checkpoint.pt"):
    return torch.load(Path(run_dir, name), weights_only=True, map_location="cpu")


def count_updates(run_dir):
    """The number of gradient steps in a checkpoint, as Adam counted them."""
    state = load_file(run_dir)["optimizer"]["state"]
    return int(state[0]["step"]) if state else 0


def have_same_weights(first_dir, second_dir):
    first = load_file(first_dir, "model.pt")
    second = load_file(second_dir, "model.pt")
    return all(torch.equal(first[name], second[name]) for name in first)


def record_calls(monkeypatch, owner, name, before=None):
    """Record the arguments of each call of owner.name. `before` receives the call's number."""
    calls = []
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        calls.append(args)
        if before:
            before(len(calls))
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


def train_until_interrupt(script, args, iteration):
    """Train, and press Ctrl-C during the given iteration of the loop."""

    def interrupt(call_number):
        if call_number == iteration:
            signal.raise_signal(signal.SIGINT)

    # A background shell starts its commands with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            record_calls(patch, script, "epsilon_greedy", before=interrupt)
            script.train(args)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.1)


def import_edited_copy(script, name, old, new):
    """Write NAME.py, a copy of the script with one replacement, and import it."""
    source = Path(script.__file__).read_text("utf-8")
    assert source.count(old) == 1
    path = Path(f"{name}.py")
    path.write_text(source.replace(old, new), "utf-8")
    return import_file(path)


def import_file(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[path.stem] = module  # dataclasses and tyro look the module up by name
    spec.loader.exec_module(module)
    return module
