"""Settings for short runs, and readers for their output."""

import importlib.util
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from stub_envs import CUE_ID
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


def make_stub_args(script, **overrides):
    """Settings for a test that does not need the emulator."""
    return make_test_args(script, env_id=CUE_ID, **overrides)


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


def record_calls(monkeypatch, owner, name):
    """Record the positional arguments of each call of owner.name."""
    calls = []
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


@contextmanager
def call_at_step(script, step_count, callback):
    """Each environment that the script makes calls callback during its step_count-th step."""

    class StepCounter(gym.Wrapper):
        completed_count = 0

        def step(self, action):
            self.completed_count += 1
            if self.completed_count == step_count:
                callback()
            return self.env.step(action)

    make_env = script.make_env
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script, "make_env", lambda *args: StepCounter(make_env(*args)))
        yield


@contextmanager
def press_ctrl_c(script, iteration):
    """Press Ctrl-C during the given step of the environments, even from a worker process."""
    process_id = os.getpid()

    def interrupt():
        if os.getpid() == process_id:
            signal.raise_signal(signal.SIGINT)
        else:
            os.kill(process_id, signal.SIGINT)

    # A background shell starts its commands with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with call_at_step(script, iteration, interrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def train_until_interrupt(script, args, iteration):
    with press_ctrl_c(script, iteration), pytest.raises(KeyboardInterrupt):
        script.train(args)


def run_until_crash(script, argv, iteration):
    def crash():
        raise RuntimeError("injected crash")

    with call_at_step(script, iteration, crash), pytest.raises(RuntimeError, match="injected"):
        script.main([*argv, "--no-async-envs"])


def shrink_network(source):
    """Return a script's source with an eighth of the features and a thirty-second of the units."""
    source = source.replace("(64, 64, kernel_size=3", "(64, 8, kernel_size=3")
    return source.replace("Linear(3136, 512)", "Linear(392, 16)").replace("r(512, ", "r(16, ")


def import_small_copy(name, output_directory):
    """Import a copy of a script whose runs start, save and train several times faster."""
    path = Path(output_directory, f"{name}.py")
    path.write_text(shrink_network((ROOT / path.name).read_text("utf-8")), "utf-8")
    return import_file(path, f"small_{name}")


def assert_failed_write_keeps(path, run_command):
    """Run a command that writes path, on a disk that fills after 10 bytes."""

    def write_prefix(self, data):
        write_bytes(self, data[:10])
        raise OSError("No space left on device")

    content = path.read_bytes()
    write_bytes = Path.write_bytes
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(Path, "write_bytes", write_prefix)
        run_command()
    assert path.read_bytes() == content


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.1)


def write_edited_copy(source_path, name, *edits):
    """Write NAME.py, a copy of a script with each (old, new) replacement, and return its path."""
    source = Path(source_path).read_text("utf-8")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = Path(f"{name}.py").resolve()
    path.write_text(source, "utf-8")
    return path


def import_edited_copy(script, name, *edits):
    return import_file(write_edited_copy(script.__file__, name, *edits))


def import_file(path, name=None):
    spec = importlib.util.spec_from_file_location(name or path.stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses and tyro look the module up by name
    spec.loader.exec_module(module)
    return module
