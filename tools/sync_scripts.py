"""Copy a shared edit from one training script to the other.

    python tools/sync_scripts.py dueling_ddqn_atari.py      # name the script that you edited

The other script becomes a copy of it, except for the parts in DISTINCT_PARTS, which it keeps.
"""

import argparse
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = "ddqn_atari.py", "dueling_ddqn_atari.py"
DISTINCT_PARTS = {
    "docstring": r'\A"""(?s:.*?)"""',
    "default name": r"^    exp_name: .*",
    "aggregation setting": r"^    # The algorithm\n(?:    aggregation: .*\n)?",
    "network": r"^class QNetwork(?s:.*?)\n\n\n",
    "call that builds the network": r"^    return QNetwork.*",
}


def find_part(part: str, source: str) -> re.Match[str]:
    matches = list(re.finditer(DISTINCT_PARTS[part], source, re.MULTILINE))
    if len(matches) != 1:
        raise SystemExit(f"Error: expected one {part}, found {len(matches)}. See DISTINCT_PARTS.")
    return matches[0]


def sync_scripts(edited_source: str, other_source: str) -> str:
    """Return edited_source with the distinct parts of other_source."""
    source = edited_source
    for part in DISTINCT_PARTS:
        start, end = find_part(part, source).span()
        source = source[:start] + find_part(part, other_source)[0] + source[end:]
    return source


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("edited", type=lambda path: Path(path).name, choices=SCRIPTS)
    edited_path = ROOT / parser.parse_args().edited
    (other_path,) = (ROOT / name for name in SCRIPTS if name != edited_path.name)
    source = sync_scripts(edited_path.read_text("utf-8"), other_path.read_text("utf-8"))
    other_path.write_text(source, "utf-8", newline="\n")
    print(f"{other_path.name} now matches {edited_path.name}.")


if __name__ == "__main__":
    main()
