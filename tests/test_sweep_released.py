"""A study that the sweep of an earlier commit started."""

import io
import subprocess
import sys
import tarfile

import pytest
import sweep
from support import ROOT, load_file, make_test_argv, wait_until
from sweep_support import STUDY_DIR, get_run_dir, read_games_column

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="sends SIGTERM")]
EARLIER_COMMIT = "ce658d0"


def make_argv(total_timesteps, *seeds):
    settings = dict(total_timesteps=total_timesteps, train_frequency=500, end_e=1, parallel=1)
    return [*make_test_argv(study_dir=STUDY_DIR, agents="ddqn", **settings), "--seeds", *seeds]


def test_an_earlier_study_resumes_after_an_update_of_the_checkout(tmp_path):
    command = ["git", "-C", ROOT, "archive", EARLIER_COMMIT, "ddqn_atari.py", "tools"]
    result = subprocess.run(command, capture_output=True)
    if result.returncode != 0:
        pytest.skip(f"needs a git clone that includes commit {EARLIER_COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extractall("earlier", filter="data")
    run_dirs = [get_run_dir("ddqn", seed) for seed in (1, 2, 3)]
    command = [sys.executable, "earlier/tools/sweep.py", *make_argv(3000, "1", "2")]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: any(run_dirs[1].glob("events.*")))
        finally:
            process.terminate()
    assert load_file(run_dirs[0])["step"] == 3000
    assert load_file(run_dirs[1])["step"] < 3000

    sweep.main(make_argv(3000, "1", "2", "3"))
    earlier_source = (tmp_path / "earlier/ddqn_atari.py").read_bytes()
    for run_dir in run_dirs:
        assert load_file(run_dir)["step"] == 3000
        assert (run_dir / "ddqn_atari.py").read_bytes() == earlier_source
    assert read_games_column("algorithm") == {"Double DQN"}
    assert read_games_column("seed") == {"1", "2", "3"}

    for run_dir in run_dirs:
        (run_dir / "ddqn_atari.py").unlink()
    sweep.main(make_argv(3200, "1"))
    assert load_file(run_dirs[0])["step"] == 3200
    assert (run_dirs[0] / "ddqn_atari.py").read_bytes() == (ROOT / "ddqn_atari.py").read_bytes()
