"""The sources of a policy: the built-in files, users' files and `--mend-set`."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mendrun.policies
from mendrun.documents import BOM, Node, Unreadable, check_depth, parse_yaml, read_text
from mendrun.errors import UsageError, suggestion
from mendrun.migrations import migrate_policy
from mendrun.text import as_unicode

BUILT_IN_FOLDER = Path(mendrun.policies.__file__).parent
BUILT_IN_FILES = ("settings.yaml", "rules.yaml")
# The first of these that the current folder has is its policy.
PROJECT_FILES = ("mendrun.yaml", "mendrun.yml", "mendrun.YAML", "mendrun.YML")
SUFFIXES = (".yaml", ".yml", ".json")
# Top-level keys that are ignored: a place for anchors, and JSON's pointer to a schema for editors.
SPARE_KEY = r"^(x-|\$schema$)"
# A character that JSON escapes as two surrogates, or any other escape.
JSON_ESCAPE = r"(?i)(\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2})|\\."

KeyPath = Sequence[str | int]


@dataclass(frozen=True)
class Layer:
    """One policy file or one `--mend-set`, with the line of each of its keys."""

    name: str
    root: Node
    # The same tree as dicts, lists, text and None.
    data: dict[str, Any]
    # The dotted key of a setting; empty for a file.
    key: tuple[str | int, ...] = ()
    built_in: bool = False

    @cached_property
    def rules(self) -> dict[str, dict[str, Any]]:
        """Return the rules that this layer writes or changes. Validation finds malformed ones."""
        rules = self.data.get("rules")
        if not isinstance(rules, dict):
            return {}
        return {name: rule for name, rule in rules.items() if isinstance(rule, dict)}

    @property
    def value(self) -> Any:
        """Return what a setting gives its key."""
        return value_at(self.data, self.key)

    @property
    def names_rung(self) -> bool:
        """Say whether this is a setting such as rules.NAME.try[0].wait=1m."""
        return any(isinstance(part, int) for part in self.key)

    @cached_property
    def _key_lines(self) -> dict[Node, dict[Any, int]]:
        """Filled as needed, so that finding each of many rules takes linear time in all."""
        return {}

    def find(self, path: KeyPath) -> tuple[int, int]:
        """How many keys of `path` this layer has, and the line of the last of them."""
        node = self.root
        line = self.root.line
        for depth, key in enumerate(path):
            if isinstance(node.value, dict) and str(key) in node.value:
                if node not in self._key_lines:
                    self._key_lines[node] = {name.value: name.line for name, _ in node.entries}
                lines = self._key_lines[node]
                node = node.value[str(key)]
                line = lines.get(str(key), node.line)
            elif isinstance(node.value, list) and isinstance(key, int):
                node = node.value[key] if key < len(node.value) else node
                line = node.line
            elif key != 0 or self.names_rung:  # else a lone value stands for a list of one
                return depth, line
        return len(path), line

    def place(self, path: KeyPath) -> str:
        return self.name if self.key else f"{self.name}:{self.find(path)[1]}"


def value_at(data: Any, path: KeyPath) -> Any:
    for key in path:
        data = data[key]
    return data


def read_layers(files: Sequence[Path] = (), settings: Sequence[str] = ()) -> list[Layer]:
    """Every layer, from the built-in ones to the last setting."""
    project = [Path(name) for name in PROJECT_FILES if os.path.lexists(name)][:1]
    return [
        *(_file_layer(BUILT_IN_FOLDER / name, built_in=True) for name in BUILT_IN_FILES),
        *(_file_layer(path) for path in (*project, *files)),
        *(_setting_layer(text) for text in settings),
    ]


def _file_layer(path: Path, *, built_in: bool = False) -> Layer:
    if not path.exists():
        raise UsageError(f"{path}: no such policy file{_similar_files(path)}")
    try:
        text = read_text(path).removeprefix(BOM)
        root = parse_yaml(_json_as_yaml(text) if path.suffix.lower() == ".json" else text)
        if not isinstance(root.value, dict):
            raise Unreadable(root.line, "a policy is a mapping, such as restarts: {max: 5}")
        data = {k: _literal(v) for k, v in root.value.items() if not re.match(SPARE_KEY, k)}
    except Unreadable as error:
        raise UsageError(f"{path}:{error.line}: {error}") from None
    migrate_policy(data)
    return Layer(str(path), root, data, built_in=built_in)


def _setting_layer(text: str) -> Layer:
    """`KEY=VALUE`. The value is YAML if it opens with a bracket or a quote, and else plain text."""
    text = as_unicode(text)
    name = f"--mend-set {text}"
    dotted, equals, value = (part.strip() for part in text.partition("="))
    key = _key_of(dotted)
    if not equals or "" in key:
        raise UsageError(f"{name}: expected KEY=VALUE, such as restarts.max=3")
    try:
        check_depth(len(key), line=1)
        root = parse_yaml(value) if value.startswith(("[", "{", "'", '"')) else Node(value)
        data = _literal(root)
        for part in reversed(key):
            root = Node({str(part): root})
            data = {part: data}
        return Layer(name, root, data, key)
    except (Unreadable, UnicodeEncodeError) as error:
        raise UsageError(f"{name}: {error}") from None


def _key_of(dotted: str) -> tuple[str | int, ...]:
    """A rung is named by its position, as `try[0]` or `try.0`."""
    if rung := re.fullmatch(r"rules\.([^.]+)\.try(?:\[(\d{1,9})\]|\.(\d{1,9}))(\..*)?", dotted):
        name, bracketed, plain, rest = rung.groups("")
        return ("rules", name, "try", int(bracketed or plain), *rest.split(".")[1:])
    return tuple(dotted.split("."))


def _json_as_yaml(text: str) -> str:
    """JSON is YAML, except in how it escapes an emoji."""
    return re.sub(JSON_ESCAPE, lambda m: json.loads(f'"{m[1]}"') if m[1] else m[0], text)


def _literal(node: Node) -> Any:
    """Leave every scalar but null as text, so that `off`, `010` and `1:30` mean what they say."""
    if node.tag and not node.tag.startswith("tag:yaml.org,2002:"):
        raise Unreadable(node.line, f"unknown tag {node.tag}; quote text that starts with !")
    if isinstance(node.value, dict):
        return {_text(key, child.line): _literal(child) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_literal(child) for child in node.value]
    return None if node.is_null else _text(node.value, node.line)


def _text(text: str, line: int) -> str:
    if "\0" in text:
        raise Unreadable(line, "text cannot hold a NUL character")
    return text


def _similar_files(path: Path) -> str:
    names = sorted(
        other.name for other in path.parent.glob("*") if other.suffix.lower() in SUFFIXES
    )
    hint = suggestion(path.name, names)
    return f"; {hint}" if hint.endswith("?") else ""
