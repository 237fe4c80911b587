"""`pytest --script` accepts sound variants, and each of its checks catches its kind of bug."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, import_edited_copy
from variant_checks import check_batch_independence, check_q_values, check_resume, import_variant

import ddqn_atari
import dueling_ddqn_atari

BATCH_MEAN_EDIT = ("advantage.mean(dim=1, keepdim=True)", "advantage.mean()")


def write_variant(old, new, script=dueling_ddqn_atari):
    return Path(import_edited_copy(script, "my_variant", old, new).__file__).resolve()


def run_pytest(*argv, cwd):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *argv]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)


def test_a_missing_terminal_mask_fails_the_q_value_check():
    path = write_variant("(1 - terminated.float())", "torch.ones_like(reward)")
    with pytest.raises(pytest.fail.Exception, match="bootstraps from terminal states"):
        check_q_values(path)


def test_an_unsaved_replay_array_fails_the_resume_check():
    path = write_variant("            self.terminated[: self.write_count],\n", "")
    with pytest.raises(pytest.fail.Exception, match="get_saved_arrays"):
        check_resume(path)


def test_a_mean_over_the_batch_fails_the_command():
    path = write_variant(*BATCH_MEAN_EDIT)
    result = run_pytest(str(ROOT), "--script", path.name, "--exitfirst", cwd=path.parent)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "collected 3 items" in result.stdout
    assert "change by up to" in result.stdout
    assert "dim=1, keepdim=True" in result.stdout


def test_the_single_stream_script_with_a_huber_loss_passes():
    path = write_variant("mse_loss", "huber_loss", ddqn_atari)
    check_batch_independence(path)
    check_q_values(path)


def test_the_option_is_known_when_its_value_is_an_existing_file():
    result = run_pytest("--script", "README.md", cwd=ROOT)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert result.stderr.strip() == f"ERROR: --script: there is no Python file {ROOT / 'README.md'}"


def test_a_missing_file_is_named_relative_to_the_working_directory():
    result = run_pytest("--script", "missing.py", cwd=ROOT / "docs")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert result.stderr.strip().endswith(f"no Python file {ROOT / 'docs' / 'missing.py'}")


def test_an_unimportable_file_gets_one_line():
    path = Path("broken.py").resolve()
    path.write_text("\nimport no_such_module\n")
    result = run_pytest(f"--script={path}", cwd=ROOT)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    cause = "ModuleNotFoundError: No module named 'no_such_module' (line 2)"
    assert result.stderr.strip() == f"ERROR: --script: cannot import {path}: {cause}"


@pytest.mark.parametrize(
    "source, message",
    [
        ("def train(:", r"SyntaxError: .*line 1"),
        ("raise SystemExit(2)", r"SystemExit: 2 \(line 1\)"),
        ("train = Args = None", "does not define QNetwork"),
    ],
)
def test_import_errors_name_their_cause(source, message):
    path = Path("broken.py").resolve()
    path.write_text(source)
    with pytest.raises(pytest.UsageError, match=message), import_variant(path):
        pass
