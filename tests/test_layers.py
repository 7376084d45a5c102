import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "certens"
LAYERS = [
    "errors",
    "targets",
    "settings",
    "maths",
    "geometry",
    "console",
    "storage",
    "models",
    "data",
    "engine",
    "losses",
]
LAYERS += ["sampling", "certification", "runs", "cluster", "training", "reports", "api", "cli", "__main__"]


def test_imports_point_downwards():
    upwards = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        modules = [n.module for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom)]
        upwards += [
            (path, m) for m in modules if m.startswith("certens.") and LAYERS.index(m.split(".")[1]) > own
        ]
    assert upwards == []


def test_every_command_gives_its_help_without_torch():
    script = """
import contextlib, sys
from certens.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"torch", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert "usage: certens certify" in done.stdout


def test_a_run_is_reported_without_torch():
    script = """
import sys
from certens.cli import main
assert main(["status", sys.argv[1]]) == main(["report", sys.argv[1]]) == 0
assert "torch" not in sys.modules
"""
    run = Path(__file__).parent / "runs/fixtures/format1-order2"
    subprocess.run([sys.executable, "-c", script, run], check=True, capture_output=True)
