import os
import shutil
from pathlib import Path

import pytest
import torch
from support import make_test_args, train_until_interrupt

import ddqn_atari
import dueling_ddqn_atari as agent


@pytest.fixture(scope="module")
def stopped_runs(tmp_path_factory):
    parent = tmp_path_factory.mktemp("runs")
    for script, name in (agent, "run"), (ddqn_atari, "single"):
        train_until_interrupt(script, make_test_args(script, run_dir=parent / name, seed=5), 10)
    return parent


@pytest.fixture
def copy_runs(stopped_runs):
    shutil.copytree(stopped_runs, ".", dirs_exist_ok=True)


def list_files():
    paths = (path for path in Path().rglob("*") if path.name != ".lock" and path.is_file())
    return {path: path.stat().st_mtime_ns for path in paths}


def assert_rejected(command, *causes, script=agent):
    """The command fails with one line that names each cause, and changes no file."""
    files = list_files()
    with pytest.raises(SystemExit) as error:
        script.main(command.split())
    message = error.value.code
    assert message.startswith("Error: ") and "\n" not in message
    for cause in causes:
        assert cause in message
    assert list_files() == files


def flip_bit(path, offset, mask=1):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= mask
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    "value, flags",
    [
        (0, "num-envs total-timesteps batch-size train-frequency target-network-frequency"),
        (-1, "seed learning-starts eval-episodes checkpoint-frequency snapshot-frequency start-e"),
        (1.5, "gamma tau end-e exploration-fraction"),
        (63, "buffer-size"),
        ("nan", "learning-rate"),
        (2**64, "seed"),
    ],
)
def test_a_value_out_of_range_names_its_flag(value, flags):
    for flag in flags.split():
        assert_rejected(f"--{flag} {value}", f"--{flag} must be", f"not {value}")


def test_from_python_bad_input_is_a_value_error():
    with pytest.raises(ValueError, match="--gamma must be at most 1"):
        agent.train(agent.Args(gamma=2))
    with pytest.raises(ValueError, match="--aggregation must be mean or max"):
        agent.train(agent.Args(aggregation="median"))
    with pytest.raises(ValueError, match="--precision must be fp32 or bf16"):
        agent.train(agent.Args(precision="fp16"))
    assert not list_files()


@pytest.mark.parametrize(
    "env_id, cause",
    [
        ("BrekoutNoFrameskip-v4", "Did you mean: `BreakoutNoFrameskip`"),
        ("BreakoutDeterministic-v4", "doesn't exist"),
        ("Breakout", "No registered env"),
        ("CartPole-v1", "not an Atari game"),
        ("ALE/Backgammon-v5", "NOOP"),
        ("a:b/c", "not found"),
    ],
)
def test_a_bad_env_id_gets_its_cause_and_an_example(env_id, cause):
    assert_rejected(f"--env-id {env_id}", f"--env-id {env_id}: ", cause, "PongNoFrameskip-v4")


def test_a_replay_buffer_that_cannot_fit():
    command = "--buffer-size 1000000000 --total-timesteps 1000000000"
    assert_rejected(command, "needs 7100.", "GB", "--buffer-size")


@pytest.mark.parametrize(
    "script, command, cause",
    [
        (agent, "--run-dir run", "already holds a run"),
        (agent, "--run-dir run/model.pt", "File exists: 'run/model.pt'"),
        (agent, "--resume missing", "no file"),
        (agent, "--resume run --gamma 0.5", "--gamma cannot change"),
        (agent, "--resume run --seed 1", "--seed cannot change"),
        (agent, "--resume run --exploration-fraction 0.1", "--exploration-fraction cannot"),
        (agent, "--resume run --total-timesteps 10", "--total-timesteps is below"),
        (agent, "--resume run --run-dir other", "--run-dir"),
        (agent, "--resume run --evaluate run/model.pt", "--evaluate"),
        (agent, "--resume single", "does not hold the network of dueling_ddqn_atari.py"),
        (agent, "--evaluate run", "no file"),
        (agent, "--evaluate run/checkpoint.pt", "does not hold the network"),
        (ddqn_atari, "--resume run", "this script lacks: --aggregation"),
        (ddqn_atari, "--evaluate run/model.pt", "does not hold the network of ddqn_atari.py"),
    ],
)
def test_misuse_of_a_saved_run(copy_runs, script, command, cause):
    assert_rejected(command, cause, script=script)


def test_a_model_of_another_game_is_refused(copy_runs):
    # Atlantis has four actions, like Breakout.
    command = "--evaluate run/model.pt --env-id AtlantisNoFrameskip-v4"
    assert_rejected(command, "trained on BreakoutNoFrameskip-v4", "AtlantisNoFrameskip-v4")
    Path("run/model.json").write_text("{")
    assert_rejected(command, "model.json must be a JSON object")
    Path("run/model.json").unlink()
    assert_rejected("--evaluate run/model.pt --env-id EnduroNoFrameskip-v4", "Check --env-id")


@pytest.mark.parametrize(
    "name, command",
    [
        ("checkpoint.pt", "--resume run"),
        ("replay-20.bin", "--resume run"),
        ("model.pt", "--evaluate run/model.pt"),
    ],
)
def test_one_flipped_bit_is_detected(copy_runs, name, command):
    path = Path("run", name)
    flip_bit(path, path.stat().st_size // 2)
    assert_rejected(command, f"{path} is damaged")


def test_a_flipped_directory_bit_is_detected(copy_runs):
    # In the zip's central directory, an entry's attributes are 8 bytes before its name.
    name_offset = Path("run/model.pt").read_bytes().rindex(b"archive/data/0")
    flip_bit("run/model.pt", name_offset - 8, mask=0x10)
    assert_rejected("--evaluate run/model.pt", "model.pt is damaged")


def test_a_truncated_replay_file_is_refused(copy_runs):
    os.truncate("run/replay-20.bin", 1000)
    assert_rejected("--resume run", "replay-20.bin has 1,000 bytes; expected 183,846")


class Payload:
    def __reduce__(self):
        return open, ("executed", "w")


def test_foreign_files_are_refused_and_never_executed():
    Path("checkpoint.pt").write_text("not a checkpoint")
    assert_rejected("--resume .", "damaged")
    torch.save({"format": 2}, "checkpoint.pt")
    assert_rejected("--resume .", "checkpoint format 2")
    torch.save({"weights": Payload()}, "model.pt")
    assert_rejected("--evaluate model.pt", "not saved by this script")
