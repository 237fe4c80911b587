"""Show which pixels a dueling agent's two streams respond to (after Wang et al. 2016).

    python plots/saliency.py pretrained/enduro.pt --out saliency.gif
    python plots/saliency.py pretrained/enduro.pt --out still.png

The agent plays --skip steps at epsilon = 0.01. A GIF shows the next --steps at about the game's
speed, and a still shows the first of them.

The overlay is the absolute gradient with respect to the pixels, summed over the four frames and
blurred: on the left of V(s), and on the right of the best action's advantage less the mean. Each
map is scaled to its own maximum, so it shows where a stream is sensitive, and not how strongly. A
gradient shows where a small change would matter, which can be an empty region where a car might be.
It does not prove what the agent relies on.
"""

import argparse
import itertools
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from dueling_ddqn_atari import Args, QNetwork, load_model, make_env, select_env_id
from plots.playback import play_games
from plots.plot_curves import write_atomically

# isort: split
import cv2
import numpy as np
import torch
from matplotlib.animation import PillowWriter
from matplotlib.figure import Figure

MAX_STEPS = 1000  # a GIF is built in memory
STILL_SUFFIXES = (".png", ".pdf", ".svg")


@dataclass
class Frame:
    screen: np.ndarray  # (210, 160, 3)
    value: float
    advantages: np.ndarray  # (num_actions,)
    saliency_maps: np.ndarray  # (2, 84, 84)


def compute_saliency(network: QNetwork, obs: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """V, the centred advantages, and the maps |dV/ds| and |dA(s, best)/ds|, summed over frames."""
    pixels = torch.tensor(obs[None], dtype=torch.float32, requires_grad=True)
    value, advantages = (stream.squeeze() for stream in network.compute_streams(pixels))
    # What all advantages share never reaches Q, so it would only add noise. The mean also serves
    # --aggregation max: centred on the max, the best advantage is always 0 and has no gradient.
    advantages = advantages - advantages.mean()
    outputs = value, advantages.max()
    gradients = [torch.autograd.grad(output, pixels, retain_graph=True)[0] for output in outputs]
    saliency_maps = torch.cat(gradients).abs().sum(dim=1)
    return value.item(), advantages.detach().numpy(), saliency_maps.numpy()


def overlay_saliency(screen: np.ndarray, saliency_map: np.ndarray) -> np.ndarray:
    """The screen in grey, with the map in orange.

    Each map is scaled to its own maximum. The advantage's gradient varies widely between frames,
    so one scale for a whole clip would leave most frames dark.
    """
    intensity = cv2.resize(cv2.GaussianBlur(saliency_map, (0, 0), 1), screen.shape[1::-1])
    intensity = intensity[..., None] / (intensity.max() + 1e-12)
    opacity = 0.75 * (1.6 * intensity - 0.4).clip(0, 1)  # small gradients are everywhere: omit them
    grey = screen.max(axis=2, keepdims=True) / 255
    return (1 - opacity) * grey + opacity * [1, 0.3, 0]


class SaliencyFigure(Figure):
    """Both maps, V over the clip, and the advantages. show_frame() selects the step."""

    def __init__(self, frames: list[Frame], action_names: list[str]) -> None:
        super().__init__(figsize=(8, 3.2), layout="constrained")
        self.frames = frames
        axes = self.subplot_mosaic("vaV;vaA", height_ratios=[1, 2])
        self.map_images = [
            axes[name].imshow(frames[0].screen, interpolation="nearest") for name in "va"
        ]
        axes["v"].set(title="Value stream", xticks=[], yticks=[])
        axes["a"].set(title="Advantage stream", xticks=[], yticks=[])

        axes["V"].set(title="V(s) over the clip", xticks=[])
        axes["V"].plot([frame.value for frame in frames], color="#0072B2", linewidth=1)
        (self.value_marker,) = axes["V"].plot([0], [frames[0].value], "o", color="#D55E00")

        limit = 1.05 * max(np.abs(frame.advantages).max() for frame in frames) + 1e-6
        self.bars = axes["A"].barh(action_names, frames[0].advantages)
        axes["A"].set(
            title="A(s, a) − mean", xlim=(-limit, limit), ylim=(len(self.bars) - 0.5, -0.5)
        )
        axes["A"].locator_params(axis="x", nbins=3)
        for name in "VA":
            axes[name].tick_params(labelsize="small")
        self.draw_without_rendering()
        self.set_layout_engine("none")  # a new layout for each frame would move the panels

    def show_frame(self, index: int) -> None:
        frame = self.frames[index]
        for image, saliency_map in zip(self.map_images, frame.saliency_maps, strict=True):
            image.set_data(overlay_saliency(frame.screen, saliency_map))
        self.value_marker.set_data([index], [frame.value])
        for bar, advantage in zip(self.bars, frame.advantages, strict=True):
            is_best = advantage == frame.advantages.max()
            bar.set(width=advantage, color="#D55E00" if is_best else "grey")


def encode_figure(figure: SaliencyFigure, suffix: str) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"figure{suffix}")
        if suffix in STILL_SUFFIXES:
            figure.show_frame(0)
            figure.savefig(path, dpi=200)
        else:
            writer = PillowWriter(fps=15)  # a step is 4 of the game's 60 frames a second
            with writer.saving(figure, path, dpi=80):
                for index in range(len(figure.frames)):
                    figure.show_frame(index)
                    writer.grab_frame()
        return path.read_bytes()


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("model", type=Path, help="a model.pt of dueling_ddqn_atari.py")
    add("--env-id", default="", help="by default the id in the model's .json file")
    add("--skip", type=int, default=500, help="steps before the clip or the still (%(default)s)")
    add(
        "--steps", type=int, default=100, help=f"the clip's length, up to {MAX_STEPS} (%(default)s)"
    )
    add("--seed", type=int, default=Args.seed, help="(%(default)s)")
    add("--out", type=Path, default=Path("saliency.gif"), help="a .gif, or a still (%(default)s)")
    args = parser.parse_args(argv)
    if args.skip < 0 or args.seed < 0:
        parser.error("--skip and --seed must be at least 0")
    if not 1 <= args.steps <= MAX_STEPS:
        parser.error(f"--steps must be from 1 to {MAX_STEPS}")
    if args.out.suffix.lower() not in (".gif", *STILL_SUFFIXES):
        parser.error("--out must end in .gif, .png, .pdf or .svg")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    try:
        network = load_model(args.model, Args(args.env_id))
        env_id = select_env_id(args.model.expanduser(), args.env_id)
        env = make_env(env_id)
        observations = play_games(network, env, args.seed)
        frames = [
            Frame(np.asarray(env.render()), *compute_saliency(network, obs))
            for obs in itertools.islice(observations, args.skip, args.skip + args.steps)
        ]
        figure = SaliencyFigure(frames, env.get_wrapper_attr("get_action_meanings")())
        write_atomically(args.out, encode_figure(figure, args.out.suffix.lower()))
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {args.out} ({env_id})")


if __name__ == "__main__":
    main()
