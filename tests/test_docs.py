"""Every Python block of the manual runs, page by page, with its assertions. The manual names all of the API."""

import pathlib
import re

import matplotlib.pyplot as plt
import pytest

import jaxboost as jb

ROOT = pathlib.Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = {path.relative_to(DOCS).as_posix(): path for path in sorted(DOCS.rglob("*.md"))}
PATHS = PAGES | {"README.md": ROOT / "README.md"}
TEXTS = {name: path.read_text("utf-8") for name, path in PATHS.items()}
BLOCKS = {name: re.findall(r"^```python\n(.*?)^```", text, re.M | re.S) for name, text in TEXTS.items()}


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in BLOCKS[page]:
        exec(compile(block, page, "exec"), names)
    plt.close("all")
    for picture in tmp_path.glob("*.png"):
        assert f"images/{picture.name}" in TEXTS[page]


def test_links_lead_somewhere():
    for name, path in PATHS.items():
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", TEXTS[name]):
            assert (path.parent / target).exists(), f"{name} links to {target}"


def test_the_site_lists_every_page():
    listed = re.findall(r'"(\S+\.md)"', (ROOT / "zensical.toml").read_text("utf-8"))
    assert sorted(listed) == sorted(PAGES)


def test_the_overview_names_everything():
    named = re.findall(r"`(\w+)", TEXTS["api.md"])
    assert {*jb.__all__, *jb.losses.__all__, *vars(jb.Config())} - set(named) == set()


def test_the_reference_has_every_public_name():
    documented = re.findall(r"^::: jaxboost\S*\.(\w+)$", TEXTS["reference.md"], re.M)
    assert set(jb.__all__) - set(documented) == set()
