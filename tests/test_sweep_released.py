"""A study directory that the released commit wrote."""

import subprocess
import sys
from pathlib import Path

import pytest
import sweep
from support import ROOT, load_file, make_test_argv
from sweep_support import STUDY_DIR, get_failure_message, get_run_dir, make_sweep_argv
from test_released import RELEASED_COMMIT


def test_a_released_run_is_skipped_and_extended_but_its_script_is_refused(capsys):
    command = ["git", "-C", ROOT, "show", f"{RELEASED_COMMIT}:ddqn_atari.py"]
    result = subprocess.run(command, capture_output=True)
    if result.returncode != 0:
        pytest.skip(f"needs a git clone that includes commit {RELEASED_COMMIT}")
    Path("released.py").write_bytes(result.stdout)
    assert "Apply your edit to a copy of" in get_failure_message(["--agents", "released.py"])

    run_dir = get_run_dir("ddqn")
    settings = dict(total_timesteps=1000, train_frequency=500, end_e=1, eval_episodes=1)
    argv = make_test_argv(run_dir=run_dir, **settings)
    subprocess.run([sys.executable, "released.py", *argv], check=True)

    sweep.main(make_sweep_argv(agents="ddqn", **settings))
    output = capsys.readouterr().out
    assert "1 finished" in output
    assert "has no copy of its script" in output
    assert not (run_dir / "output.log").exists()

    sweep.main(make_sweep_argv(agents="ddqn", **settings | dict(total_timesteps=1200)))
    assert load_file(run_dir)["step"] == 1200
    assert "| Double DQN | 1† |" in (STUDY_DIR / "table.md").read_text("utf-8")
