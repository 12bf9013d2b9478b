"""The manual's first pipeline, on the package as users install it, away from the checkout."""

import os
import shutil
import subprocess

import pytest

from tests.shared import ROOT, python
from tests.test_docs import prepare

pytestmark = pytest.mark.packaging


@pytest.mark.processes
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quick_start_after_installing(source, tmp_path):
    copy, site, elsewhere = (tmp_path / name for name in ("copy", "site", "elsewhere"))
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs"))
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("ipu_optim-*.whl")
    else:
        if not shutil.which("git"):
            pytest.skip("needs git")
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            subprocess.run([*git, *command], cwd=copy, check=True, capture_output=True)
        requirement = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)

    def files(package):
        return {path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}

    assert files(site / "ipu_optim") == files(copy / "ipu_optim")
    assert (site / "ipu_optim" / "py.typed").exists()
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "ipu_optim"}

    elsewhere.mkdir()
    prepare(ROOT / "docs/start/first-pipeline.md", elsewhere)
    with (elsewhere / "page.py").open("a") as script:
        script.write("\nprint(ipu_optim.__file__)\n")
    environment = {**os.environ, "PYTHONPATH": str(site)}
    assert str(site) in python("page.py", cwd=elsewhere, env=environment).stdout
    assert "adaml" in python(site / "bin" / "ipu-optim", "list", cwd=elsewhere, env=environment).stdout
