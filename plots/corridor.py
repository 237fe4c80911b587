"""Single-stream and dueling networks as the action count grows (Wang et al. 2016, section 4.1).

    0.1                            1     Entering a top cell gives its reward and ends the episode.
     |                             |     The actions are up, down, left and right, plus no-ops.
     | 10 cells           10 cells |
     +--------- 50 cells ----------+

Both networks learn the Q-values of one fixed policy by TD(0). The true values are known, so the
error is exact. Without --optimizer and --learning-rate, the script runs two comparisons: the
planned one (Adam, tuned rates) and an exploratory one (SGD, rate 1 for both networks).

From the paper: the corridor, the action counts, the epsilon-greedy policy of Q*, the layer sizes,
and the squared error summed over all states and actions. Our choices: the U shape and its rewards,
one-hot states, PyTorch's initialization, Adam, and 2,000 updates on uniformly drawn pairs. gamma
and the batch size are those at which the single stream converges best at 5 actions (of 0.9, 0.95
and 0.99; 32 and 128), so they may favour it.

Each network, at each action count, gets the learning rate with the lowest median error on 3 seeds,
and is reported on 10 others. A seed's error is its geometric mean over the last 500 updates. At 5
actions both choose Adam's lowest rate, so a lower one might be better. The shared SGD rate is the
best of 0.03, 0.1, 0.3 and 1 for both. The error is nearly all about state values: the best constant
scores 15, 29 and 58, and each state's exact mean scores 0.096.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn

# From the paper
CELLS = [(0, y) for y in range(10)] + [(x, 0) for x in range(1, 51)] + [(51, y) for y in range(10)]
ACTION_COUNTS = (5, 10, 20)
EPSILON = 0.001

# Unspecified in the paper. GAMMA and BATCH_SIZE were chosen on the single stream alone.
REWARDS = {(0, 9): 0.1, (51, 9): 1.0}
GAMMA = 0.9
BATCH_SIZE = 128
UPDATES = 2_000
TUNING_SEEDS = 3
SEEDS = 10
OPTIMIZERS: dict[str, Callable] = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
LEARNING_RATES = {"adam": (3e-4, 1e-3, 3e-3, 1e-2), "sgd": (1.0, 2.0, 4.0, 8.0, 16.0)}

# The figure
NETWORK_COLOURS = ("#0072B2", "#D55E00")
UPDATES_PER_POINT = 25
MAX_PLOTTED_ERROR = 1e6  # a diverged seed is clipped to this value

STATES = [cell for cell in CELLS if cell not in REWARDS]


def get_next_cell(cell: tuple[int, int], move: tuple[int, int]) -> tuple[int, int]:
    next_cell = (cell[0] + move[0], cell[1] + move[1])
    return next_cell if next_cell in CELLS else cell


class Corridor:
    """The task as tables of shape (states, actions), and the true Q-values of the policy."""

    def __init__(self, num_actions: int) -> None:
        moves = [(0, 1), (0, -1), (-1, 0), (1, 0)] + [(0, 0)] * (num_actions - 4)
        next_cells = [[get_next_cell(state, move) for move in moves] for state in STATES]
        self.reward = torch.tensor([[REWARDS.get(cell, 0.0) for cell in row] for row in next_cells])
        self.discount = torch.tensor(
            [[GAMMA * (cell not in REWARDS) for cell in row] for row in next_cells]
        )
        self.next_state = torch.tensor(  # a terminal cell's index is arbitrary: its discount is 0
            [[0 if cell in REWARDS else STATES.index(cell) for cell in row] for row in next_cells]
        )

        q_star = torch.zeros_like(self.reward)
        for _ in range(200):  # value iteration; the longest path to a reward is under 70 steps
            q_star = self.reward + self.discount * q_star.amax(dim=-1)[self.next_state]
        greedy_policy = nn.functional.one_hot(q_star.argmax(dim=-1), num_actions)
        self.policy = EPSILON / num_actions + (1 - EPSILON) * greedy_policy

        self.q = torch.zeros_like(self.reward)
        for _ in range(200):  # policy evaluation
            self.q = self.compute_td_target(self.q)

    def compute_td_target(self, q: Tensor) -> Tensor:
        """y(s, a) = r + gamma * sum_a' policy(a' | s') Q(s', a'), for q (..., states, actions)."""
        return self.reward + self.discount * (self.policy * q).sum(dim=-1)[..., self.next_state]

    def compute_best_constant_error(self) -> float:
        """Return min over c of the sum over (s, a) of (c - Q_true)^2. The minimizer is the mean."""
        return (self.q - self.q.mean()).square().sum().item()


