"""Write small logs, and inspect what plot_curves.py makes of them."""

import itertools
import math
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from plots.plot_curves import (
    RETURN_TAG,
    compute_curves,
    find_inputs,
    plot_curves,
    read_points,
)

EXPORT_HEADER = "env_id,algorithm,seed,step,return\n"
WALL_TIMES = itertools.count(1_700_000_000)


def write_events(run_dir, scalars, settings=None, purge_step=None):
    """Add an event file with the records that SummaryWriter writes, without importing torch."""
    wall_time = next(WALL_TIMES)
    events = [Event(wall_time=wall_time, file_version="brain.Event:2")]
    if purge_step:
        events.append(Event(step=purge_step, session_log=SessionLog(status=SessionLog.START)))
    if settings:
        rows = "".join(f"\n|{name}|{value}|" for name, value in settings.items())
        tensor = dict(string_val=[f"|param|value|\n|-|-|{rows}".encode()])
        value = dict(tag="hyperparameters/text_summary", tensor=tensor)
        events.append(Event(summary=dict(value=[value])))
    for tag, points in scalars.items():
        for step, value in points:
            events.append(Event(step=step, summary=dict(value=[dict(tag=tag, simple_value=value)])))
    path = Path(run_dir, f"events.out.tfevents.{wall_time}.host")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())
    return path


def write_log(run_dir, games, scalars=None, purge_step=None, **changes):
    """Add a training run's event file. Without purge_step, it is as CleanRL writes it."""
    settings = dict(env_id="Pong", exp_name="ddqn_atari", seed=1, learning_rate=0.1) | changes
    return write_events(run_dir, {RETURN_TAG: games, **(scalars or {})}, settings, purge_step)


def load_points(*paths, **options):
    return read_points(find_inputs([Path(path) for path in paths or ["runs"]]), **options)


def load_runs(*paths, tag=RETURN_TAG, **options):
    """Return {(env_id, algorithm, seed): [(step, value), ...]}."""
    points = load_points(*paths, tag=tag, **options)
    runs = points[points.tag == tag].groupby(["env_id", "algorithm", "seed"])
    return {key: list(zip(run.step, run.value, strict=True)) for key, run in runs}


def make_figure(*paths, window=100, max_step=math.inf):
    return plot_curves(compute_curves(load_points(*paths), RETURN_TAG, window, max_step), "Score")


def get_legends(*paths):
    """Return {env_id: legend entries}, with wrapped entries on one line."""
    return {
        axes.get_title(): [text.get_text().replace("\n", " ") for text in axes.get_legend().texts]
        for axes in make_figure(*paths).axes
    }
