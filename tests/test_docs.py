"""The manual is current and complete, its links lead somewhere, and its commands run."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
import yaml

from mendrun.policy.load import load_policy
from mendrun.policy.programs import Profile, Spellings
from mendrun.policy.schema import Policy, Rule, Rung, When
from mendrun.policy.signatures import Signature

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def blocks(page, *languages):
    return [text for kind, text in CODE_BLOCK.findall(page.read_text()) if kind in languages]


def links(page):
    """Yields the file and the anchor of each link that stays in the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert set(MANUAL) - {index} - {file for file, _ in links(index)} == set()


@pytest.mark.parametrize("page", [DOCS / "architecture.md", ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`(\w+/(?:[\w/]+\.\w+|[\w/]+/)?)`", prose(page))
    roots = (ROOT, ROOT / "launcher/mendrun")
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


@pytest.mark.parametrize("name", ["commands.md", "settings.md", "causes.md"])
def test_generated_parts_are_current(name):
    generator = runpy.run_path(str(DOCS / "generate.py"))
    text = (DOCS / "reference" / name).read_text()
    assert generator["GENERATED"].search(text)
    assert text == generator["regenerated"](text), "run `make docs`"


@pytest.mark.parametrize("section", [Rule, When, Rung, Signature, Spellings, Profile])
def test_every_key_of_the_policy_language_is_described(section):
    text = prose(DOCS / "reference/policy-language.md")
    keys = [field.alias or name for name, field in section.model_fields.items()]
    assert [key for key in keys if not re.search(rf"`{key}[`:]", text)] == []


def is_policy(text):
    return not set(yaml.safe_load(text)).isdisjoint(Policy.model_fields)


POLICIES = [text for page in PAGES for text in blocks(page, "yaml") if is_policy(text)]


@pytest.mark.parametrize("text", POLICIES, ids=lambda text: text.split()[0])
def test_policies_are_valid(text, tmp_path):
    (tmp_path / "policy.yaml").write_text(text)
    assert load_policy([tmp_path / "policy.yaml"]).version == 1


def example_commands(page):
    """Returns the arguments of each command on the page that needs no script of the reader's."""
    lines = [line for text in blocks(page, "sh", "diff") for line in text.splitlines()]
    found = [re.match(r"(?:\+ )?mendrun (.*(?:examples|out)/.*)", line) for line in lines]
    return [command[1] for command in found if command]


def as_pattern(shown):
    """A page may shorten a line at its end or with `…`, and timing may change a step's number."""
    pattern = re.escape(shown.strip().removesuffix(".")).replace("…", ".*")
    return re.sub(r"\b\d+|(?<=_)\d+", r"\\d+", pattern)


@pytest.mark.long
@pytest.mark.trains
@pytest.mark.parametrize("page", [ROOT / "README.md", DOCS / "getting-started.md"], ids=name_of)
def test_the_examples_print_what_the_page_shows(trial, page):
    shutil.copytree(ROOT / "examples", trial.dir / "examples")
    output = ""
    for arguments in example_commands(page):
        trial.run(arguments)
        output += trial.stdout + trial.stderr
    shown = [line for text in blocks(page, "text") for line in text.splitlines() if line]
    assert shown
    assert [line for line in shown if not re.search(as_pattern(line), output)] == [], output
