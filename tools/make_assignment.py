"""Write an assignment that works without this checkout.

    python tools/make_assignment.py DIR

agent.py is Part 1 of dueling_ddqn_atari.py and a short main. The Double DQN target, the dueling
aggregation and epsilon-greedy are left as tasks. DIR also gets their tests, requirements.txt and a
README.md.
"""

import argparse
import ast
import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEMPLATE_DIRECTORY = ROOT / "tools" / "assignment"
DOCSTRING = '"""Dueling Double DQN on Atari. To train it: python agent.py"""\n\n'
REQUIREMENTS = "torch|gymnasium|ale-py|stable-baselines3|opencv|numpy|tyro|tensorboard"
# Each task replaces a function's body after its first statement, such as the docstring.
TASKS = {
    "double_q_target": "Task 1: return the Double DQN target y, of shape (batch,).",
    "forward": "Task 2: return Q, (batch, num_actions), by self.aggregation.",
    "epsilon_greedy": "Task 3: return a NumPy array with one action for each observation.",
}


def find_function(source: str, name: str) -> ast.FunctionDef:
    nodes = ast.walk(ast.parse(source))
    (function,) = (
        node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name
    )
    return function


def replace_lines(source: str, start: int, stop: int | None, text: str = "") -> str:
    """Replace the lines of the zero-based slice start:stop."""
    lines = source.splitlines(keepends=True)
    lines[start:stop] = [text]
    return "".join(lines)


def remove_unused_flags(source: str) -> str:
    """Remove each field of Args that the code never reads, and the headings left without one."""
    (args_source,) = re.findall(r"^class Args:.*?\n\n\n", source, re.MULTILINE | re.DOTALL)
    kept_source = args_source
    for name in re.findall(r"^    (\w+): ", args_source, re.MULTILINE):
        if not re.search(rf"\bargs\.{name}\b", source):
            kept_source = re.sub(rf"^    {name}: .*\n", "", kept_source, flags=re.MULTILINE)
    return source.replace(args_source, re.sub(r"    # .*\n\n", "", kept_source))


def remove_unused_imports(source: str) -> str:
    tree = ast.parse(source)
    used_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in reversed(tree.body):  # from the end, so that the line numbers stay valid
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [name for name in node.names if (name.asname or name.name) in used_names]
            text = ast.unparse(node) + "\n" if node.names else ""
            source = replace_lines(source, node.lineno - 1, node.end_lineno, text)
    return source


def build_solved_agent() -> str:
    script = (ROOT / "dueling_ddqn_atari.py").read_text("utf-8")
    source = DOCSTRING + script[script.index("import copy") : script.index("# ====")]
    saving_method = find_function(source, "get_saved_arrays")  # only checkpoints call it
    source = replace_lines(source, saving_method.lineno - 2, saving_method.end_lineno)
    template = (TEMPLATE_DIRECTORY / "main.py").read_text("utf-8")
    source += template[template.index("def main") :]
    return remove_unused_imports(remove_unused_flags(source))


def replace_answers(source: str) -> str:
    for name, task in TASKS.items():
        function = find_function(source, name)
        first_statement = function.body[0]
        text = " " * first_statement.col_offset + f'raise NotImplementedError("{task}")\n'
        source = replace_lines(source, first_statement.end_lineno or 0, function.end_lineno, text)
    return source


def build_files(is_solved: bool) -> dict[str, str]:
    agent = build_solved_agent()
    all_requirements = (ROOT / "requirements.txt").read_text("utf-8")
    requirements = re.findall(rf"^(?:{REQUIREMENTS}).*\n", all_requirements, re.MULTILINE)
    return {
        "agent.py": agent if is_solved else replace_answers(agent),
        "test_agent.py": (TEMPLATE_DIRECTORY / "test_agent.py").read_text("utf-8"),
        "requirements.txt": "".join(requirements) + "pytest>=8\n",
        "README.md": (TEMPLATE_DIRECTORY / "README.md").read_text("utf-8"),
    }


def main(argv: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("directory", metavar="DIR", type=os.path.expanduser)
    parser.add_argument("--solved", action="store_true", help="leave the answers in agent.py")
    args = parser.parse_args(argv)
    files = {Path(args.directory, name): text for name, text in build_files(args.solved).items()}
    if existing_paths := [path for path in files if path.exists()]:
        sys.exit(f"Error: {existing_paths[0]} exists. Name a new directory.")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
            print(f"Wrote {path}")
    except OSError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
