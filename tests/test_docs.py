"""The examples in the README and the manual run, and their links lead somewhere.

A page's Python blocks form one script, and its bash blocks run after that, in a folder with a copy of `examples`.
A comment before a block changes that: `<!-- file: NAME -->` writes it to a file, `<!-- not run: REASON -->` leaves
it out, and `<!-- network -->` runs it where loopback is the only interface. `<!-- needs: estimators -->` skips the
page where TensorFlow has none.
"""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ipu_optim
from tests.cpu.test_estimators import needs_estimators
from tests.shared import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?:^<!-- ([^\n]*?) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prepare(page, folder):
    """Write the page's files and its script into the folder, and return its shell blocks."""
    script, commands = [], []
    for note, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if note.startswith("file: "):
            (folder / note[len("file: ") :]).write_text(text, encoding="utf-8")
        elif language == "python" and not note.startswith("not run: "):
            script.append(text)
        elif language == "bash" and not note.startswith("not run: "):
            commands.append((note, text))
    if script:
        (folder / "page.py").write_text("\n".join(script), encoding="utf-8")
    return commands


def has_examples(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return any(language in ("python", "bash") and not note.startswith("not run") for note, language, _ in blocks)


def as_case(page):
    needs = "<!-- needs: estimators -->" in page.read_text(encoding="utf-8")
    return pytest.param(page, id=page.stem, marks=[needs_estimators] if needs else [])


@pytest.mark.processes
@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if has_examples(page)])
def test_examples_run(page, tmp_path, request):
    if (ROOT / "examples").exists():
        shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands = prepare(page, tmp_path)
    if (tmp_path / "page.py").exists():
        python("page.py", cwd=tmp_path)
    environment = {**os.environ, "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    for note, text in commands:
        prefix = request.getfixturevalue("network") if note == "network" else []
        done = subprocess.run(
            [*prefix, "bash", "-euc", text], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, text + done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_common_option_is_documented():
    page = (ROOT / "docs/reference/options.md").read_text(encoding="utf-8")
    assert [name for name in inspect.signature(ipu_optim.sgd).parameters if f"`{name}`" not in page] == []


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert versions[0] == ipu_optim.__version__


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    linked = {index.parent / path for path in re.findall(r"\]\(([^)#]*)", index.read_text(encoding="utf-8"))}
    assert set(ROOT.glob("docs/*/*.md")) - linked == set()
