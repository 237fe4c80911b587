"""--track, in Weights & Biases' offline mode."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from plot_support import load_runs
from support import make_test_argv, read_scalars, write_edited_copy
from wandb.proto.wandb_internal_pb2 import Record

pytestmark = pytest.mark.slow
SCORE_TAG = "charts/episodic_return"
BLOCK_SIZE = 32768


def run_offline(script_path, *argv):
    environment = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return subprocess.run([sys.executable, script_path, *argv], env=environment).returncode


def read_records(path):
    """Parse a .wandb file: a LevelDB log, whose records may span blocks, after a 7-byte header."""
    data = path.read_bytes()
    offset = 7
    fragments = b""
    while offset + 7 <= len(data):
        if BLOCK_SIZE - offset % BLOCK_SIZE < 7:  # padding
            offset += BLOCK_SIZE - offset % BLOCK_SIZE
        _, length, fragment_type = struct.unpack_from("<IHB", data, offset)
        fragments += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if fragment_type in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(fragments)
            fragments = b""


def read_all_records():
    paths = sorted(Path("wandb").glob("offline-run-*/*.wandb"))
    return [record for path in paths for record in read_records(path)]


def list_values(records, tag):
    items = (item for record in records for item in record.history.item)
    return [json.loads(item.value_json) for item in items if tag in (item.key, *item.nested_key)]


@pytest.mark.parametrize("run_dir", ["run", "."])
def test_each_game_is_tracked_once_across_a_resume(agent, run_dir):
    settings = dict(total_timesteps=1200, end_e=1, track=True, wandb_project_name="course")
    assert run_offline(agent.__file__, *make_test_argv(run_dir=run_dir, **settings)) == 0
    flags = "--total-timesteps", "2000", "--eval-episodes", "2"
    assert run_offline(agent.__file__, "--resume", run_dir, *flags) == 0

    records = read_all_records()
    games = read_scalars(run_dir, SCORE_TAG)
    assert len(games) > 5
    assert list_values(records, SCORE_TAG) == [score for _, score in games]
    assert len(list_values(records, "eval/episodic_return")) == 2
    assert len(list_values(records, "losses/td_loss")) == 3
    runs = [record.run for record in records if record.HasField("run")]
    assert {run.project for run in runs} == {"course"}
    assert "learning_rate" in [item.key for item in runs[0].config.update]
    assert list(load_runs(".").values()) == [games]


def test_an_exception_is_tracked_as_a_failure(agent):
    path = write_edited_copy(agent.__file__, "failing", ("td_loss.backward()", "1 / 0"))
    assert run_offline(path, *make_test_argv(track=True)) == 1
    exit_codes = [record.exit.exit_code for record in read_all_records() if record.HasField("exit")]
    assert exit_codes == [1]
