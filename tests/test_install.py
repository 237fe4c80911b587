"""The routes that need no checkout: a wheel, `uv run` on the single file, and a notebook."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from support import ROOT, TEST_SETTINGS, load_file, make_test_argv, wait_until

PLOT_REQUIREMENTS = ("pandas", "matplotlib", "google-crc32c")


def run_command(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_inline_metadata_matches_the_requirements(script):
    source = Path(script.__file__).read_text("utf-8")
    block = re.search(r"^# /// script\n(.*?)^# ///$", source, re.MULTILINE | re.DOTALL)[1]
    metadata = tomllib.loads(re.sub(r"^# ?", "", block, flags=re.MULTILINE))
    requirements = (ROOT / "requirements.txt").read_text().split()
    expected = {line for line in requirements if not line.startswith(PLOT_REQUIREMENTS)}
    assert set(metadata["dependencies"]) == expected
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert metadata["requires-python"] == project["requires-python"]

    modules = set(re.findall(r"^ *(?:import|from) (\w+)", source, re.MULTILINE))
    modules -= {"wandb", *sys.stdlib_module_names}
    providers = packages_distributions()
    distributions = {providers[name][0].lower().replace("_", "-") for name in modules}
    assert distributions <= {re.split("[<>=]", line)[0] for line in expected}


@pytest.mark.skipif(sys.platform == "win32", reason="pip puts commands in another directory")
@pytest.mark.slow
def test_the_wheel_trains_resumes_evaluates_and_plots(monkeypatch):
    ignored = ".*", "runs", "build", "*.egg-info", "pretrained", "in-progress"
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(*ignored))
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")
    shutil.rmtree("source")
    (wheel,) = Path("dist").glob("*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert shipped == {"ddqn_atari.py", "dueling_ddqn_atari.py", "plots/plot_curves.py"}
    pip_options = "--no-deps", "--no-index", "--target", "site"
    run_command(sys.executable, "-m", "pip", "install", *pip_options, wheel)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))

    run_command("site/bin/ddqn-atari", *make_test_argv(run_dir="run"))
    run_command("site/bin/ddqn-atari", "--resume", "run", "--total-timesteps", "800")
    assert load_file("run")["step"] == 800
    output = run_command("site/bin/ddqn-atari", "--evaluate", "run/model.pt", "--eval-episodes=1")
    assert "Game 1:" in output
    assert "--aggregation" in run_command("site/bin/dueling-ddqn-atari", "--help")
    run_command("site/bin/ddqn-plot", "run", "--out", "curves.pdf")
    assert Path("curves.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_the_script_trains_and_resumes_when_pasted_into_a_notebook_cell():
    source = (ROOT / "dueling_ddqn_atari.py").read_text("utf-8")
    settings = TEST_SETTINGS | dict(eval_episodes=1, async_envs=sys.platform == "linux")
    cells = [
        source.rpartition("main()")[0] + f"train(Args(run_dir='run', **{settings}))",
        f"train(Args(resume='run', **{settings | dict(total_timesteps=300)}))",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook, timeout=180)
    assert load_file("run")["step"] == 300
    assert "Game 1:" in str(notebook.cells[0].outputs)


@pytest.mark.slow
def test_the_stop_button_saves_the_run_of_the_readme_cell():
    shutil.copy(ROOT / "dueling_ddqn_atari.py", ".")
    command = re.search(r"%run \S+", (ROOT / "README.md").read_text("utf-8"))[0]
    settings = dict(total_timesteps=10**6, buffer_size=1000, async_envs=sys.platform == "linux")
    argv = make_test_argv(run_dir="run", checkpoint_frequency=100, **settings)
    manager, client = start_new_kernel()
    try:
        request_id = client.execute(f"{command} {' '.join(argv)}")
        wait_until(lambda: Path("run/model.pt").exists() and load_file("run")["step"] > 0)
        manager.interrupt_kernel()
        wait_until(
            lambda: client.get_shell_msg(timeout=60)["parent_header"]["msg_id"] == request_id
        )
        step = load_file("run")["step"]
        assert Path(f"run/replay-{step}.bin").exists()
        client.execute(
            f"{command} --resume run --total-timesteps {step + 10}", reply=True, timeout=60
        )
        assert load_file("run")["step"] == step + 10
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
