"""The tests that `python -m pytest --script PATH` runs. The default is the dueling script."""

import pytest
from support import ROOT
from variant_checks import check_batch_independence, check_q_values, check_resume


@pytest.fixture
def script_path(pytestconfig):
    return pytestconfig.option.script or ROOT / "dueling_ddqn_atari.py"


def test_q_values_do_not_depend_on_the_rest_of_the_batch(script_path):
    check_batch_independence(script_path)


def test_a_stopped_run_resumes_to_the_same_weights(script_path):
    check_resume(script_path)


def test_the_true_q_values_of_a_small_task_are_learned(script_path):
    check_q_values(script_path)
