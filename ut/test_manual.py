"""The manual against the repository: the reference is current, and every link and path leads somewhere."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import mm_fsdp_ops as mm
from ut.sweep import outcomes, test_multimodal

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODELS = ROOT / "docs/models.md"
FOLDERS = ".ci", "benchmarks", "docs", "examples", "mm_fsdp_ops", "patches", "scripts", "ut"
NOT_IN_THE_REPOSITORY = {"step-N/", "/", "patch_attention.py"}
FENCED = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors_of(page):
    """The anchors that GitHub gives a page's headings."""
    headings = HEADING.findall(FENCED.sub("", text_of(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_up_to_date():
    generated = runpy.run_path(str(ROOT / "scripts/make-reference.py"))["reference"]()
    assert text_of(ROOT / "docs/reference.md") == generated, "Run scripts/make-reference.py."


@pytest.mark.parametrize("name", sorted(set(mm.__all__) - {"emulator"}))
def test_the_reference_has_every_public_name_and_describes_every_parameter(name):
    _, *parts = HEADING.split(text_of(ROOT / "docs/reference.md"))
    section = dict(zip(parts[::2], parts[1::2], strict=True))[f"`{name}`"]
    if not name.endswith("Error"):
        parameters = inspect.signature(getattr(mm, name)).parameters
        assert [parameter for parameter in parameters if not re.search(rf"`\**{parameter}`", section)] == []


def test_the_emulator_page_has_every_public_name():
    page = text_of(ROOT / "docs/emulator.md")
    assert [name for name in mm.emulator.__all__ if f"`{name}`" not in page] == []


def test_the_pages_that_the_source_names_exist():
    sources = [path for folder in ("mm_fsdp_ops", "patches", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {page for source in sources for page in re.findall(r"\bdocs/[\w/-]+\.md", text_of(source))}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


@every_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", text_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


@pytest.fixture(scope="module")
def paths():
    found = [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    sources = (path for path in found if path.is_file() and "__pycache__" not in path.parts)
    return {f"/{x.as_posix()}" for path in sources for x in (path.relative_to(ROOT), *path.relative_to(ROOT).parents)}


@every_page
def test_paths_exist(page, paths):
    """A path that starts with a top-level folder is whole. Any other may leave out its first folders."""
    text = text_of(page)
    diagrams = [block for block in FENCED.findall(text) if block.startswith("```mermaid")]
    quoted = " ".join([*re.findall(r"`([^`]+)`", FENCED.sub("", text)), *diagrams])
    missing = set()
    for word in re.findall(r"[\w./-]+", " ".join([quoted, *FENCED.findall(text)])):
        if "/" in word and word.partition("/")[0] in FOLDERS and not (ROOT / word.rstrip(".")).exists():
            missing.add(word)
    for word in set(re.findall(r"[\w./-]+", quoted)) - NOT_IN_THE_REPOSITORY:
        is_path = word.endswith(("/", ".py", ".sh", ".md", ".toml"))
        if is_path and not any(path.endswith(f"/{word.rstrip('/')}") for path in paths):
            missing.add(word)
    assert missing == set()


def test_the_counts_of_the_sweep_are_those_of_its_table():
    families, forms = outcomes.counts()
    page = text_of(MODELS)
    assert f"Of the {families} that run" in " ".join(page.split())
    expected = [(str(x[outcomes.MATCHES]), str(x[outcomes.REFUSED])) for x in forms.values()]
    assert re.findall(r"\| (\d+) \| (\d+) \|$", page, re.MULTILINE) == expected
    media, text = list(test_multimodal.recorded().values()), " ".join(page.split())
    matching, refused = media.count(outcomes.MATCHES), media.count(outcomes.REFUSED)
    assert f"the {len(media)} multimodal families" in text
    assert f"works for {matching + refused}, and {matching} of those match" in text


def test_the_table_of_todays_families_is_that_of_the_sweeps():
    rows = re.findall(
        r"^\| [^|]+ \| `(\w+)` \| [^|]+ \| (exact|refused) \| (\w+) \| ?(\w*) \|$", text_of(MODELS), re.MULTILINE
    )
    causal, multimodal = outcomes.recorded(), test_multimodal.recorded()
    words = {outcomes.MATCHES: "exact", outcomes.REFUSED: "refused"}
    assert len(rows) > 10
    for family, *cells in rows:
        found = causal[family]["positions"], causal[family]["ring"], multimodal.get(family)
        assert cells == [words.get(outcome, "") for outcome in found], family
