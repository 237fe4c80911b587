import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import record_calls

from plots import corridor
from plots.corridor import STATES, Corridor, Dueling, SingleStream, compute_final_error, train

PLANNED_TITLE = "Planned: Adam, each network's learning rate tuned"
EXPLORATORY_TITLE = "Exploratory: SGD, learning rate 1 for both networks"


@pytest.fixture(autouse=True)
def single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("num_actions", corridor.ACTION_COUNTS)
def test_the_true_values_solve_the_bellman_equations(num_actions):
    task = Corridor(num_actions)
    assert len(corridor.CELLS) == 70
    assert task.q.shape == (68, num_actions)
    policy = task.policy.numpy()
    reward = task.reward.numpy()
    discount = task.discount.numpy()
    next_state = task.next_state.numpy()
    transitions = np.einsum("sa,sat->st", policy * discount, np.eye(68)[next_state])
    value = np.linalg.solve(np.eye(68) - transitions, (policy * reward).sum(axis=1))
    assert task.q.numpy() == pytest.approx(reward + discount * value[next_state], abs=1e-5)
    # One cell below the large reward: up, down, then two blocked moves and the no-ops.
    expected = [1, 0.9**2] + [0.9] * (num_actions - 2)
    assert task.q[STATES.index((51, 8))].tolist() == pytest.approx(expected, rel=1e-3)
    assert task.q[STATES.index((41, 0))].max() == pytest.approx(0.9**18, rel=1e-2)


def test_no_constant_has_a_lower_error_than_the_best_constant():
    task = Corridor(5)
    errors = [(task.q - constant).square().sum().item() for constant in np.linspace(0, 1, 1001)]
    assert task.compute_best_constant_error() == pytest.approx(min(errors), rel=1e-4)


@pytest.mark.parametrize("aggregation, reduce", [("mean", torch.mean), ("max", torch.amax)])
def test_the_value_stream_equals_the_aggregate_of_q(aggregation, reduce):
    network = Dueling(2, 5, aggregation)
    states = torch.eye(68).repeat(2, 1, 1)
    value = network.value(network.trunk(states))[..., 0]
    assert torch.allclose(reduce(network(states), dim=-1), value, atol=1e-6)


@pytest.mark.parametrize("network", [SingleStream, Dueling])
def test_both_networks_approach_the_true_values(network):
    errors = train(network, Corridor(5), "adam", 1e-3, seed_count=3)
    assert len(set(errors[0])) == 3
    assert np.median(compute_final_error(errors)) < np.median(errors[0]) / 20


@pytest.mark.slow
def test_dueling_leads_at_twenty_actions_under_sgd_until_the_single_stream_gets_a_larger_rate():
    def measure_error(network, rate):
        return np.median(compute_final_error(train(network, Corridor(20), "sgd", rate, 3)))

    dueling_error = measure_error(Dueling, 1)
    assert measure_error(SingleStream, 4) < dueling_error < measure_error(SingleStream, 1)


def test_tuning_rejects_a_rate_that_diverges(monkeypatch):
    monkeypatch.setattr(corridor, "UPDATES", 40)
    monkeypatch.setitem(corridor.LEARNING_RATES, "sgd", (1e6, 0.5))
    assert corridor.tune_learning_rate(SingleStream, Corridor(5), "sgd") == 0.5


@pytest.mark.parametrize(
    "flags, aggregation, expected_rates, expected_titles",
    [
        (
            "",
            "mean",
            {"adam": {3e-4, 1e-3, 3e-3, 1e-2}, "sgd": {1}},
            [PLANNED_TITLE, EXPLORATORY_TITLE],
        ),
        (
            "--optimizer sgd --learning-rate 1e6 --aggregation none",
            "none",
            {"sgd": {1e6}},
            ["Exploratory: SGD, learning rate 1e+06 for both networks"],
        ),
        (
            "--learning-rate 0.1 --aggregation max",
            "max",
            {"adam": {0.1}},
            ["Exploratory: Adam, learning rate 0.1 for both networks"],
        ),
    ],
)
def test_the_flags_select_the_comparisons(
    monkeypatch, flags, aggregation, expected_rates, expected_titles
):
    monkeypatch.setattr(corridor, "UPDATES", 8)
    train_calls = record_calls(monkeypatch, corridor, "train")
    plot_calls = record_calls(monkeypatch, corridor, "plot_results")
    corridor.main(flags.split())
    rates = {}
    for _, _, optimizer_name, rate, _ in train_calls:
        rates.setdefault(optimizer_name, set()).add(rate)
    assert rates == expected_rates
    make_last_network = train_calls[-1][0]
    assert make_last_network(1, 5).aggregation == aggregation
    assert list(plot_calls[0][0]) == expected_titles
    assert Path("corridor.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_and_the_figure_show_each_networks_own_errors(monkeypatch, capsys):
    def fake_train(make_network, task, optimizer_name, learning_rate, seed_count):
        median = task.q.shape[1] * (1 if make_network is SingleStream else 3)
        return np.tile([median / 5, median, median * 2], (50, 1))

    monkeypatch.setattr(corridor, "train", fake_train)
    results = corridor.run_comparison(corridor.Comparison("sgd", 1.0))
    report = re.findall(r"(\d+) actions, (\w+).*: error (.*) at rate 1.0", capsys.readouterr().out)
    assert report == [
        ("5", "Single", "5 (1 to 10)"),
        ("5", "Dueling", "15 (3 to 30)"),
        ("10", "Single", "10 (2 to 20)"),
        ("10", "Dueling", "30 (6 to 60)"),
        ("20", "Single", "20 (4 to 40)"),
        ("20", "Dueling", "60 (12 to 120)"),
    ]

    task_axes, *panels = corridor.plot_results({EXPLORATORY_TITLE: results}).axes
    assert len(task_axes.patches) == 70
    for axes, num_actions in zip(panels, corridor.ACTION_COUNTS, strict=True):
        assert axes.get_title() == f"{num_actions} actions"
        assert {line.get_label(): line.get_ydata()[-1] for line in axes.lines} == pytest.approx(
            {
                "Single stream": num_actions,
                "Dueling (mean)": 3 * num_actions,
                "The best constant": Corridor(num_actions).compute_best_constant_error(),
            }
        )
