import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, assert_failed_write_keeps
from torch import nn

import ddqn_atari
from dueling_ddqn_atari import QNetwork
from plots import saliency

PRETRAINED = ROOT / "pretrained/enduro.pt"


def test_each_map_highlights_only_what_its_stream_reads():
    network = QNetwork(2)
    network.trunk = nn.Flatten()
    network.value = nn.Linear(4 * 84 * 84, 1, bias=False)
    network.advantage = nn.Linear(4 * 84 * 84, 2, bias=False)
    value = nn.init.zeros_(network.value.weight).data.view(-1, 4, 84, 84)
    advantage = nn.init.zeros_(network.advantage.weight).data.view(-1, 4, 84, 84)
    value[0, 0, 10, 20] = -3
    advantage[1, 3, 70, 60] = 4
    advantage[:, 2, 40, 40] = 9  # shared by both actions, so it never reaches Q

    v, advantages, maps = saliency.compute_saliency(network, np.full((4, 84, 84), 255, np.uint8))
    assert (v, advantages.tolist()) == (-3, [-2, 2])
    assert np.argwhere(maps).tolist() == [[0, 10, 20], [1, 70, 60]]
    assert maps[maps > 0] == pytest.approx([3 / 255, 2 / 255])


def test_the_streams_shown_add_up_to_the_networks_q_values():
    network = QNetwork(4)
    obs = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype=np.uint8)
    value, advantages, _ = saliency.compute_saliency(network, obs)
    assert value + advantages == pytest.approx(
        network(torch.tensor(obs[None]))[0].detach().numpy(), abs=1e-6
    )


def test_the_overlay_is_aligned_with_the_screen():
    saliency_map = np.zeros((84, 84), np.float32)
    saliency_map[60:66, 18:24] = 1
    rows, columns = np.nonzero(
        saliency.overlay_saliency(np.zeros((210, 160, 3), np.uint8), saliency_map)[..., 0]
    )
    assert (rows.mean(), columns.mean()) == pytest.approx((63 / 84 * 210, 21 / 84 * 160), abs=1)


def test_a_half_precision_model_becomes_a_gif():
    torch.save(QNetwork(9).half().state_dict(), "model.pt")
    saliency.main(
        ["model.pt", "--env-id=EnduroNoFrameskip-v4", "--skip=3", "--steps=4", "--out=new/clip.gif"]
    )
    with Image.open("new/clip.gif") as gif:
        assert gif.n_frames == 4
        red, _, blue = np.array(gif.convert("RGB"), int).transpose(2, 0, 1)
    value_panel, advantage_panel, _ = np.array_split(red - blue > 40, [190, 380], axis=1)
    assert (
        value_panel.any() and advantage_panel.any()
    )  # the game is grey, so only the overlay has colour


def test_a_still_shows_the_game_of_the_model(capsys):
    saliency.main([str(PRETRAINED), "--skip=3", "--steps=2", "--out=still.png"])
    assert "EnduroNoFrameskip-v4" in capsys.readouterr().out
    with Image.open("still.png") as image:
        assert (image.size, image.n_frames) == ((1600, 640), 1)


@pytest.mark.parametrize(
    "command, cause",
    [
        ("single.pt --env-id Breakout-v4", "network of another script"),
        ("dueling.pt", "no .json file"),
        ("missing.pt", "no file"),
        ("dueling.pt --env-id EnduroNoFrameskip-v4", "another script or environment"),
        (f"'{PRETRAINED}' --env-id PongNoFrameskip-v4", "trained on EnduroNoFrameskip-v4"),
        ("dueling.pt --steps 0", "--steps must be from 1"),
        ("dueling.pt --out clip.mp4", "must end in .gif"),
    ],
)
def test_bad_input_names_its_cause(capsys, command, cause):
    torch.save(ddqn_atari.QNetwork(4).state_dict(), "single.pt")
    torch.save(QNetwork(4).state_dict(), "dueling.pt")
    with pytest.raises(SystemExit) as error:
        saliency.main(shlex.split(command))
    assert cause in str(error.value) + capsys.readouterr().err
    assert not list(Path().glob("*.gif"))


def test_a_failed_write_keeps_the_old_figure_and_a_tilde_is_the_home_directory(home_directory):
    argv = [str(PRETRAINED), "--skip=0", "--steps=1", "--out=~/still.png"]
    saliency.main(argv)
    assert_failed_write_keeps(home_directory / "still.png", lambda: saliency.main(argv))
