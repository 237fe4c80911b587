"""The tutorial's code is the scripts' code, and it runs."""

import inspect
import math
import re
import textwrap
from pathlib import Path

import pytest
import torch
from support import ROOT, have_same_weights, import_file, load_file, make_test_argv, shrink_network

import dueling_ddqn_atari

TUTORIAL = (ROOT / "docs/tutorial.md").read_text("utf-8")
BLOCK = re.compile(
    r"<!-- (from|edit|run) ?(\S*) -->\n *```\w+\n(.*?)^ *```", re.DOTALL | re.MULTILINE
)


def find_blocks(kind):
    return [
        (path, textwrap.dedent(code))
        for marker, path, code in BLOCK.findall(TUTORIAL)
        if marker == kind
    ]


def test_every_code_block_has_a_marker():
    assert len(re.findall("```(?:python|diff)", TUTORIAL)) == len(BLOCK.findall(TUTORIAL)) > 0


@pytest.mark.parametrize("path, code", find_blocks("from"), ids=lambda text: text[:24])
def test_excerpts_equal_the_source(path, code):
    source = (ROOT / path).read_text("utf-8")
    assert any("\n" + textwrap.indent(code, " " * depth) in source for depth in range(0, 24, 4))


def test_the_loop_example_runs_after_part_1(capsys):
    (_, code), _ = find_blocks("run")
    part_1 = inspect.getsource(dueling_ddqn_atari).partition("\n# ====")[0]
    short_run = "Args(total_timesteps=1100, num_envs=1, async_envs=False, "
    exec(part_1 + code.replace("Args(", short_run), {"__name__": "__main__"})
    assert re.fullmatch(r"step \d+: score -\d+\n", capsys.readouterr().out)


@pytest.mark.parametrize("pasted", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_example_program_trains(capsys, pasted):
    _, (_, code) = find_blocks("run")
    if pasted:
        line = re.search("from dueling_ddqn_atari import (.*)", code)
        parts = [
            inspect.getsource(getattr(dueling_ddqn_atari, name))
            for name in [*line[1].split(", "), "Bookkeeping"]
        ]
        imports = inspect.getsource(dueling_ddqn_atari).partition("@dataclass")[0]
        code = code.replace(line[0], "\n".join([imports, *parts]))
    names = {}
    exec(code, names)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 2 and all(map(math.isfinite, losses))
    assert names["online"].value[-1].bias.item() != 0  # it starts at 0
    assert torch.equal(names["online"].value[-1].bias, names["target"].value[-1].bias)


@pytest.mark.parametrize("path, diff", find_blocks("edit"), ids=lambda text: text[:24])
def test_exercises_apply_and_change_the_outcome(single_agent, path, diff):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+"
    )
    source = (ROOT / path).read_text("utf-8")
    assert source.count(old) == 1
    Path("edited.py").write_text(shrink_network(source.replace(old, new)), "utf-8")
    edited = import_file(Path("edited.py"))
    if path == "ddqn_atari.py":
        # These settings give TD errors above 1, and networks that differ.
        settings = dict(learning_rate=0.1, target_network_frequency=1000)
        edited.main(make_test_argv(run_dir="edited", **settings))
        single_agent.main(make_test_argv(run_dir="original", **settings))
        assert load_file("edited")["step"] == 200 and not have_same_weights("edited", "original")
    else:
        assert edited.compare_methods(runs=200)["Q-learning"][10:40, 0].mean() < 0.5


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_and_figures_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
