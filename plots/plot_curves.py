"""Plot learning curves, and tabulate final scores.

A PATH is a TensorBoard event file, a Stable-Baselines3 monitor.csv, a CSV downloaded from
TensorBoard, an export written by --csv, or a directory with any of these below it.

Runs are averaged only if they share the file format, the script and all initial settings but the
seed. A file without settings is labelled by its path below the common parent, less its seed.

A line is the mean over seeds of each seed's moving average, and the band is their range. Where a
seed has no data, the others are thin lines. A run ends at its last game, or at --max-step if that
is earlier, or later by less than the run's longest interval between games. The table gives the
moving average at the last step that all seeds reached, and the evaluation of the models of one
step: the latest of the steps at which the most seeds were evaluated.
"""

import argparse
import io
import itertools
import math
import os
import re
import struct
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import google_crc32c
import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

RETURN_TAG = "charts/episodic_return"
EVALUATION_TAG = "eval/episodic_return"
REFILL_TAG = "charts/replay_refill"
SETTINGS_TAG = "hyperparameters/text_summary"
EXPORT_COLUMN_NAMES = {RETURN_TAG: "return"}
ALGORITHM_NAMES = {
    "ddqn_atari": "Double DQN",
    "dueling_ddqn_atari": "Dueling Double DQN",
    "dqn_atari": "CleanRL DQN",
}
NON_LEARNING_SETTINGS = {
    *("run_dir", "resume", "evaluate", "eval_episodes", "capture_video"),
    *("checkpoint_frequency", "snapshot_frequency", "save_model", "upload_model", "hf_entity"),
    *("track", "wandb_project_name", "wandb_entity"),
    *("cuda", "cuda_graphs", "torch_deterministic", "async_envs"),
}
VARIANT_KEY = ["env_id", "algorithm"]
RUN_KEY = [*VARIANT_KEY, "seed"]
POINT_COLUMNS = [*RUN_KEY, "tag", "step", "value"]  # of "points": a row for each logged value
Settings = dict[str, str]


