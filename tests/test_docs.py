"""Every Python block of the manual runs, page by page, and the manual names all of the API."""

import pathlib
import re

import matplotlib.pyplot as plt
import pytest

import jaxboost as jb

ROOT = pathlib.Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = {
    name: re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S) for name, path in PAGES.items()
}


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in BLOCKS[page]:
        exec(compile(block, page, "exec"), names)
    plt.close("all")


def test_links_lead_somewhere():
    for path in PAGES.values():
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text("utf-8")):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"


def test_the_reference_is_complete():
    reference = PAGES["api.md"].read_text("utf-8")
    assert [name for name in [*jb.__all__, *jb.losses.__all__, *vars(jb.Config())] if f"`{name}" not in reference] == []
