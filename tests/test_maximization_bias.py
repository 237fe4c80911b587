from pathlib import Path

import pytest

from plots import maximization_bias as bias


def make_table(values_in_b):
    return [[0.0, 0.0], values_in_b, [0.0]]


def test_the_q_learning_update_follows_its_equation():
    table = make_table([10, 2])
    bias.update_q([table], bias.A, 0, 1, bias.B)
    assert table[bias.A] == pytest.approx([0.1 * (1 + 10), 0])


@pytest.mark.parametrize(
    "random_value, expected", [(0.2, [0.1 * (1 + 2), 0]), (0.8, [0, 0.1 * (1 + 1)])]
)
def test_the_double_q_learning_update_follows_its_equation(monkeypatch, random_value, expected):
    monkeypatch.setattr(bias.random, "random", lambda: random_value)
    tables = [make_table([1, 5]), make_table([10, 2])]
    bias.update_double_q(tables, bias.A, 0, 1, bias.B)
    assert [table[bias.A][0] for table in tables] == pytest.approx(expected)


def test_q_learning_overestimates_and_double_q_learning_does_not(monkeypatch):
    results = bias.compare_methods(runs=400)
    left_fraction, estimate = results["Q-learning"].T
    double_left_fraction, double_estimate = results["Double Q-learning"].T
    assert left_fraction[0] == pytest.approx(0.5, abs=0.08)  # ties are broken uniformly
    assert left_fraction.max() > 0.9
    assert estimate.max() > 0.08
    assert double_left_fraction.max() < 0.6
    assert double_estimate.max() < 0.02
    assert 0.05 < double_left_fraction[-50:].mean() < 0.09 < left_fraction[-50:].mean()

    monkeypatch.setattr(bias, "compare_methods", lambda: results)
    bias.main(["--out", "new/figure.png"])
    assert Path("new/figure.png").read_bytes().startswith(b"\x89PNG")
