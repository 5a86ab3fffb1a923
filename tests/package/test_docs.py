"""Runs the manual's examples, and follows its links."""

import importlib.util
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, device, monkeypatch):
    """A page's examples share their names. Each picks the GPU if torch reports one."""
    has = {"a GPU": device.type == "cuda", "vLLM": importlib.util.find_spec("vllm")}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has["a GPU"])
    names, ran = {"__name__": "example"}, 0
    for example in examples(page):
        need = re.match(r"# Needs (.*?)\.", example)
        if not need or has[need[1]]:
            exec(compile(example, str(page), "exec"), names)
            ran += 1
    assert ran


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
