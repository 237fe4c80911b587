"""Watch a trained agent play at the game's speed, with its Q-values beside the screen.

    python tools/watch.py pretrained/enduro.pt                    # a window; close it to stop
    python tools/watch.py pretrained/enduro.pt --out clip.mp4     # 30 seconds of video

The agent plays at epsilon = 0.01. A state's Q-values differ little beside their size, so the bars
do not start at 0: their axis ends at the best Q-value, and spans the largest recent difference.
"""

import argparse
import itertools
import math
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from dueling_ddqn_atari import make_env
from plots.playback import load_either_model, play_games
from plots.plot_curves import write_atomically

# isort: split
import cv2
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch

FRAME_RATE = 60
HEIGHT = 630
SCREEN_WIDTH = 640
PANEL_WIDTH = 400
BAR_LEFT = 160
BAR_WIDTH = 150
WHITE = (235, 235, 235)
GREY = (130, 130, 130)
ORANGE = (235, 120, 20)


class ScreenCollector(gym.Wrapper):
    """Collects every emulator frame, with the game's unclipped score at that frame."""

    def reset(self, **kwargs: Any) -> tuple:
        self.score = 0.0
        self.screens: list[tuple[Any, float]] = []
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.score += float(reward)
        self.screens.append((self.render(), self.score))
        return obs, reward, terminated, truncated, info


def draw_text(image: np.ndarray, text: str, x: int, y: int, colour: tuple = WHITE) -> None:
    cv2.putText(image, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.5, colour, 1, cv2.LINE_AA)


def draw_q_panel(action_names: list[str], q_values: np.ndarray, axis_span: float) -> np.ndarray:
    panel = np.full((HEIGHT, PANEL_WIDTH, 3), 25, np.uint8)
    axis_start = q_values.max() - axis_span
    draw_text(panel, f"Q(s, a), on an axis from {axis_start:.2f} to {q_values.max():.2f}", 15, 60)
    for index, (name, q) in enumerate(zip(action_names, q_values, strict=True)):
        y = 100 + 29 * index  # Atari has up to 18 actions
        colour = ORANGE if index == q_values.argmax() else GREY
        bar_right = BAR_LEFT + round(BAR_WIDTH * (q - axis_start) / axis_span)
        draw_text(panel, name, 15, y)
        cv2.rectangle(panel, (BAR_LEFT, y - 14), (bar_right, y + 4), colour, cv2.FILLED)
        draw_text(panel, f"{q:.2f}", BAR_LEFT + BAR_WIDTH + 15, y)
    return panel


@torch.no_grad()
def render_frames(network: torch.nn.Module, env_id: str, seed: int) -> Iterator[np.ndarray]:
    """Yield an RGB image for each emulator frame, without end."""
    env = make_env(env_id, ScreenCollector)
    action_names = env.get_wrapper_attr("get_action_meanings")()
    recent_spreads: deque[float] = deque(maxlen=30)  # two seconds of steps
    for obs in play_games(network, env, seed):
        q_values = network(torch.as_tensor(obs[None]))[0].numpy()
        recent_spreads.append(float(np.ptp(q_values)))
        panel = draw_q_panel(action_names, q_values, axis_span=1.1 * max(recent_spreads) + 1e-4)
        screens = env.get_wrapper_attr("screens")  # the frames that led to obs
        for screen, score in screens:
            screen = cv2.resize(screen, (SCREEN_WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST)
            image = np.hstack([screen, panel])
            draw_text(image, f"Score: {score:g}", SCREEN_WIDTH + 15, 30)
            yield image
        screens.clear()


def show_window(frames: Iterator[np.ndarray], title: str) -> None:
    import tkinter  # some builds of Python lack it, and --out does not need it

    try:
        window = tkinter.Tk()
    except tkinter.TclError as error:
        raise OSError(f"cannot open a window ({error}). Use --out clip.mp4.") from None
    window.title(title)
    window.protocol("WM_DELETE_WINDOW", sys.exit)
    photo = tkinter.PhotoImage(width=SCREEN_WIDTH + PANEL_WIDTH, height=HEIGHT)
    tkinter.Label(window, image=photo).pack()
    deadline = drawn_time = time.monotonic()
    for image in frames:
        now = time.monotonic()
        # A late frame is skipped to keep the game's speed, but 10 a second are always drawn.
        deadline = max(deadline + 1 / FRAME_RATE, now - 0.1)
        if now < deadline or now > drawn_time + 0.1:
            time.sleep(max(deadline - now, 0))
            height, width, _ = image.shape
            photo.configure(data=f"P6 {width} {height} 255 ".encode() + image.tobytes())  # PPM
            window.update()
            drawn_time = time.monotonic()


def write_video(frames: Iterator[np.ndarray], path: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, "clip.mp4")
        options = dict(fps=FRAME_RATE, macro_block_size=1, output_params=["-preset", "ultrafast"])
        with imageio.get_writer(temporary_path, **options) as writer:  # type: ignore[arg-type]
            for image in frames:
                writer.append_data(image)  # type: ignore[attr-defined]
        imageio.get_reader(temporary_path).close()  # imageio ignores the encoder's exit status
        write_atomically(path, temporary_path.read_bytes())


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("model", type=Path, help="a model.pt of either training script")
    add("--out", type=Path, help="write this .mp4 file instead of opening a window")
    add("--seconds", type=float, help="of play (30 with --out; otherwise until the window closes)")
    add("--env-id", default="", help="by default the id in the model's .json file")
    add("--seed", type=int, default=1, help="(%(default)s)")
    args = parser.parse_args(argv)
    if args.seconds is not None and not 0 < args.seconds <= 86_400:
        parser.error("--seconds must be above 0 and at most 86,400")
    if args.seed < 0:
        parser.error("--seed must be at least 0")
    if args.out and args.out.suffix.lower() != ".mp4":
        parser.error("--out must end in .mp4")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    seconds = args.seconds or (30 if args.out else None)
    try:
        network, env_id = load_either_model(args.model.expanduser(), args.env_id)
        frame_count = math.ceil(seconds * FRAME_RATE) if seconds else None
        frames = itertools.islice(render_frames(network, env_id, args.seed), frame_count)
        if args.out:
            print(f"Recording {seconds:g} seconds of {env_id}", flush=True)
            write_video(frames, args.out)
            print(f"Wrote {args.out}")
        else:
            show_window(frames, env_id)
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    torch.set_num_threads(1)  # one observation at a time is too little work to share
    main()
