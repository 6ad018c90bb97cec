"""YAML configs: read with PyYAML, as jobs read them, and edited with ruamel.yaml."""

import copy
import io
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from mendrun.documents import Node, Unreadable, parse_yaml
from mendrun.job.program import Key, Scalar

# Where `load` keeps the tag of a mapping. No UTF-8 file has this character in a key.
_TAG_KEY = "\ud800"

_CORE_TAG = "tag:yaml.org,2002:"
# A number to omegaconf and JSON, though text to PyYAML.
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")
# Text that needs no quotes anywhere, unless it is one of YAML's own words.
_BARE = re.compile(r"(?:[A-Za-z_/]|\.\.?/)[\w./-]*")
_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
_READER: Any = yaml.SafeLoader("")


def load(text: str, *, with_tags: bool = False) -> Any:
    """The document as dicts, lists and scalars. Keys stay text, and no tag runs any code."""
    return _data(parse_yaml(text), with_tags)


def _data(node: Node, with_tags: bool) -> Any:
    tag = node.tag if with_tags else None
    if isinstance(node.value, dict):
        mapping = {key: _data(child, with_tags) for key, child in node.value.items()}
        return mapping | {_TAG_KEY: tag} if tag else mapping
    if isinstance(node.value, list):
        items = [_data(child, with_tags) for child in node.value]
        return [tag, items] if tag else items
    return (tag, _scalar(node)) if tag else _scalar(node)


def _scalar(node: Node) -> Scalar:
    """As PyYAML reads it, but `1e-4` is a number, and dates and unknown tags stay text."""
    text = str(node.value)
    if node.tag is None and node.style:
        return text
    if node.tag is None and _EXPONENT.fullmatch(text):
        return float(text)
    tag = node.tag or _READER.resolve(yaml.ScalarNode, text, (True, False))
    if tag.removeprefix(_CORE_TAG) not in ("null", "bool", "int", "float"):
        return text
    try:
        value: Scalar = _READER.yaml_constructors[tag](_READER, yaml.ScalarNode(tag, text))
    except (ValueError, LookupError):  # such as `!!int many` or `0x_`
        return text
    return value


def dumps(text: str, edits: Mapping[Key, Scalar]) -> Iterator[str]:
    """The document as ruamel.yaml writes it: first as it is, and then after each edit.

    Its nodes are edited, and not its Python objects, so that `yes`, `010` and tags stay as typed.
    """
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it warns on stderr of an anchor that is reused
            documents = [node for node in YAML().compose_all(_for_ruamel(text)) if node.value != ""]
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise Unreadable(mark.line + 1 if mark else 1, "this line cannot be rewritten") from None
    root = documents[0] if documents else None
    indent = re.search(r":[ \t]*(?:#.*)?\s*\n( +)\w", text)
    step = len(indent[1]) if indent else 2
    yield _serialize(root, step) if root else ""
    for keys, value in edits.items():
        root = _with_value(root, keys, value, is_root=True)
        yield _serialize(root, step)


def _for_ruamel(text: str) -> str:
    """Without the tabs that only libyaml allows, and a version line that would change tags."""
    return re.sub(r"(?m)(?<=:)\t+|\t+(?= *(#|$))|^%YAML.*", " ", text.replace("\r\n", "\n"))


def _serialize(root: Any, indent: int) -> str:
    from ruamel.yaml import YAML

    writer, stream = YAML(), io.StringIO()
    writer.width = sys.maxsize
    writer.brace_single_entry_mapping_in_flow_sequence = True  # or its anchor moves to the key
    writer.indent(mapping=indent, sequence=indent + 2, offset=indent)
    writer.serialize(_for_writing(root, {}), stream)
    return stream.getvalue()


def _for_writing(node: Any, anchored: dict[Any, Any], in_brackets: bool = False) -> Any:
    """A copy of the tree, since writing uses comments up. Only anchored nodes stay shared."""
    from ruamel.yaml.anchor import Anchor

    if node in anchored:
        return anchored[node]
    new = copy.copy(node)
    # An anchored block moves to its first alias when it is edited, and that may be in brackets.
    new.comment = None if in_brackets else copy.deepcopy(node.comment)
    inside = in_brackets or bool(getattr(node, "flow_style", False))
    if node.anchor:
        new.anchor, anchored[node] = Anchor(), new
        new.anchor.value, new.anchor.always_dump = node.anchor, True
    if node.id == "mapping":
        new.value = [tuple(_for_writing(n, anchored, inside) for n in pair) for pair in node.value]
    elif node.id == "sequence":
        new.value = [_for_writing(item, anchored, inside) for item in node.value]
    return new


def _with_value(
    node: Any, keys: Key, value: Scalar, quote: bool = False, is_root: bool = False
) -> Any:
    """A copy of the nodes on the way to `keys`. Aliases keep the old nodes, and their values."""
    from ruamel.yaml.nodes import MappingNode

    if not keys:
        return _scalar_node(value, node, quote)
    if isinstance(node, MappingNode):
        node = copy.copy(node)
        node.value, node.anchor = list(node.value), None
    else:
        node = MappingNode(_CORE_TAG + "map", [])
    if node.flow_style and node.value:
        # The file may be JSON under another name.
        quote = all(name.style == '"' for name, _ in node.value)
    child = _with_value(_lookup(node, keys[0]), keys[1:], value, quote)
    for at, (name, _) in enumerate(node.value):
        if name.value == keys[0]:
            node.value[at] = (name, child)
            return node
    # At the end of a nested block, the key would follow the comments that head the next one.
    at = len(node.value) if is_root or node.flow_style else 0
    node.value.insert(at, (_scalar_node(keys[0], None, quote), child))
    return node


def _lookup(mapping: Any, key: str) -> Any:
    """The node under a key, which may have been merged in with `<<`."""
    entries = {name.value: child for name, child in mapping.value}
    if key in entries or "<<" not in entries:
        return entries.get(key)
    merged = entries["<<"]
    sources = merged.value if merged.id == "sequence" else [merged]
    return next(filter(None, (_lookup(source, key) for source in sources)), None)


def _scalar_node(value: Scalar, old: Any, quote: bool) -> Any:
    """Written so that YAML 1.1, YAML 1.2 and JSON read it alike, as they do 1.0e-05."""
    from ruamel.yaml.nodes import ScalarNode

    is_block = old is not None and old.style in ("|", ">")
    comment = None if old is None or is_block else old.comment
    if not isinstance(value, str):
        kind = "null" if value is None else type(value).__name__
        text = yaml.safe_dump(value).partition("\n")[0]
        return ScalarNode(_CORE_TAG + kind, text, comment=comment)
    style = old.style if old and old.style in ("'", '"') else None
    is_bare = _BARE.fullmatch(value) and value.lower() not in _WORDS and not quote
    if not value.isprintable() or not (style or is_bare):
        style = '"'
    return ScalarNode(_CORE_TAG + "str", value, style=style, comment=comment)
