"""The docs name all that is public, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import kverify as kv
from kverify._describe.settings import SettingsDict
from kverify._inputs.layouts import LAYOUTS
from kverify._inputs.values import PATTERNS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("arguments.md", list(SettingsDict.__annotations__)),
        ("sweep.md", [*LAYOUTS, *PATTERNS]),
        ("ops.md", kv.kernels.__all__),
        ("ops.md references.md random.md", kv.references.__all__),
    ],
)
def test_a_page_names_all_that_it_is_about(page, names):
    text = "".join((ROOT / "docs" / each).read_text() for each in page.split())
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []


def test_every_export_is_taught():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in kv.__all__ if f"kv.{name}" not in text] == []
