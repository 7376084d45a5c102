import subprocess
import sys
from pathlib import Path

from benchmarks import forms, gpu_check

ROOT = Path(__file__).parents[1]

# Hides every installed package but the named ones, and those that they require.
BARE = """
import sys
from importlib import metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from benchmarks.gpu_check import NEEDS

allowed, waiting = {"certens"}, list(NEEDS)
while waiting:
    if (name := canonicalize_name(waiting.pop())) not in allowed:
        allowed.add(name)
        needs = map(Requirement, metadata.requires(name) or [])
        waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
for module, owners in metadata.packages_distributions().items():
    if allowed.isdisjoint(map(canonicalize_name, owners)):
        sys.modules.setdefault(module, None)
assert sys.modules["jsonargparse"] is None

import pytest
import benchmarks.__main__, benchmarks.forms, benchmarks.throughput
sys.argv = ["benchmarks", "resnet20"]
benchmarks.__main__.parse()
files = "tests/gpu", "tests/engine/test_triton.py", "tests/sampling/test_streams.py"
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", "--disable-plugin-autoload", *files]))
"""


def test_the_gpu_check_imports_with_only_the_packages_that_it_names():
    done = subprocess.run([sys.executable, "-c", BARE], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ", ".join(gpu_check.NEEDS[:-1]) in (ROOT / "Makefile").read_text()


def test_a_part_that_fails_or_hangs_stops_no_other_and_all_goes_to_one_file(tmp_path):
    parts = {
        "fails": (("-c", "1 / 0"), 60),
        "hangs": (("-c", "import time; time.sleep(600)"), 0.2),
        "works": (("-c", "print('a figure')"), 60),
    }
    endings = gpu_check.run(parts, tmp_path / "report.txt")
    assert endings == {"fails": "FAILED", "hangs": "cut short", "works": "done"}
    report = (tmp_path / "report.txt").read_text()
    assert report.index("ZeroDivisionError") < report.index("## works") < report.index("a figure")
    assert set(gpu_check.run(parts, tmp_path / "late.txt", 0).values()) == {"left out for lack of time"}


def test_each_line_of_the_forms_names_its_form_and_precision(monkeypatch):
    monkeypatch.setattr(forms, "_SAMPLES", 12)
    lines = list(forms.rates("cpu", "lenet", ["float32"]))
    assert [line.split("(")[1].split(")")[0] for line in lines] == [
        "fused",
        "folded",
        "channels-last",
        "plain",
        "packed",
    ]
    assert all("float32" in line and line.endswith("samples/s") for line in lines)
