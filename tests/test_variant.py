"""The tests that `python -m pytest --script PATH` runs. The default is the dueling script.

A variant that changes one of these pieces on purpose deselects its test: -k "not aggregation".
"""

import pytest
import variant_checks
from support import ROOT


@pytest.fixture
def path(pytestconfig):
    return pytestconfig.option.script or ROOT / "dueling_ddqn_atari.py"


def test_selection_and_evaluation(path):
    variant_checks.check_selection_and_evaluation(path)


def test_target_gradient(path):
    variant_checks.check_target_gradient(path)


def test_target_network(path):
    variant_checks.check_target_network(path)


def test_aggregation(path):
    variant_checks.check_aggregation(path)


def test_batch_independence(path):
    variant_checks.check_batch_independence(path)


def test_resume(path):
    variant_checks.check_resume(path)


def test_q_values(path):
    variant_checks.check_q_values(path)