class Linear(nn.Module):
    """An nn.Linear for each seed: (seeds, batch, in_features) -> (seeds, batch, out_features)."""

    def __init__(self, seed_count: int, in_features: int, out_features: int) -> None:
        super().__init__()
        bound = in_features**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(
            torch.empty(seed_count, in_features, out_features).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.empty(seed_count, 1, out_features).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class SingleStream(nn.Module):
    def __init__(self, seed_count: int, num_actions: int) -> None:
        super().__init__()
        self.trunk = nn.Sequential(Linear(seed_count, len(STATES), 50), nn.ReLU())
        self.head = nn.Sequential(
            Linear(seed_count, 50, 50), nn.ReLU(), Linear(seed_count, 50, num_actions)
        )

    def forward(self, state: Tensor) -> Tensor:
        return self.head(self.trunk(state))


class Dueling(nn.Module):
    def __init__(self, seed_count: int, num_actions: int, aggregation: str = "mean") -> None:
        super().__init__()
        self.aggregation = aggregation
        self.trunk = nn.Sequential(Linear(seed_count, len(STATES), 50), nn.ReLU())
        self.value = nn.Sequential(Linear(seed_count, 50, 25), nn.ReLU(), Linear(seed_count, 25, 1))
        self.advantage = nn.Sequential(
            Linear(seed_count, 50, 25), nn.ReLU(), Linear(seed_count, 25, num_actions)
        )

    def forward(self, state: Tensor) -> Tensor:
        features = self.trunk(state)
        value = self.value(features)
        advantage = self.advantage(features)
        if self.aggregation == "none":
            return value + advantage
        baseline = advantage.mean(dim=-1) if self.aggregation == "mean" else advantage.amax(dim=-1)
        return value + advantage - baseline.unsqueeze(-1)


@dataclass
class Comparison:
    """The settings that the two networks share in one row of the figure."""

    optimizer_name: str
    learning_rate: float | None  # None tunes each network's rate
    aggregation: str = "mean"


PLANNED_COMPARISON = Comparison("adam", learning_rate=None)  # fixed before any dueling run

Results = dict[int, dict[str, np.ndarray]]  # action count -> network name -> (UPDATES, seeds)


def train(
    make_network: Callable,
    corridor: Corridor,
    optimizer_name: str,
    learning_rate: float,
    seed_count: int,
) -> np.ndarray:
    """Return the sum over (s, a) of (Q - Q_true)^2 before each update: (UPDATES, seeds)."""
    network = make_network(seed_count, corridor.q.shape[1])
    optimizer = OPTIMIZERS[optimizer_name](network.parameters(), learning_rate, fused=True)
    one_hot_states = torch.eye(len(STATES)).repeat(seed_count, 1, 1)
    errors = np.zeros((UPDATES, seed_count))
    for update in range(UPDATES):
        q = network(one_hot_states)  # (seeds, states, actions)
        errors[update] = (q.detach() - corridor.q).square().sum(dim=(1, 2)).numpy()
        batch = torch.randint(corridor.q.numel(), (seed_count, BATCH_SIZE))  # indices of (s, a)
        td_error = (corridor.compute_td_target(q.detach()) - q).flatten(1).gather(1, batch)
        losses = td_error.square().mean(dim=1)  # (seeds,)
        optimizer.zero_grad()
        losses.sum().backward()  # a sum, so that each seed gets the gradient of its own loss
        optimizer.step()
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)  # a diverged seed ranks last


def compute_geometric_mean(errors: np.ndarray) -> np.ndarray:
    """(updates, seeds) -> (seeds,)"""
    return np.exp(np.log(errors).mean(axis=0))


