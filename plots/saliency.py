"""Show which pixels a dueling agent's two streams respond to (after Wang et al. 2016).

    python plots/saliency.py pretrained/enduro.pt --out saliency.gif
    python plots/saliency.py pretrained/enduro.pt --out still.png

A pixel glows where a small change to it would most change V(s), or the best action's advantage.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from dueling_ddqn_atari import (
    Args,
    InputError,
    QNetwork,
    epsilon_greedy,
    load_model,
    make_env,
    read_model_args,
)

# isort: split
import cv2
import gymnasium as gym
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
    pixels = torch.tensor(obs[None] / 255, dtype=torch.float32, requires_grad=True)
    features = network.trunk(pixels)
    value = network.value(features)[0, 0]
    advantages = network.advantage(features)[0]
    # What all advantages share never reaches Q, so it would only add noise. The mean also serves
    # --aggregation max: centred on the max, the best advantage is always 0 and has no gradient.
    advantages = advantages - advantages.mean()
    outputs = value, advantages.max()
    gradients = [torch.autograd.grad(output, pixels, retain_graph=True)[0] for output in outputs]
    saliency_maps = torch.cat(gradients).abs().sum(dim=1)
    return value.item(), advantages.detach().numpy(), saliency_maps.numpy()


def play_games(network: QNetwork, env: gym.Env, seed: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the observation and the colour screen of each step, at the epsilon of evaluation."""
    rng = np.random.default_rng(seed)
    num_actions = gym.spaces.flatdim(env.action_space)
    obs, _ = env.reset(seed=seed)
    while True:
        yield obs, np.asarray(env.render())
        (action,) = epsilon_greedy(network, obs[None], num_actions, 0.01, rng)
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()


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


def save_figure(figure: SaliencyFigure, path: Path) -> None:
    if path.suffix.lower() in STILL_SUFFIXES:
        figure.show_frame(0)
        figure.savefig(path, dpi=200)
        return
    writer = PillowWriter(fps=15)  # a step is 4 of the game's 60 frames a second
    with writer.saving(figure, path, dpi=80):
        for index in range(len(figure.frames)):
            figure.show_frame(index)
            writer.grab_frame()


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("model", type=Path, help="a model.pt of dueling_ddqn_atari.py")
    add("--env-id", help="by default the game in the model's .json file")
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
        env_id = args.env_id or read_model_args(args.model, Args()).env_id
        network = load_model(args.model, Args(env_id, cuda=False))
        env = make_env(env_id)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        clip = itertools.islice(
            play_games(network, env, args.seed), args.skip, args.skip + args.steps
        )
        frames = [Frame(screen, *compute_saliency(network, obs)) for obs, screen in clip]
        save_figure(SaliencyFigure(frames, env.get_wrapper_attr("get_action_meanings")()), args.out)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"Drew {env_id} in {args.out}")


if __name__ == "__main__":
    main()