def print_warning(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def get_algorithm_name(settings: Settings) -> str:
    name = ALGORITHM_NAMES.get(settings["exp_name"], settings["exp_name"])
    if settings.get("double") != "False":
        return name
    return name.replace("Double ", "") if "Double " in name else f"{name}, no Double Q"


def find_differing_settings(all_settings: list[Settings]) -> set[str]:
    all_items = [set(settings.items()) for settings in all_settings]
    names = {name for name, _ in set.union(*all_items) - set.intersection(*all_items)}
    schedule_names = ["exploration_fraction", "total_timesteps"]
    if names.issuperset(schedule_names):  # different fractions may be the same number of steps
        decay_steps = pd.DataFrame(all_settings)[schedule_names].astype(float).prod(axis=1)
        if np.allclose(decay_steps, decay_steps[0]):
            names.remove("exploration_fraction")
    return names - NON_LEARNING_SETTINGS


def build_label(settings: Settings, all_settings: list[Settings]) -> str:
    """Return the algorithm's name, with the settings that differ among its runs on this env_id."""
    algorithm = get_algorithm_name(settings)
    peers = [other for other in all_settings if other["env_id"] == settings["env_id"]]
    peers = [other for other in peers if get_algorithm_name(other) == algorithm]
    names = find_differing_settings(peers) - {"exp_name", "double", "seed"}
    details = ", ".join(f"{name}={settings[name]}" for name in sorted(names & settings.keys()))
    return f"{algorithm} ({details})" if details else algorithm


def parse_run_path(path: Path, all_paths: Iterable[Path]) -> dict:
    """Return the env_id, algorithm and seed of a run that records no settings."""
    parent = Path(os.path.commonpath([other.parent for other in all_paths]))
    name = path.relative_to(parent).as_posix()
    if match := re.search(r"(ALE[_-])?([A-Za-z0-9]+-v\d+)__(.+)__(\d+)__\d+", path.name):
        namespace, game, exp_name, seed = match.groups()
        label = name.removesuffix(path.name) + get_algorithm_name({"exp_name": exp_name})
        return dict(env_id=f"ALE/{game}" if namespace else game, algorithm=label, seed=int(seed))
    if match := re.search(r"[ _/-]*seed[ _=-]?(\d+)", name, re.IGNORECASE):
        label = name.replace(match[0], "", 1).strip(" _/-") or parent.name
        return dict(env_id="", algorithm=label, seed=int(match[1]))
    return dict(env_id="", algorithm=name, seed=0)


# ---- Event files. TensorBoard's reader is ten times slower, and hides corrupt records. ----

HEADER = struct.Struct("<QI")  # the event's length, and that length's checksum
FOOTER = struct.Struct("<I")  # the event's checksum
PURGE_FIELD = Event(session_log=SessionLog(status=SessionLog.START)).SerializeToString()
RESUME_SETTINGS = {"total_timesteps", "exploration_fraction", "script_hash", "precision"}


@dataclass
class Log:
    path: Path
    start_time: float
    purge_step: int  # 0 if the writer had none, 1 in a new run, and above 1 in a resume
    settings: Settings
    points: pd.DataFrame


def compute_checksum(data: bytes) -> int:
    """Return the masked CRC32C of the TFRecord format: rotated right by 15 bits, plus an offset."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_records(path: Path) -> Iterator[bytes]:
    """Yield each serialized event. An incomplete last record, as in a running job, is ignored."""
    data = path.read_bytes()
    offset = 0
    while (start := offset + HEADER.size) <= len(data):
        length, length_checksum = HEADER.unpack_from(data, offset)
        end = start + length + FOOTER.size
        record = data[start : start + length]
        if FOOTER.pack(compute_checksum(record)) != data[start + length : end]:
            is_length_valid = compute_checksum(data[offset : offset + 8]) == length_checksum
            if len(data.rstrip(b"\0")) >= (end if is_length_valid else start):
                raise ValueError(f"{path} is corrupt: checksum mismatch at byte {offset}.")
            if end <= len(data):
                print_warning(f"{path} ends in zero bytes: ignoring it from byte {offset}.")
            return
        yield record
        offset = end


def read_event_file(path: Path, tag: str) -> Log:
    """Read the settings, the evaluation, the refills and the tags whose names contain tag."""
    markers = [name.encode() for name in (tag, SETTINGS_TAG, EVALUATION_TAG, REFILL_TAG)]
    relevant_pattern = re.compile(b"|".join(map(re.escape, [*markers, PURGE_FIELD])))
    records = read_records(path)
    start_time = Event.FromString(next(records, b"")).wall_time
    purge_step = 0
    settings = {}
    rows = []
    for event in map(Event.FromString, filter(relevant_pattern.search, records)):
        if event.HasField("session_log"):
            purge_step = event.step
        for value in event.summary.value:
            if value.HasField("simple_value"):
                rows.append((value.tag, event.step, value.simple_value))
            elif len(value.tensor.float_val) == 1:  # add_scalar(new_style=True)
                rows.append((value.tag, event.step, value.tensor.float_val[0]))
            elif value.tag == SETTINGS_TAG:  # a Markdown table, whose first row here is "|-|-|"
                text = value.tensor.string_val[0].decode()
                settings = dict(re.findall(r"\n\|(.*?)\|(.*)\|", text)[1:])
    points = pd.DataFrame(rows, columns=["tag", "step", "value"])
    # Evaluation games get the step of their model, so that a resume from it does not purge them.
    # Our scripts number them from that step + 1, and CleanRL from 0.
    if steps := points.step[points.tag == EVALUATION_TAG].tolist():
        model_step = steps[0] - 1 if steps[0] else int(settings.get("total_timesteps", 0))
        points.loc[points.tag == EVALUATION_TAG, "step"] = model_step
    return Log(path, start_time, purge_step, settings, points.astype({"step": int, "value": float}))


def merge_logs(earlier: Log, later: Log) -> None:
    """Add later to earlier, less what it purges and the smaller of two evaluations of a model."""
    retained = earlier.points[earlier.points.step < (later.purge_step or math.inf)]
    points = pd.concat([retained.assign(file=0), later.points.assign(file=1)], ignore_index=True)
    games = points[points.tag == EVALUATION_TAG]
    largest_file = games.groupby("step").file.transform(lambda files: files.mode().max())
    earlier.points = points.drop(index=games.index[games.file != largest_file])
    if later.purge_step == 1 and later.settings:  # a restart, perhaps of an edited script
        earlier.settings = later.settings


def read_logs(paths: Iterable[Path], tag: str) -> list[Log]:
    """Read the event files of one directory, and return one log for each run in them."""
    files = [read_event_file(path, tag) for path in sorted(paths)]
    logs: list[Log] = []
    for file in sorted(files, key=lambda file: file.start_time):
        # A resume may add an Args field, and a file without settings holds an evaluation.
        is_continuation = file.purge_step > 1 or not file.settings
        candidates = [log for log in logs if log.settings and is_continuation]
        for log in logs if file.purge_step else []:
            if find_differing_settings([log.settings, file.settings]) <= RESUME_SETTINGS:
                candidates.append(log)
        if candidates:
            merge_logs(candidates[-1], file)
        elif file.settings or len(file.points):
            logs.append(file)
    return logs or files[:1]


def read_run(run_dir: Path) -> tuple[Settings, pd.DataFrame]:
    """Return the settings that the run started with, and the step and value of each game."""
    logs = read_logs(run_dir.glob("*tfevents*"), RETURN_TAG)
    if len(logs) != 1:
        raise ValueError(f"expected the event files of 1 run in {run_dir}, found {len(logs)} runs.")
    return logs[0].settings, logs[0].points.query("tag == @RETURN_TAG")[["step", "value"]]


def read_event_runs(paths: list[Path], tag: str) -> Iterator[tuple[Path, pd.DataFrame]]:
    logs = []
    for run_dir in sorted({path.parent for path in paths}):
        for log in read_logs([path for path in paths if path.parent == run_dir], tag):
            if (log.points.tag == tag).any():
                logs.append(log)
            else:
                tags = ", ".join(read_event_file(log.path, tag="").points.tag.unique()) or "none"
                print_warning(f"skipping {log.path}: it has no {tag}. Values for --tag: {tags}.")
    all_settings = [log.settings for log in logs if {"env_id", "exp_name"} <= log.settings.keys()]
    for log in logs:
        identity = parse_run_path(log.path.parent, [other.path.parent for other in logs])
        if log.settings in all_settings:
            identity["env_id"] = log.settings["env_id"]
            identity["algorithm"] = build_label(log.settings, all_settings)
        if re.fullmatch(r"-?\d+", log.settings.get("seed", "")):
            identity["seed"] = int(log.settings["seed"])
        is_only_run = sum(other.path.parent == log.path.parent for other in logs) == 1
        yield log.path.parent if is_only_run else log.path, log.points.assign(**identity)


# ---- CSV files ----


def read_cells(path: Path, header_row: int = 1, row_count: int | None = None) -> pd.DataFrame:
    """Return the text of the non-empty rows, by row number, under lower-case column names."""
    options = dict(dtype=str, na_filter=False, skip_blank_lines=False, skipinitialspace=True)
    try:
        with path.open(encoding="utf-8") as file:
            options["sep"] = max(",;\t", key=file.readline().count)
        # With a header, pandas would take an extra field for an index and shift the columns.
        cells = pd.read_csv(path, header=None, skiprows=header_row - 1, nrows=row_count, **options)
    except ValueError as error:
        raise ValueError(f"cannot read {path} as UTF-8 CSV: {str(error).strip()}.") from None
    cells = cells.map(lambda text: " ".join(text.split()).removeprefix("'"))
    cells.columns = [name.lower() for name in cells.iloc[0]]
    cells.index += header_row
    cells.attrs = {"path": path, "delimiter": options["sep"]}
    return cells[cells.ne("").any(axis=1)].iloc[1:]


def reject_cells(column: pd.Series, is_invalid: pd.Series, cause: str) -> None:
    if is_invalid.any():
        row = is_invalid.idxmax()
        location = f"{column.attrs['path']}, row {row}"
        raise ValueError(f"{location}: {column.name} is {column[row]!r}: {cause}.")


def parse_numbers(column: pd.Series, dtype: type = float) -> pd.Series:
    """Accept a decimal point or a decimal comma, and no thousands separator."""
    text = column.str.translate(str.maketrans(",\N{MINUS SIGN}E", ".-e"))
    is_ambiguous = text.str.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}")
    if dtype is float and column.attrs["delimiter"] == ",":  # here 1.125 is not 1125
        is_ambiguous &= column.str.contains(",")
    reject_cells(column, is_ambiguous, "ambiguous. Remove a thousands separator, or append a 0")
    numbers = pd.to_numeric(text, errors="coerce")
    is_invalid = numbers % 1 != 0 if dtype is int else numbers.isna() & ~text.isin(["nan", "NaN"])
    reject_cells(column, is_invalid, f"expected {dtype.__name__}, without thousands separators")
    if dtype is int and text.str.contains("e", regex=False).any():
        print_warning(f"{column.attrs['path']}: {column.name} in E notation may have been rounded.")
    return numbers.astype(dtype)


def read_exports(paths: list[Path], tag: str) -> Iterator[tuple[Path, pd.DataFrame]]:
    value_column = EXPORT_COLUMN_NAMES.get(tag, tag).lower()
    for path in paths:
        cells = read_cells(path)
        for name in VARIANT_KEY:
            reject_cells(cells[name], cells[name] == "", "expected a name")
        points = cells.assign(seed=parse_numbers(cells.seed, int), tag="", value=0.0)
        if value_column in cells:
            points = points.assign(tag=tag, value=parse_numbers(cells[value_column]))
        yield path, points.assign(step=parse_numbers(cells.step, int))


def read_downloads(paths: list[Path], tag: str) -> Iterator[tuple[Path, pd.DataFrame]]:
    """A download does not record its tag, so it is assumed to hold the plotted one."""
    for path in paths:
        cells = read_cells(path)
        parse_numbers(cells["wall time"])  # rejects a row that is not an event, such as a total
        points = cells.assign(step=parse_numbers(cells.step, int), value=parse_numbers(cells.value))
        yield path, points.assign(tag=tag, **parse_run_path(path.with_suffix(""), paths))


def read_monitor_file(path: Path, env_count: int) -> pd.DataFrame:
    """After a JSON line and a header, each row has a game's return (r) and its length (l)."""
    from ale_py.roms import get_all_rom_ids  # only this format needs the emulator's package

    cells = read_cells(path, header_row=2)
    if not {"r", "l"} <= set(cells.columns):
        raise ValueError(f"{path}, row 2: expected the columns r,l,t.")
    match = re.search(r'"env_id": "(?!None")(.*?)"', path.read_text("utf-8"))
    env_id = match[1] if match else ""
    name = re.sub(r"^ALE/|(-ram)?(NoFrameskip|Deterministic)?-v\d+$", "", env_id).lower()
    # Monitor is inside AtariWrapper, which repeats each action four times under every Atari id.
    repeat_count = 4 if name in {rom_id.replace("_", "") for rom_id in get_all_rom_ids()} else 1
    steps = env_count * parse_numbers(cells["l"], int).cumsum() // repeat_count
    return pd.DataFrame({"env_id": env_id, "step": steps, "value": parse_numbers(cells["r"])})


def read_monitor_runs(paths: list[Path], tag: str) -> Iterator[tuple[Path, pd.DataFrame]]:
    """0.monitor.csv, 1.monitor.csv, ... are the environments of one run, which step together."""
    runs: dict[Path, list[Path]] = {}
    for path in paths:
        prefix = re.sub(r"^\d+\.monitor$|\.?monitor$", "", path.stem)
        runs.setdefault(path.parent / prefix, []).append(path)
    for run_path, files in runs.items():
        points = pd.concat(read_monitor_file(path, env_count=len(files)) for path in files)
        if points.env_id.nunique() > 1:
            raise ValueError(f"the monitor files of {run_path} record more than one env_id.")
        identity = parse_run_path(run_path, runs)
        label = f"SB3 {identity['algorithm']}"
        yield run_path, points.assign(tag=RETURN_TAG, algorithm=label, seed=identity["seed"])


# ---- From paths to curves ----

READERS = {
    "export": read_exports,
    "run directory": read_event_runs,
    "SB3 monitor": read_monitor_runs,
    "TensorBoard CSV": read_downloads,
}


def find_files(path: Path, visited_dirs: set[Path]) -> Iterator[Path]:
    """Yield the event files and CSV files at or below path, following symlinks."""
    if re.fullmatch(r"\d+\.monitor\.csv", path.name):  # its steps depend on its siblings' count
        yield from path.parent.resolve().glob("[0-9]*.monitor.csv")
    elif path.is_file():
        yield path.parent.resolve() / path.name
    elif path.is_dir() and path.resolve() not in visited_dirs:
        visited_dirs.add(path.resolve())
        for child in path.iterdir():
            if child.is_dir() or "tfevents" in child.name or child.suffix.lower() == ".csv":
                yield from find_files(child, visited_dirs)


def detect_format(path: Path) -> str:
    if "tfevents" in path.name and path.suffix != ".csv":
        return "run directory"
    if path.read_bytes().startswith(b"#{"):
        return "SB3 monitor"
    columns = read_cells(path, row_count=1).columns.drop("", errors="ignore")
    if columns.is_unique and {*RUN_KEY, "step"} <= set(columns):
        return "export"
    if columns.is_unique and {"wall time", "step", "value"} <= set(columns):
        return "TensorBoard CSV"
    raise ValueError(f"{path}, row 1: expected {','.join(RUN_KEY)},step or Wall time,Step,Value.")


def find_inputs(paths: list[Path]) -> dict[Path, str]:
    """Return {file: format}. An unknown format is an error only for a file that is in paths."""
    named_files = {path.resolve(strict=True) for path in paths}
    files = []
    for path in paths:
        if not (found_files := list(find_files(path, set()))):
            print_warning(f"skipping {path}: it contains no event file and no CSV file.")
        files += found_files
    # Of the names of one file the last is kept, which is not a symlink if possible.
    files_by_target = {file.resolve(): file for file in sorted(files, key=Path.is_symlink)[::-1]}
    inputs = {}
    for target, file in sorted(files_by_target.items()):
        try:
            inputs[file] = detect_format(file)
        except ValueError as error:
            if target in named_files:
                raise
            print_warning(f"skipping a file: {error}")
    exports = [file for file in inputs if inputs[file] == "export"]
    log_dirs = {parent for file in inputs if file not in exports for parent in file.parents}
    for file in exports:
        if file.parent in log_dirs and file.resolve() not in named_files:
            print_warning(f"skipping {file}, an export beside the logs. To plot it, name it.")
            inputs[file] = "skipped export"
    return inputs


def separate_runs(points: pd.DataFrame) -> None:
    """Add suffixes to the algorithm column, so that only distinct seeds of one format share it."""
    parent = os.path.commonpath([source.parent for source in points.source.unique()])
    variants: dict[tuple[str, str], dict[int, str]] = {}  # {(env_id, label): {seed: format}}
    runs = points.groupby(["source", "kind", *RUN_KEY], sort=False)
    for (source, file_format, env_id, label, seed), index in runs.groups.items():
        while peers := variants.setdefault((env_id, label), {}):
            if file_format not in peers.values():  # their settings cannot be compared
                label += f" [{file_format}]"
            elif seed in peers:  # not an independent sample
                label += f" [{source.relative_to(parent).as_posix()}]"
            else:
                break
        peers[seed] = file_format
        points.loc[index, "algorithm"] = label


def read_points(inputs: dict[Path, str], tag: str = RETURN_TAG, env_id: str = "") -> pd.DataFrame:
    """Return the points of every run that has values of tag, in order of step."""
    tables = []
    for name, read_files in READERS.items():
        for source, table in read_files([file for file in inputs if inputs[file] == name], tag):
            is_finite = np.isfinite(table.value)
            if not is_finite.all():
                print_warning(f"{source}: ignoring {sum(~is_finite)} NaN or infinite values.")
            if (table.tag[is_finite] == tag).any():
                tables.append(table.loc[is_finite, POINT_COLUMNS].assign(source=source, kind=name))
            else:
                print_warning(f"skipping {source}: it has no {tag}.")
    if not tables:
        raise ValueError(f"no input has values of {tag}.")
    points = pd.concat(tables, ignore_index=True)
    known_env_ids = set(points.env_id.unique()) - {""}
    default_env_id = known_env_ids.pop() if len(known_env_ids) == 1 else "Unknown game"
    for source in [] if env_id else points.source[points.env_id == ""].unique():
        print_warning(f"{source} records no env_id: using {default_env_id}. See --env-id.")
    points["env_id"] = points.env_id.replace("", env_id or default_env_id)
    separate_runs(points)
    return points.sort_values(POINT_COLUMNS, ignore_index=True)


def compute_curves(points: pd.DataFrame, tag: str, window: int, max_step: float) -> pd.DataFrame:
    """Return the points of tag up to max_step, with their moving average and their run's end."""
    curves = points[points.tag == tag].copy()
    runs = curves.groupby(RUN_KEY)
    curves["average"] = runs.value.transform(lambda run: run.rolling(window, min_periods=1).mean())
    last_step = runs.step.transform("max")
    longest_interval = runs.step.transform(lambda steps: np.diff(steps).max(initial=0))
    curves["end_step"] = last_step.mask(max_step < last_step + longest_interval, max_step)
    if curves.step.min() > max_step:
        raise ValueError(f"--max-step is before the first value, at step {curves.step.min()}.")
    for (env_id, label, seed), step in runs.step.min()[runs.step.min() > max_step].items():
        print_warning(f"skipping {env_id}, {label}, seed {seed}: it starts at step {step:,}.")
    return curves[curves.step <= max_step]


# ---- The figure. Its colours are from the colour-blind safe palettes of Okabe-Ito and Tol. ----

AGENT_COLOURS = {"Double DQN": "#0072B2", "Dueling Double DQN": "#D55E00"}
COLOURS = ["#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255", "#999933", "#332288"]


def assign_styles(labels: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return {label: (line style, colour)}. Each agent's first variant has the agent's colour."""
    agent_styles: dict = {name: ("-", colour) for name, colour in AGENT_COLOURS.items()}
    other_styles = itertools.cycle(itertools.product(["-", "--", ":", "-."], COLOURS))
    names = {label: re.split(r" [(\[]", label)[0] for label in sorted(labels)}
    return {label: agent_styles.pop(names[label], None) or next(other_styles) for label in names}


def plot_variant(axes: Axes, curves: pd.DataFrame, line_style: str, colour: str) -> Line2D:
    """Plot the mean and range of the seeds where all have data, and each seed alone elsewhere."""
    bounds = curves.groupby("seed").agg(start=("step", "min"), end=("end_step", "max"))
    steps = np.union1d(np.linspace(bounds.start.min(), bounds.end.max(), 1000), bounds)
    averages = curves.groupby(["step", "seed"]).average.last().unstack()  # (steps, seeds)
    averages = averages.ffill().reindex(steps, method="ffill")
    averages = averages.where(steps[:, None] <= bounds.end.to_numpy())
    common = averages.dropna().T  # (seeds, common steps)
    axes.fill_between(common.columns, common.min(), common.max(), color=colour, alpha=0.15, lw=0)
    axes.plot(averages.loc[:, bounds.start == bounds.end], "o", color=colour)  # one-point seeds
    averages.loc[common.columns] = np.nan
    axes.plot(averages, line_style, color=colour, lw=0.6)
    return axes.plot(common.mean(), line_style, color=colour, lw=1.6)[0]


@mpl.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
def plot_curves(curves: pd.DataFrame, y_label: str) -> Figure:
    styles = assign_styles(curves.algorithm.unique())
    panels = curves.groupby("env_id")
    column_count = min(panels.ngroups, 3)
    row_count = math.ceil(panels.ngroups / column_count)
    figure = Figure(layout="constrained")
    legend_line_count = 0
    for index, (env_id, panel) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, index, title=env_id)
        lines = {}
        for label, variant in panel.groupby("algorithm"):
            seeds = "1 seed" if variant.seed.nunique() == 1 else f"{variant.seed.nunique()} seeds"
            entry = f"{textwrap.fill(label, 60)}, {seeds}"
            lines[entry] = plot_variant(axes, variant, *styles[label])
        axes.set(xlabel="Agent steps", ylabel=textwrap.fill(y_label, 44), xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        below_axes: dict = dict(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.5)
        axes.legend(lines.values(), lines.keys(), frameon=False, fontsize="small", **below_axes)
        legend_line_count = max(legend_line_count, len("\n".join(lines).splitlines()))
    figure.set_size_inches(5.8 * column_count, (4.2 + 0.18 * legend_line_count) * row_count)
    return figure


# ---- The table ----

MARKDOWN_MARKUP = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"  # "_" inside a word is not
LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "-": "-{}"},
    **{"[": "{[}", "*": "{*}", "±": r"$\pm$", "†": r"\dag{}"},
}


def summarize_variants(points: pd.DataFrame, curves: pd.DataFrame, max_step: float) -> pd.DataFrame:
    """Return a row for each variant. Means and standard errors are over seeds."""
    statistics = dict(seed_count="count", mean="mean", standard_error="sem")
    reached = curves[curves.step <= curves.groupby(VARIANT_KEY).end_step.transform("min")]
    table = reached.groupby(RUN_KEY).average.last().groupby(VARIANT_KEY).agg(**statistics)
    table["seeds"] = reached.astype({"seed": str}).groupby(VARIANT_KEY).seed.unique().map(" ".join)
    table["step"] = reached.groupby(VARIANT_KEY).end_step.min()

    games = points[(points.tag == EVALUATION_TAG) & (points.step <= max_step)]
    model_key = [*VARIANT_KEY, "step"]
    evaluations = games.groupby([*model_key, "seed"]).value.mean().groupby(model_key)
    evaluations = evaluations.agg(**statistics).assign(game_count=games.groupby(model_key).size())
    evaluations = evaluations.reset_index("step").sort_values(["seed_count", "step"])
    table = table.join(evaluations.groupby(VARIANT_KEY).tail(1).add_prefix("eval_"))

    refills = points[(points.tag == REFILL_TAG) & (points.step < max_step)].astype({"seed": str})
    table["refilled_seeds"] = refills.groupby(VARIANT_KEY).seed.unique().map(" ".join)
    return table.reset_index().fillna({"eval_seed_count": 0, "refilled_seeds": ""})


def format_estimate(mean: float, standard_error: float) -> str:
    """Format with at least one decimal place and three significant digits."""
    precision = max(1, 2 - math.floor(math.log10(abs(mean) or 10)))
    error_text = "" if math.isnan(standard_error) else f" ± {standard_error:.{precision}f}"
    return f"{mean:.{precision}f}{error_text}"


def format_table(table: pd.DataFrame, average_title: str, suffix: str) -> str:
    """Return CSV, Markdown, or a LaTeX tabular that needs no package."""
    if suffix == ".csv":
        return format_csv(table)
    rows = [["Game", "Variant", "Seeds", "Step", "Average", "Evaluation"]]
    for row in table.itertuples():
        refilled = row.refilled_seeds.split()
        seeds = ", ".join(f"{seed}†" if seed in refilled else seed for seed in row.seeds.split())
        average = format_estimate(row.mean, row.standard_error)
        evaluation = ""
        if row.eval_seed_count:
            score = format_estimate(row.eval_mean, row.eval_standard_error)
            counts = f"seeds: {row.eval_seed_count:.0f}, games: {row.eval_game_count:.0f}"
            evaluation = f"{score} at step {row.eval_step:,.0f} ({counts})"
        rows.append([row.env_id, row.algorithm, seeds, f"{row.step:,}", average, evaluation])
    notes = [f"Average: {average_title}.", "Values are mean ± standard error over seeds."]
    if table.refilled_seeds.any():
        notes.append("† This run refilled its replay buffer after a resume.")
    if suffix == ".md":
        rows = [[re.sub(MARKDOWN_MARKUP, r"\\\g<0>", cell) for cell in row] for row in rows]
        header, *body = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([header, "|---|---|---|--:|--:|--:|", *body, "", "\n\n".join(notes), ""])
    escapes = str.maketrans(LATEX_ESCAPES)
    header, *body = [" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in rows]
    notes = [rf"\multicolumn{{6}}{{l}}{{{note.translate(escapes)}}} \\" for note in notes]
    lines = [r"\begin{tabular}{lllrrr}", r"\hline", header, r"\hline", *body, r"\hline", *notes]
    return "\n".join([*lines, r"\end{tabular}", ""])


def format_csv(table: pd.DataFrame) -> str:
    # The apostrophe stops a spreadsheet from evaluating a name. read_cells removes it.
    names = table[VARIANT_KEY].replace(r"^([-=+@'])", r"'\1", regex=True)
    return table.assign(**names).to_csv(index=False, float_format="%.10g", lineterminator="\n")


# ---- The command line ----


def write_atomically(path: Path, data: bytes) -> None:
    """Write data to path. If that fails, an existing file keeps its contents."""
    path = path.expanduser()
    if path.exists() and not path.is_file():  # renaming would replace a device such as /dev/stdout
        path.write_bytes(data)
        return
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    temporary = path.resolve().with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path.resolve())
    finally:
        temporary.unlink(missing_ok=True)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.register("type", Path, lambda text: Path(os.path.expanduser(text)))
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH")
    add("--out", type=Path, default="curves.png", help="a .png, .pdf or .svg (%(default)s)")
    add("--csv", type=Path, help="also write every game's score to this file")
    add("--table", type=Path, help="also write the final scores to a .md, .csv or .tex file")
    add("--tag", default=RETURN_TAG, help="the scalar to plot (%(default)s)")
    add("--window", type=int, default=100, help="values in the moving average (%(default)s)")
    add("--max-step", type=int, default=sys.maxsize, help="end the figure and the table here")
    add("--env-id", default="", help="the environment of the files that record none")
    args = parser.parse_intermixed_args(argv)
    if not (1 <= args.window <= sys.maxsize and 1 <= args.max_step <= sys.maxsize):
        parser.error("--window and --max-step must be positive integers")
    if args.table and args.table.suffix.lower() not in (".md", ".csv", ".tex"):
        parser.error(f"--table must end in .md, .csv or .tex, got {args.table}")
    outputs = [path.resolve() for path in (args.out, args.csv, args.table) if path]
    if len(set(outputs)) < len(outputs):
        parser.error("--out, --csv and --table must be different files")
    return args


def write_outputs(args: argparse.Namespace) -> None:
    inputs = find_inputs(args.paths)
    points = read_points(inputs, args.tag, args.env_id)
    export = points.loc[points.tag == args.tag, [*RUN_KEY, "step", "value"]]
    export = export.rename(columns={"value": EXPORT_COLUMN_NAMES.get(args.tag, args.tag)})
    curves = compute_curves(points, args.tag, args.window, args.max_step)
    quantity, unit = ("Score", "games") if args.tag == RETURN_TAG else (args.tag, "values")
    title = quantity if args.window == 1 else f"{quantity}, mean of the last {args.window} {unit}"
    image = io.BytesIO()
    plot_curves(curves, title).savefig(image, format=args.out.suffix[1:] or "png", dpi=200)
    outputs = {args.out.with_suffix(args.out.suffix or ".png"): image.getvalue()}
    if args.csv:
        outputs[args.csv] = format_csv(export).encode()
    if args.table:
        table = summarize_variants(points, curves, args.max_step)
        outputs[args.table] = format_table(table, title, args.table.suffix.lower()).encode()
    for path in [path for path in outputs if path.resolve() in map(Path.resolve, inputs)]:
        if path != args.csv or set(read_cells(path, row_count=1)) != set(map(str.lower, export)):
            raise ValueError(f"{path} is an input, and its data would be lost. Use another name.")
    for path, data in outputs.items():
        write_atomically(path, data)
        print(f"Wrote {path}")


def main(argv: list[str] | None = None) -> None:
    try:
        write_outputs(parse_args(argv))
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