def compute_final_error(errors: np.ndarray) -> np.ndarray:
    """Average each seed's last quarter of updates, because a single update's error is noisy."""
    return compute_geometric_mean(errors[-len(errors) // 4 :])


def tune_learning_rate(make_network: Callable, corridor: Corridor, optimizer_name: str) -> float:
    """Return the rate with the lowest median error, on seeds that the results do not use."""
    median_errors = {}
    for rate in LEARNING_RATES[optimizer_name]:
        torch.manual_seed(0)
        errors = train(make_network, corridor, optimizer_name, rate, TUNING_SEEDS)
        median_errors[rate] = np.median(compute_final_error(errors))
    return min(median_errors, key=lambda rate: median_errors[rate])


def describe_comparison(comparison: Comparison) -> str:
    status = "Planned" if comparison == PLANNED_COMPARISON else "Exploratory"
    optimizer = OPTIMIZERS[comparison.optimizer_name].__name__
    if comparison.learning_rate is None:
        return f"{status}: {optimizer}, each network's learning rate tuned"
    return f"{status}: {optimizer}, learning rate {comparison.learning_rate:g} for both networks"


def run_comparison(comparison: Comparison) -> Results:
    """Train both networks at each action count, and print their final errors."""
    print(describe_comparison(comparison))
    optimizer_name = comparison.optimizer_name
    networks: dict[str, Callable] = {
        "Single stream": SingleStream,
        f"Dueling ({comparison.aggregation})": partial(Dueling, aggregation=comparison.aggregation),
    }
    results: Results = {num_actions: {} for num_actions in ACTION_COUNTS}
    for num_actions in ACTION_COUNTS:
        corridor = Corridor(num_actions)
        for name, make_network in networks.items():
            rate = comparison.learning_rate
            if rate is None:
                rate = tune_learning_rate(make_network, corridor, optimizer_name)
            torch.manual_seed(1)
            errors = train(make_network, corridor, optimizer_name, rate, SEEDS)
            results[num_actions][name] = errors
            final_errors = compute_final_error(errors)
            print(
                f"{num_actions} actions, {name}: error {np.median(final_errors):.3g} "
                f"({final_errors.min():.3g} to {final_errors.max():.3g}) at rate {rate}",
                flush=True,
            )
    return results


def plot_task(axes: Axes) -> None:
    for x, y in CELLS:
        colour = "#009E73" if (x, y) in REWARDS else "#DDDDDD"
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colour, edgecolor="white"))
    for (x, y), reward in REWARDS.items():
        is_left = x == 0
        text_x = x + 1 if is_left else x - 1
        alignment = "left" if is_left else "right"
        axes.text(text_x, y, f"Reward {reward:g}, terminal", ha=alignment, va="center")
    description = (
        f"{len(CELLS)} cells. Four actions move up, down, left and right; the others are no-ops.\n"
        "Both networks learn the Q-values of one fixed, near-optimal policy."
    )
    axes.text(0.5, 0.48, description, ha="center", va="center", transform=axes.transAxes)
    axes.autoscale_view()
    axes.margins(0.01)
    axes.set(title="The corridor", aspect="equal")
    axes.set_axis_off()


def plot_errors(axes: Axes, num_actions: int, errors_by_network: dict[str, np.ndarray]) -> None:
    for (name, errors), colour in zip(errors_by_network.items(), NETWORK_COLOURS, strict=True):
        starts = np.arange(0, len(errors), UPDATES_PER_POINT)
        blocks = np.split(errors, starts[1:])
        points = np.array([compute_geometric_mean(block) for block in blocks])  # (points, seeds)
        points = points.clip(max=MAX_PLOTTED_ERROR)
        axes.plot(starts, np.median(points, axis=1), color=colour, label=name)
        axes.fill_between(
            starts, points.min(axis=1), points.max(axis=1), color=colour, alpha=0.2, linewidth=0
        )
    constant_error = Corridor(num_actions).compute_best_constant_error()
    axes.axhline(constant_error, color="grey", linestyle="--", label="The best constant")
    axes.set(title=f"{num_actions} actions", xlabel="Updates", yscale="log", xlim=(0, UPDATES))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def plot_results(results_by_title: dict[str, Results]) -> Figure:
    """Plot the task, and below it one row of panels for each comparison."""
    heights = [2.5] + [3.2] * len(results_by_title)  # inches
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), height_ratios=heights)
    task_row, *result_rows = [figure.add_subfigure(grid[index]) for index in range(len(heights))]
    plot_task(task_row.subplots())
    for row, (title, results) in zip(result_rows, results_by_title.items(), strict=True):
        panels = row.subplots(1, len(results), sharey=True, squeeze=False)[0]
        for axes, (num_actions, errors_by_network) in zip(panels, results.items(), strict=True):
            plot_errors(axes, num_actions, errors_by_network)
        panels[0].set_ylabel("Squared error of Q, summed")
        panels[-1].legend(frameon=False, loc="lower left")
        row.suptitle(f"{title} (median and range of {SEEDS} seeds)", fontweight="bold")
    return figure


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--optimizer", choices=OPTIMIZERS, help="run only this optimizer")
    parser.add_argument(
        "--learning-rate",
        type=float,
        help="run one optimizer (adam by default) at this rate, instead of tuning each network's",
    )
    parser.add_argument(
        "--aggregation",
        choices=["mean", "max", "none"],
        default="mean",
        help="the baseline that the dueling network subtracts from A (%(default)s)",
    )
    parser.add_argument("--out", type=Path, default=Path("corridor.png"), help="(%(default)s)")
    args = parser.parse_args(argv)
    if args.learning_rate is not None and not args.learning_rate > 0:
        parser.error("--learning-rate must be above 0")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # the tensors are too small to gain from more threads
    torch.set_flush_denormal(True)  # Adam's moments decay to subnormal floats, which are slow
    comparisons = [Comparison(args.optimizer or "adam", args.learning_rate, args.aggregation)]
    if args.optimizer is None and args.learning_rate is None:
        comparisons.append(Comparison("sgd", 1.0, args.aggregation))
    results_by_title = {
        describe_comparison(comparison): run_comparison(comparison) for comparison in comparisons
    }
    plot_results(results_by_title).savefig(args.out, dpi=150)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
