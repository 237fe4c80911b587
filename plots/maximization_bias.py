"""Maximization bias in Q-learning and Double Q-learning (Sutton & Barto 2018, Example 6.7).

                 any of 10 actions              left                 right
    end  <------------------------------  B  <----------  A (start)  ----------->  end
            reward from N(-0.1, 1)            reward 0                reward 0

The expected return is -0.1 for left and 0 for right, so an optimal agent goes left only to explore.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

A, B, END = range(3)
LEFT = 0
ACTIONS = 2, 10, 1  # in A, in B, and at the end, whose one value stays 0
EPSILON = 0.1
ALPHA = 0.1
GAMMA = 1.0
MEAN_REWARD = -0.1
EPISODES = 300

Table = list[list[float]]  # Q[s][a]


def sample_transition(s: int, a: int) -> tuple[float, int]:
    """Return the reward and the next state."""
    if s == A:
        return 0, B if a == LEFT else END
    return random.gauss(MEAN_REWARD, 1), END


def argmax(values: list[float]) -> int:
    """Break ties at random: all values start at 0, so the first index would favour LEFT."""
    max_value = max(values)
    return random.choice([a for a, value in enumerate(values) if value == max_value])


def update_q(tables: list[Table], s: int, a: int, r: float, s_next: int) -> None:
    (Q,) = tables
    Q[s][a] += ALPHA * (r + GAMMA * max(Q[s_next]) - Q[s][a])


def update_double_q(tables: list[Table], s: int, a: int, r: float, s_next: int) -> None:
    Q1, Q2 = tables if random.random() < 0.5 else reversed(tables)
    Q1[s][a] += ALPHA * (r + GAMMA * Q2[s_next][argmax(Q1[s_next])] - Q1[s][a])


def train_agent(update_tables: Callable, table_count: int) -> list[tuple[bool, float]]:
    """Return, for each episode, whether the agent chose LEFT and its estimate of Q(A, LEFT)."""
    tables = [[[0.0] * action_count for action_count in ACTIONS] for _ in range(table_count)]
    history = []
    for _ in range(EPISODES):
        s = A
        while s != END:
            estimates_by_action = zip(*(Q[s] for Q in tables), strict=True)
            values = [sum(estimates) / table_count for estimates in estimates_by_action]
            a = random.randrange(ACTIONS[s]) if random.random() < EPSILON else argmax(values)
            if s == A:
                history.append((a == LEFT, values[LEFT]))
            r, s_next = sample_transition(s, a)
            update_tables(tables, s, a, r, s_next)
            s = s_next
    return history


def compare_methods(runs: int = 10_000) -> dict[str, np.ndarray]:
    """Return each method's history, averaged over the runs: (EPISODES, 2)."""
    random.seed(1)
    methods = {"Q-learning": (update_q, 1), "Double Q-learning": (update_double_q, 2)}
    results = {}
    for name, (update_tables, table_count) in methods.items():
        histories = [np.array(train_agent(update_tables, table_count)) for _ in range(runs)]
        results[name] = np.mean(histories, axis=0)
    return results


def plot_results(results: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    estimate_axes, action_axes = figure.subplots(1, 2)
    for (name, history), colour in zip(results.items(), ["#CC79A7", "#0072B2"], strict=True):
        estimate_axes.plot(range(1, EPISODES + 1), history[:, 1], color=colour, label=name)
        action_axes.plot(range(1, EPISODES + 1), 100 * history[:, 0], color=colour, label=name)
    estimate_axes.axhline(GAMMA * MEAN_REWARD, color="grey", linestyle="--", label="True value")
    action_axes.axhline(
        100 * EPSILON / 2, color="grey", linestyle="--", label="Optimal ε-greedy policy"
    )
    estimate_axes.set(title="Estimated value", ylabel="Estimate of Q(A, left)")
    action_axes.set(title="Action selection", ylabel="Runs that go left, %", ylim=(0, 100))
    for axes in estimate_axes, action_axes:
        axes.set(xlabel="Episode", xlim=(0, EPISODES))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=Path("maximization_bias.png"), help="(%(default)s)"
    )
    args = parser.parse_args(argv)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results = compare_methods()
    for name, history in results.items():
        left_fraction = history[:, 0]
        print(
            f"{name}: left peaks at {left_fraction.max():.1%} in episode "
            f"{left_fraction.argmax() + 1}, and ends at {left_fraction[-1]:.1%}"
        )
    plot_results(results).savefig(args.out, dpi=150)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
