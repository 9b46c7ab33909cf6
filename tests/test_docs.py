"""The manual's links resolve, it covers every key, and it stays short."""

import re
from pathlib import Path

import pytest

from mlip.config.fields import field_names
from mlip.config.learning import LearnConfig
from mlip.config.schema import Config, dotted
from mlip.core.registry import ARCHITECTURES

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Return the file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def is_broken(target, anchor):
    return not target.exists() or (anchor and anchor not in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert [link for link in links(page) if is_broken(*link)] == []


def test_the_readme_lists_every_page_and_some_page_shows_every_image():
    assert set(MANUAL) <= {target for target, _ in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/images/*")) <= {target for page in PAGES for target, _ in links(page)}


def test_every_page_that_the_source_cites_exists():
    patterns = ["setup.sh", "mlip/**/*.py", "mlip/**/*.cpp", "benchmarks/**/*.py", "conf/**/*.yaml", "jobs/*"]
    cited = {
        (file, page, anchor)
        for pattern in patterns
        for file in ROOT.glob(pattern)
        for page, anchor in re.findall(r"(docs/\w+\.md)#?([\w-]*)", file.read_text("utf-8"))
    }
    assert cited
    assert [(file, page) for file, page, anchor in cited if is_broken(ROOT / page, anchor)] == []


def test_every_key_is_documented():
    keys = {*dotted(Config()), *(f"learn.{name}" for name in field_names(LearnConfig))}
    keys |= {f"model.{key}" for name in ARCHITECTURES.built_in for key in field_names(ARCHITECTURES[name].Arguments)}
    # These are set by --datadir, and by choosing from a group, as in model=painn.
    keys -= {"data.path", "model.name", "loss.name", "optimizer.name", "parallel.name"}
    text = "\n".join(map(prose, MANUAL))
    assert sorted(key for key in keys if not re.search(rf'[`"]{re.escape(key)}[`=]', text)) == []


def test_the_manual_stays_short():
    assert len(MANUAL) <= 18
    assert sum(len(page.read_text("utf-8").split()) for page in [ROOT / "README.md", *MANUAL]) <= 27_000
