"""The edits in docs/modifying.md apply, and do what the page says."""

import re
from pathlib import Path

import pytest
from support import (
    ROOT,
    have_same_weights,
    import_file,
    load_file,
    make_test_args,
    make_test_argv,
    read_scalars,
    train_until_interrupt,
)

PAGE = (ROOT / "docs/modifying.md").read_text("utf-8")


@pytest.fixture
def variant(agent):
    source = Path(agent.__file__).read_text("utf-8")
    for diff in re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL):
        lines = diff.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("my_variant.py").write_text(source, "utf-8")
    return import_file(Path("my_variant.py"))


def test_the_new_flag_takes_effect_and_the_new_metric_is_logged(variant):
    variant.main(make_test_argv(run_dir="default"))
    variant.main(make_test_argv(run_dir="clipped", max_grad_norm=1e-6))
    assert not have_same_weights("default", "clipped")
    assert load_file("clipped")["settings"]["exp_name"] == "my_variant"
    ((_, grad_norm),) = read_scalars("clipped", "losses/grad_norm")
    assert grad_norm > 1e-6


def test_the_learning_rate_follows_its_schedule_and_is_logged(variant):
    variant.main(make_test_argv(run_dir="run", learning_rate=0.01))
    expected = 0.01 * (1 - 198 / 200)
    assert load_file("run")["optimizer"]["param_groups"][0]["lr"] == pytest.approx(expected)
    assert read_scalars("run", "charts/learning_rate") == [(200, pytest.approx(expected))]


def test_an_earlier_run_resumes_with_the_default_of_the_new_flag(agent, variant):
    args = make_test_args(agent, run_dir="run")
    train_until_interrupt(agent, args, iteration=10)
    variant.main(["--resume", "run", "--no-async-envs"])
    checkpoint = load_file("run")
    assert checkpoint["step"] == args.total_timesteps
    assert checkpoint["settings"]["max_grad_norm"] == 10


def test_the_page_links_every_solution():
    patch_names = {path.name for path in ROOT.glob("docs/solutions/*")}
    assert set(re.findall(r"\(solutions/(.*?)\)", PAGE)) == patch_names
