import os
import shutil
from pathlib import Path

import pytest
import torch
from support import import_edited_copy, make_test_args, train_until_interrupt


@pytest.fixture(scope="module")
def stopped_runs(tmp_path_factory, agent, single_agent):
    parent = tmp_path_factory.mktemp("runs")
    for script, name in (agent, "run"), (single_agent, "single"):
        train_until_interrupt(script, make_test_args(script, run_dir=parent / name, seed=5), 10)
    return parent


@pytest.fixture
def copy_runs(stopped_runs):
    shutil.copytree(stopped_runs, ".", dirs_exist_ok=True)


def list_files():
    paths = (path for path in Path().rglob("*") if path.name != ".lock" and path.is_file())
    return {path: path.stat().st_mtime_ns for path in paths}


def assert_rejected(script, command, *causes):
    """The command fails with one line that names each cause, and changes no file."""
    files = list_files()
    with pytest.raises(SystemExit) as error:
        script.main(command.split())
    message = error.value.code
    assert message.startswith("Error: ") and "\n" not in message
    for cause in causes:
        assert cause in message
    assert list_files() == files


def flip_bit(path, offset):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= 1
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
def test_a_value_out_of_range_names_its_flag(agent, value, flags):
    for flag in flags.split():
        assert_rejected(agent, f"--{flag} {value}", f"--{flag} must be", f"not {value}")


def test_from_python_bad_input_is_a_value_error(agent):
    with pytest.raises(ValueError, match="--gamma must be at most 1"):
        agent.train(agent.Args(gamma=2))
    with pytest.raises(ValueError, match="aggregation\n.*'mean' or 'max'"):
        agent.train(agent.Args(aggregation="median"))
    with pytest.raises(ValueError, match="precision\n.*'fp32' or 'bf16'"):
        agent.train(agent.Args(precision="fp16"))
    assert not list_files()


@pytest.mark.parametrize(
    "env_id, cause",
    [
        ("BrekoutNoFrameskip-v4", "Did you mean: `BreakoutNoFrameskip`"),
        ("BreakoutDeterministic-v4", "doesn't exist"),
        ("Breakout", "No registered env"),
        ("CartPole-v1", "Not an Atari environment"),
        ("ALE/Backgammon-v5", "NOOP"),
        ("a:b/c", "not found"),
    ],
)
def test_a_bad_env_id_gets_its_cause_and_an_example(agent, env_id, cause):
    assert_rejected(
        agent, f"--env-id {env_id}", f"--env-id {env_id}: ", cause, "PongNoFrameskip-v4"
    )


def test_a_replay_buffer_that_cannot_fit(agent):
    command = "--buffer-size 1000000000 --total-timesteps 1000000000"
    assert_rejected(agent, command, "needs 7100.", "GB", "--buffer-size")


@pytest.mark.parametrize(
    "command, cause",
    [
        ("--run-dir run --buffer-size 100", "checkpoint.pt exists. Use --resume"),
        ("--run-dir run/model.pt --buffer-size 100", "File exists: 'run/model.pt'"),
        ("--resume missing", "no file"),
        ("--resume run --gamma 0.5", "--gamma cannot change"),
        ("--resume run --seed 1", "--seed cannot change"),
        ("--resume run --exploration-fraction 0.1", "--exploration-fraction cannot"),
        ("--resume run --total-timesteps 10", "--total-timesteps is below"),
        ("--resume run --run-dir other", "--run-dir"),
        ("--resume run --evaluate run/model.pt", "--evaluate"),
        ("--resume single", "network of another script"),
        ("--evaluate run", "no file"),
        ("--evaluate single/model.pt", "network of another script"),
        ("--evaluate run/checkpoint.pt --env-id Breakout-v4", "network of another script"),
        ("--evaluate run/model.pt --env-id Brekout-v4", "Did you mean"),
    ],
)
def test_misuse_of_a_saved_run(agent, copy_runs, command, cause):
    assert_rejected(agent, command, cause)


def test_the_single_stream_script_refuses_a_dueling_run(single_agent, copy_runs):
    assert_rejected(single_agent, "--resume run", "--aggregation, which this script lacks")
    assert_rejected(single_agent, "--evaluate run/model.pt", "network of another script")


def test_a_model_of_another_environment_is_refused(agent, copy_runs):
    # Atlantis has four actions, like Breakout.
    atlantis = "AtlantisNoFrameskip-v4"
    command = "--evaluate run/model.pt"
    assert_rejected(agent, f"{command} --env-id {atlantis}", "trained on Breakout", atlantis)

    agent.train(make_test_args(agent, run_dir="atlantis", env_id=atlantis, total_timesteps=2))
    shutil.copy("atlantis/model.pt", "run")
    assert_rejected(agent, command, "does not match its .json file")

    Path("run/model.json").unlink()
    assert_rejected(agent, command, "no .json file", "--env-id")
    assert_rejected(agent, f"{command} --env-id EnduroNoFrameskip-v4", "or environment")


def test_a_model_of_an_edited_network_is_refused_by_the_original_script(agent):
    edit = "nn.ReLU(), nn.Linear(16, 1)", "nn.Tanh(), nn.Linear(16, 1)"
    edited = import_edited_copy(agent, "tanh", edit)
    edited.train(make_test_args(edited, run_dir="run"))
    assert_rejected(agent, "--evaluate run/model.pt", "trained with another network")
    assert_rejected(agent, "--resume run", "trained with another network")
    assert isinstance(edited.load_model("run/model.pt").value[1], torch.nn.Tanh)


@pytest.mark.parametrize(
    "name, command",
    [
        ("checkpoint.pt", "--resume run"),
        ("replay-20.bin", "--resume run"),
        ("model.pt", "--evaluate run/model.pt"),
    ],
)
def test_one_flipped_bit_is_detected(agent, copy_runs, name, command):
    path = Path("run", name)
    flip_bit(path, path.stat().st_size // 2)
    assert_rejected(agent, command, f"{path} is corrupt")


def test_a_truncated_replay_file_is_refused(agent, copy_runs):
    os.truncate("run/replay-20.bin", 1000)
    assert_rejected(agent, "--resume run", "replay-20.bin is corrupt")


class Payload:
    def __reduce__(self):
        return open, ("executed", "w")


def test_foreign_files_are_refused_and_never_executed(agent):
    Path("checkpoint.pt").write_text("not a checkpoint")
    assert_rejected(agent, "--resume .", "corrupt")
    torch.save({"format": 2}, "checkpoint.pt")
    assert_rejected(agent, "--resume .", "checkpoint of format 1")
    torch.save({"weights": Payload()}, "model.pt")
    assert_rejected(agent, "--evaluate model.pt", "not saved by this script")
