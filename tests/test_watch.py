import os
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
import watch
from PIL import ImageGrab
from support import ROOT, wait_until

import ddqn_atari

ENDURO = str(ROOT / "pretrained/enduro.pt")


def test_the_bars_follow_the_q_values():
    panel = watch.draw_q_panel(["A", "B", "C"], np.array([16.5, 17, 16.0]), axis_span=1)
    rows = panel[[95, 124, 153], watch.BAR_LEFT : watch.BAR_LEFT + watch.BAR_WIDTH + 1]
    assert (rows[..., 0] > 100).sum(axis=1).tolist() == [76, 151, 1]
    assert [tuple(row[0]) for row in rows] == [watch.GREY, watch.ORANGE, watch.GREY]


def test_a_clip_has_its_length_at_60_frames_a_second():
    watch.main([ENDURO, "--out", "new/clip.mp4", "--seconds", "2"])
    with imageio.get_reader("new/clip.mp4") as video:
        assert (video.get_meta_data()["fps"], video.count_frames()) == (60, 120)
        first, last = (video.get_data(index).astype(int) for index in (60, 119))
    for region in np.split(abs(last - first), [watch.SCREEN_WIDTH], axis=1):
        assert region.max() > 50  # both the screen and the bars change


def test_a_single_stream_model_without_metadata_plays():
    torch.save(ddqn_atari.QNetwork(4).state_dict(), "model.pt")
    with pytest.raises(SystemExit, match="--env-id"):
        watch.main(["model.pt", "--out", "clip.mp4"])
    watch.main(["model.pt", "--env-id=Breakout-v4", "--out=clip.mp4", "--seconds=0.5"])
    with imageio.get_reader("clip.mp4") as video:
        assert video.count_frames() == 30


@pytest.mark.skipif(sys.platform != "linux", reason="needs X11")
def test_without_a_display_the_error_names_the_alternative(monkeypatch):
    pytest.importorskip("tkinter")
    monkeypatch.delenv("DISPLAY", raising=False)
    with pytest.raises(SystemExit, match="--out"):
        watch.main([ENDURO])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("Xvfb"), reason="needs Xvfb")
def test_the_window_shows_the_game_and_the_bars():
    def is_agent_shown():
        screenshot = np.array(ImageGrab.grab(xdisplay=display).convert("RGB"))
        screen, panel = np.split(screenshot, [watch.SCREEN_WIDTH], axis=1)
        return (panel == watch.ORANGE).all(axis=2).sum() > 1000 and screen.std() > 10

    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1100x700x24", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            display = ":" + server.stdout.readline().strip()
            command = [sys.executable, Path(watch.__file__), ENDURO, "--seconds", "5"]
            with subprocess.Popen(command, env=os.environ | {"DISPLAY": display}) as process:
                wait_until(is_agent_shown, timeout=60)
            assert process.returncode == 0
        finally:
            server.terminate()
