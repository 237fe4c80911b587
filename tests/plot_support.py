"""Write small logs, and inspect what the plotter makes of them."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from plots.curves.drawing import plot_curves
from plots.curves.reading import read_runs

EXPORT_HEADER = "env_id,algorithm,seed,step,return\n"


def write_log(run_dir, games, scalars=None, purge_step=None, **changes):
    """Add an event file to run_dir. Without purge_step, it is as CleanRL writes it."""
    settings = dict(env_id="Pong", exp_name="ddqn_atari", seed=1, learning_rate=0.1) | changes
    with SummaryWriter(run_dir, purge_step=purge_step) as writer:
        rows = "".join(f"\n|{name}|{value}|" for name, value in settings.items())
        writer.add_text("hyperparameters", "|param|value|\n|-|-|" + rows)
        for tag, points in {"charts/episodic_return": games, **(scalars or {})}.items():
            for step, value in points:
                writer.add_scalar(tag, value, step)


def load_runs(*paths, **options):
    return read_runs([Path(path) for path in paths or ["runs"]], **options)


def get_panels(figure):
    return [axes for axes in figure.axes if axes.get_legend()]


def get_legends(runs):
    """Return {env_id: legend entries}, with wrapped entries on one line."""
    return {
        axes.get_title(): [text.get_text().replace("\n", " ") for text in axes.get_legend().texts]
        for axes in get_panels(plot_curves(runs))
    }
