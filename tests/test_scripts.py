"""The two scripts are one program, and each is self-contained."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from plot_support import load_runs
from support import ROOT, import_edited_copy, make_stub_args, make_test_argv
from sync_scripts import SCRIPTS, sync_scripts

SINGLE, DUELING = ((ROOT / name).read_text("utf-8") for name in SCRIPTS)


def test_the_scripts_are_in_sync():
    assert sync_scripts(DUELING, SINGLE) == SINGLE, "run: python tools/sync_scripts.py EDITED_FILE"


def test_a_shared_edit_is_copied_in_either_direction():
    def edit_source(source):
        return source.replace("max_norm=10", "max_norm=5")

    assert edit_source(SINGLE) != SINGLE
    assert sync_scripts(edit_source(DUELING), SINGLE) == edit_source(SINGLE)
    assert sync_scripts(edit_source(SINGLE), DUELING) == edit_source(DUELING)


@pytest.mark.slow
def test_a_script_runs_alone_on_an_ascii_console(script):
    name = shutil.copy(script.__file__, ".")
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONPATH": ""}
    command = [sys.executable, name, *make_test_argv(eval_episodes=2)]
    result = subprocess.run(command, env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"Game 1:" in result.stdout
    assert len(list(Path("runs").glob(f"*__{script.__name__}__1__*/model.pt"))) == 1


def test_an_edited_script_gets_its_own_curve(agent):
    edit = "mse_loss", "huber_loss"
    renamed = import_edited_copy(agent, "huber", edit)
    edited_in_place = import_edited_copy(agent, "in_place", edit)
    settings = dict(end_e=1)
    agent.train(make_stub_args(agent, seed=1, **settings))
    renamed.train(make_stub_args(renamed, seed=2, **settings))
    settings |= dict(exp_name=agent.Args.exp_name)
    edited_in_place.train(make_stub_args(edited_in_place, seed=3, **settings))
    labels = [label for _, label, _ in load_runs("runs")]
    assert len(set(labels)) == 3
    assert "huber" in labels


def test_part_1_trains_when_pasted_alone(script):
    part_1 = Path(script.__file__).read_text("utf-8").partition("\n# ====")[0]
    four_lines = """
args = Args(env_id="PongNoFrameskip-v4", total_timesteps=200, num_envs=2, learning_starts=100)
state = TrainingState(args, make_envs(args))
for games, metrics in run_training_loop(args, state):
    ...
"""
    names = {"__name__": "__main__"}  # as in a notebook cell
    exec(part_1 + four_lines, names)
    state = names["state"]
    state.envs.close()
    assert "train" not in names and not list(Path().iterdir())
    assert state.step == 200 and names["metrics"]["losses/td_loss"] > 0
    assert not torch.equal(state.online.trunk[0].weight, state.target.trunk[0].weight)


def test_the_parts_work_when_pasted_alone(script):
    names = {"np": np, "torch": torch, "nn": torch.nn, "Tensor": torch.Tensor}
    for part in script.QNetwork, script.double_q_target, script.ReplayBuffer:
        exec(inspect.getsource(part), names)
    network = names["QNetwork"](3)
    replay = names["ReplayBuffer"](10)
    obs = np.zeros((1, 4, 84, 84), np.uint8)
    for _ in range(2):
        replay.add(obs, [0], [1], np.array([True]), np.array([False]))
    _, _, reward, terminated, next_obs = replay.sample(2, np.random.default_rng(0))
    y = names["double_q_target"](network, network, reward, 0.99 * ~terminated, next_obs)
    assert y.tolist() == [1, 1]
