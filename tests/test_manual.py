import glob
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

from certens import cli
from certens.cli import demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = {page: page.read_text(encoding="utf-8") for page in PAGES}

SUBSTITUTION = re.compile(r"\$\((.*?)\)")
# What a launcher passes on goes to certens, and the sbatch script's arguments go to certify.
LAUNCHERS = {r"^torchrun .*? -- ": "", r"^.*\bsbatch .* scripts/certify\.sbatch ": "certens certify "}


def blocks(page, language, before=""):
    return re.findall(rf"{before}```{language}\n(.*?)```", TEXT[page], re.DOTALL)


def examples(page):
    return blocks(page, "python", before=r"(?<!<!-- not run -->\n)(?<!<!-- downloads -->\n)")


def commands(script):
    """The words of each line that calls certens or scripts/certify.py. A $(...) is a line of its own."""
    found = []
    for line in script.replace("\\\n", " ").splitlines():
        for part in (*SUBSTITUTION.findall(line), SUBSTITUTION.sub("1", line)):
            part = part.strip().removeprefix("$ ").removesuffix("&")
            for launcher, plain in LAUNCHERS.items():
                part = re.sub(launcher, plain, part)
            if part.startswith(("certens ", "python scripts/certify.py ")):
                found.append(shlex.split(part, comments=True))
    return found


def shell_examples(page):
    """Fenced or indented commands, and the one in the first line of each config file."""
    indented = re.findall(r"^    .*", re.sub(r"```.*?```", "", TEXT[page], flags=re.DOTALL), re.MULTILINE)
    configured = [config.splitlines()[0].removeprefix("# ") for config in blocks(page, "yaml")]
    return commands("\n".join([*blocks(page, "(?:sh|bash|console)"), *indented, *configured]))


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES)), ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pages_with(examples)
def test_the_python_examples_run(page):
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        if page.stem == "recipes":  # each is a whole program
            namespace = {"__name__": "__main__"}
        exec(compile(example, page.name, "exec"), namespace)


def test_the_recipe_that_downloads_its_models_runs(on_hub):
    pytest.importorskip("timm"), pytest.importorskip("diffusers")
    on_hub("timm/resnet18.a1_in1k"), on_hub("google/ddpm-cifar10-32")
    (example,) = blocks(ROOT / "docs/recipes.md", "python", before="<!-- downloads -->\n")
    namespace = {}
    exec(example, namespace)
    assert namespace["result"].samples.tolist() == [12]


class Parsed(Exception):
    """Ends a command once its flags have made valid settings."""


@pages_with(shell_examples)
def test_the_shell_examples_make_valid_settings(page, monkeypatch):
    def only(parse):
        def parse_only(*arguments):
            raise Parsed(parse(*arguments))

        return parse_only

    for config in blocks(page, "yaml"):
        Path(config.splitlines()[0].split()[-1]).write_text(config, encoding="utf-8")
    modules = {name: import_module(f"certens.cli.{name}") for name in cli.COMMANDS}
    for module in modules.values():
        name = "parse_sweep" if hasattr(module, "parse_sweep") else "parse"
        monkeypatch.setattr(module, name, only(getattr(module, name)))
    for program, name, *arguments in shell_examples(page):
        with pytest.raises(Parsed):
            modules["reference" if program == "python" else name].main(arguments)


def test_the_walk_through_runs_as_typed(monkeypatch, capsys):
    monkeypatch.setattr(demo, "SIZE", demo.Size(images=70, epochs=1, validation=2, inputs=2, n=200))
    script = "".join(block for page in PAGES for block in blocks(page, "sh", "<!-- tested in order -->\n"))
    steps = [words[1:] for words in commands(script)]
    assert {"demo", "certify", "report", "verify", "solve"} <= {words[0] for words in steps}
    for words in steps:
        expanded = [name for word in words for name in sorted(glob.glob(word)) or [word]]
        assert cli.main(expanded) == 0, capsys.readouterr().err
    assert "of 20 inputs are proved" in capsys.readouterr().out
    assert Path("figures/accuracy.png").exists() and Path("runs/looser/certificates.csv").exists()


def test_the_manual_names_every_command_and_flag_and_invents_none(capsys):
    for name in cli.COMMANDS:
        with pytest.raises(SystemExit):
            cli.main([name, "--help"])
    flag = r"(?<![\w-])--[a-z][a-z0-9-]*"
    real = set(re.findall(flag, capsys.readouterr().out))

    # These two pages also name the flags of the benchmarks and of the reference program.
    ours = "".join(TEXT[page] for page in PAGES if page.stem not in ("performance", "reference-program"))
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", ours, flags=re.DOTALL))
    named = set(re.findall(flag, " ".join(span for span in spans if not span.startswith("python "))))
    keywords = {"--" + span.partition("=")[0].replace("_", "-") for span in spans}
    assert named - real == set() and real - named - keywords == set()
    assert {span.split()[1] for span in spans if span.startswith("certens ")} == set(cli.COMMANDS)


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXT[page]):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in TEXT[PAGES[0]]] == []
