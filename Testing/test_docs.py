"""The manual: its examples run, its links lead somewhere, and the messages that it quotes exist."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tissueshift.cli.arguments import build_parser
from tissueshift.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORTENED = {r"--patients \d+": "--patients 3", r"--steps \d+": "--steps 1", r"--folds 3": "--folds 0"}


def list_code_blocks(page, *kinds):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [(kind, text.replace("\\\n", "")) for kind, text in found if kind in kinds]


def run_line(line):
    for pattern, short in SHORTENED.items():
        line = re.sub(pattern, short, line)
    program, *words = shlex.split(line, comments=True)
    expanded = [str(part) for word in words for part in (sorted(Path().glob(word)) if "*" in word else [word])]
    alone = ["--workers", "0"] * (words[0] in ("train", "evaluate", "simulate"))  # starting workers takes longer
    assert program == "tissueshift" and main(expanded + alone) == 0, line
    if words[:2] == ["simulate", "liver"]:  # one case of each patient
        for manifest in Path(words[-1]).glob("*.csv"):
            header, *rows = manifest.read_text().splitlines()
            manifest.write_text("\n".join([header, *rows[::6]]))


def list_pages_with_examples():
    for page in PAGES:
        if found := list_code_blocks(page, "sh", "python"):
            yield pytest.param(page, id=page.name, marks=[pytest.mark.mrml] * ("tissueshift.scene" in str(found)))


@pytest.mark.parametrize("page", list(list_pages_with_examples()))
def test_the_examples_run(page, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo / "samples", tmp_path / "samples"))
    names = {}
    for kind, text in list_code_blocks(page, "csv", "sh", "python"):
        if kind == "csv":
            Path("cases.csv").write_text(text)
        elif kind == "sh":
            for line in text.splitlines():
                run_line(line)
        else:
            code = compile(text, page.name, "exec")
            if "SLURMCluster" not in text:
                exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    assert not list_code_blocks(page, "")
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.is_file(), target
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
            anchor
        )
    for _, text in list_code_blocks(page, "console"):
        for words in re.findall(r"(?:tissueshift|headless.py --|\./run(?! test| benchmark)) ([^#\n]*)", text):
            assert build_parser().parse_args(shlex.split(words)).handler


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "tissueshift").rglob("*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    messages = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    assert len(messages) > 30 and [message for message in messages if message not in texts] == []
