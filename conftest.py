"""The --script option: python -m pytest --script my_variant.py

It cannot be in tests/conftest.py. Until pytest knows the option, it takes my_variant.py for a test
path, and loads conftest.py only from that file's directory and its parents.
"""

import os
from pathlib import Path

import pytest

# As in the scripts. Torch reads this on import, and the tests import torch before any script.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--script",
        type=Path,
        metavar="PATH",
        help="run only tests/test_variant.py, against this copy of a training script",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.option.script is None:
        return
    # The path is made absolute now, because each test runs in a temporary directory.
    path = config.invocation_params.dir / config.option.script.expanduser()
    if not path.is_file() or path.suffix != ".py":
        raise pytest.UsageError(f"--script: there is no Python file {path}")
    config.option.script = path
    config.args = [str(Path(__file__).parent / "tests" / "test_variant.py")]
