"""A MkDocs hook that gives the site a page for the changelog, which lies outside this folder."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> None:
    text = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "project/changelog.md", content=text.replace("](docs/", "](../")))
