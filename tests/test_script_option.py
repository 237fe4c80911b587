"""`pytest --script` accepts sound variants, and each of its checks catches its kind of bug."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import variant_checks
from solution_support import apply_solution
from support import ROOT, write_edited_copy

CHECK_NAMES = [name for name in vars(variant_checks) if name.startswith("check_")]
SELECTION = "best_action = online(next_obs)"
EVALUATION = "next_value = target(next_obs)"
AGGREGATION = "return value + advantage - baseline"
MEAN = "advantage.mean(dim=1, keepdim=True)"
TARGET_CALL = "y = double_q_target(selector, target, reward, discount, next_obs)"
NO_GRAD = "@torch.no_grad()\ndef double_q_target", "def double_q_target"
# Each mistake: the edit, the check that catches it, and a part of that check's message.
MISTAKES = {
    "online evaluates": (
        (EVALUATION, "next_value = online(next_obs)"),
        "selection_and_evaluation",
        "online network both selects and evaluates",
    ),
    "target selects": (
        (SELECTION, "best_action = target(next_obs)"),
        "selection_and_evaluation",
        "plain DQN",
    ),
    "argmin": ((".argmax(dim=1, keep", ".argmin(dim=1, keep"), "selection_and_evaluation", "got"),
    "broadcast target": (
        ("best_action).squeeze(1)", "best_action)"),
        "selection_and_evaluation",
        r"not \(3, 3\)",
    ),
    "gradient through the target": (NO_GRAD, "target_gradient", "treat y as a constant"),
    "target is online": (
        ("copy.deepcopy(self.online)", "self.online"),
        "target_network",
        "separate and frozen copy",
    ),
    "swapped arguments": (
        ("double_q_target(selector, target,", "double_q_target(target, selector,"),
        "target_network",
        "separate and frozen copy",
    ),
    "inverted flag": (("if args.double", "if not args.double"), "target_network", "plain DQN"),
    "target never copied": (
        ("target_weight.lerp_(weight, tau)", "weight.lerp(target_weight, tau)"),
        "target_network",
        "must follow the online network",
    ),
    "target copied at every step": (
        ("step % args.target_network_frequency == 0", "True"),
        "target_network",
        "stay frozen",
    ),
    "target unused": (("mse_loss(q, y)", "mse_loss(q, reward)"), "target_network", "not depend"),
    "target bypassed": (
        (TARGET_CALL, "y = reward + discount * target(next_obs).amax(1).detach()"),
        "target_network",
        "never computes",
    ),
    "no value stream": ((AGGREGATION, "return advantage"), "aggregation", "section 7"),
    "no baseline": ((AGGREGATION, "return value + advantage"), "aggregation", "section 7"),
    "mean over states": ((MEAN, "advantage.mean(dim=0)"), "aggregation", "section 7"),
    "mean over the batch": ((MEAN, "advantage.mean()"), "batch_independence", "mixes"),
    "unsaved array": (("[self.terminated, ", "["), "resume", "get_saved_arrays"),
    "no terminal mask": (
        ("(1 - terminated.float())", "torch.ones_like(reward)"),
        "q_values",
        "bootstraps from terminal states",
    ),
}
NOISY_LAYER = """class NoisyLinear(nn.Linear):
    def __init__(self, input_count, output_count):
        super().__init__(input_count, output_count)
        self.sigma = nn.Parameter(torch.full_like(self.weight, 0.5 / input_count**0.5))

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        rows, columns = (torch.randn(count) for count in self.weight.shape)
        noise = torch.outer(rows.sign() * rows.abs().sqrt(), columns.sign() * columns.abs().sqrt())
        return nn.functional.linear(x, self.weight + self.sigma * noise, self.bias)


class QNetwork"""
STEP_INCREMENT = "        state.step += args.num_envs\n"
SCHEDULE = 'state.optimizer.param_groups[0]["lr"] = 3e-4 * (1 - state.step / args.total_timesteps)'
SOUND_VARIANTS = {
    "noisy layers": [
        ("class QNetwork", NOISY_LAYER),
        ("nn.Linear(512, 1)", "NoisyLinear(512, 1)"),
        ("nn.Linear(512, num_actions)", "NoisyLinear(512, num_actions)"),
    ],
    "Huber loss": [("mse_loss", "huber_loss")],
    "learning-rate schedule": [(STEP_INCREMENT, f"        {SCHEDULE}\n{STEP_INCREMENT}")],
    "detached target": [NO_GRAD, ("mse_loss(q, y)", "mse_loss(q, y.detach())")],
}


def write_variant(*edits):
    return write_edited_copy(ROOT / "dueling_ddqn_atari.py", "my_variant", *edits)


def run_all_checks(path):
    for name in CHECK_NAMES:
        with suppress(pytest.skip.Exception):  # the single stream has no aggregation
            getattr(variant_checks, name)(path)


def run_pytest(*argv, cwd):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *argv]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit, check_name, message",
    MISTAKES.values(),
    ids=MISTAKES,
)
def test_a_mistake_fails_its_check(edit, check_name, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        getattr(variant_checks, f"check_{check_name}")(write_variant(edit))


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND_VARIANTS)
def test_a_sound_variant_passes(name):
    run_all_checks(write_variant(*SOUND_VARIANTS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["n_step", "prioritized", "ddqn_1024"])
def test_a_solution_passes(name, tmp_path):
    run_all_checks(Path(apply_solution(name, tmp_path).__file__))


def test_the_command_fails_a_copy_with_neither_idea_and_deselects_by_name():
    path = write_variant(MISTAKES["online evaluates"][0], MISTAKES["no value stream"][0])
    selection = "not (resume or q_values or target_)"
    result = run_pytest(str(ROOT), "--script", path.name, "-k", selection, cwd=path.parent)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "2 failed, 1 passed, 4 deselected" in result.stdout
    assert "keepdim" not in result.stdout  # a failure does not give the line


def test_the_option_is_known_when_its_value_is_an_existing_file():
    result = run_pytest("--script", "README.md", cwd=ROOT)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert result.stderr.strip() == f"ERROR: --script: there is no Python file {ROOT / 'README.md'}"


@pytest.mark.slow
def test_a_missing_file_is_named_relative_to_the_working_directory():
    result = run_pytest("--script", "missing.py", cwd=ROOT / "docs")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert result.stderr.strip().endswith(f"no Python file {ROOT / 'docs' / 'missing.py'}")


@pytest.mark.slow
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
    with pytest.raises(pytest.UsageError, match=message), variant_checks.import_variant(path):
        pass
