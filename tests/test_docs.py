"""The manual's commands run, its YAML is valid, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from mendrun.policy.load import load_policy
from mendrun.policy.schema import Policy

pytestmark = pytest.mark.cold

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def is_policy(text):
    return not set(yaml.safe_load(text)).isdisjoint(Policy.model_fields)


POLICIES = [text for page in PAGES for text in blocks(page, "yaml") if is_policy(text)]
EXAMPLES = [
    line.removeprefix("+ ").removeprefix("mendrun")
    for page in PAGES
    for text in blocks(page, "(?:sh|diff)")
    for line in text.splitlines()
    if re.match(r"(\+ )?mendrun .*examples/", line)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("text", POLICIES, ids=lambda text: text.split()[0])
def test_policies_are_valid(text, tmp_path):
    (tmp_path / "policy.yaml").write_text(text)
    assert load_policy([tmp_path / "policy.yaml"]).version == 1


@pytest.mark.trains
@pytest.mark.parametrize("arguments", EXAMPLES)
def test_commands_on_the_example_run(trial, arguments):
    shutil.copytree(ROOT / "examples", trial.dir / "examples")
    summary = trial.run(arguments)
    if summary:
        cause = "crash" if "killed.py" in arguments else "nonfinite"
        assert summary["attempts"][0]["cause"] == cause
        trial.run("report --html report.html")
        assert cause in (trial.dir / "report.html").read_text()
