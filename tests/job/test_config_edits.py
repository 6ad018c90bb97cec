"""A copy differs from its original in the changed values only."""

import json
import random

import hjson
import pytest
import yaml
from omegaconf import OmegaConf

from mendrun.errors import CannotApply
from mendrun.job.configs import yaml_files
from mendrun.job.configs.files import write_copy


@pytest.fixture
def edit(tmp_path):
    def edit(text, edits, name="c.yaml"):
        path = tmp_path / name
        path.write_bytes(text.encode())
        by_keys = {tuple(key.split(".")): value for key, value in edits.items()}
        copy = write_copy(path, by_keys, tmp_path / "copies")
        assert path.read_bytes() == text.encode()
        return copy.read_bytes().decode()

    return edit


YAML = [
    (
        "# é😀\nlr:   1e-4\na:  yes  # é\nb: ${a}",
        {"a": False},
        "# é😀\nlr:   1e-4\na:  false  # é\nb: ${a}",
    ),
    ("a: yes\nb: 1e-4\n", {"a": True, "b": 1e-4}, "a: yes\nb: 1e-4\n"),
    ("a: 'x'\nb: \"x\"\nc: x\n", dict.fromkeys("abc", "z"), "a: 'z'\nb: \"z\"\nc: z\n"),
    ('a: "auto"\n', {"a": 4}, "a: 4\n"),
    ("a:\nb: ~  # c\nd:\n", {"a": 1, "b": "/p q", "d.e": 2}, 'a: 1\nb: "/p q"  # c\nd:\n  e: 2\n'),
    (
        "a: !ref <x>\nb: |\n  t\nc: !new:C\n  d: 1\n",
        {"a": 1, "b": 2, "c.d": 3},
        "a: 1\nb: 2\nc: !new:C\n  d: 3\n",
    ),
    (
        "a:\n    b: 1 # b\n# c\n",
        {"a.c": 2, "d.e": 3},
        "a:\n    c: 2\n    b: 1 # b\n# c\nd:\n    e: 3\n",
    ),
    (
        "a:\n   b:\n     l:  [1,\n       2]\n\n# k\nk:\n j:   True\n",
        {"a.b.c": 1, "k.j": False},
        "a:\n   b:\n     c: 1\n     l:  [1,\n       2]\n\n# k\nk:\n j:   false\n",
    ),
    ("a:\r  b: 1\r", {"a.c": 2}, "a:\r  c: 2\r  b: 1\r"),
    ("a:\n- x: 1\n  z:", {"b": 2}, "a:\n- x: 1\n  z:\nb: 2"),
    ("a: |+\n  t\n\n", {"b": 2}, "a: |+\n  t\n\nb: 2\n"),
    ("a: {b: 1, }\nc: {}\n", {"a.d": 2, "c.d": 3}, "a: {b: 1, d: 2, }\nc: {d: 3}\n"),
    ("%YAML 1.1\n---\na:\t1\t\nb: yes\n...\n", {"a": 2}, "%YAML 1.1\n---\na:\t2\t\nb: yes\n...\n"),
    ("# empty", {"a.b": 1}, "# empty\na:\n  b: 1\n"),
    ('{"a": 1}', {"b": "x"}, '{"a": 1, "b": "x"}'),
    # Aliases keep their old values.
    ("a: &n 8\nb: *n\nc: [*n]\n", {"a": 4}, "a: 4\nb: &n 8\nc: [*n]\n"),
    ("a: &n 8\nb: *n\n", {"b": 4}, "a: &n 8\nb: 4\n"),
    ("a: &m {x: 1}\nb:\n  <<: *m\n", {"b.x": 2}, "a: &m {x: 1}\nb:\n  x: 2\n  <<: *m\n"),
    ("a: &m {x: 1}\nb:\n  <<: *m\n", {"a.x": 2}, "a: {x: 2}\nb:\n  <<: &m {x: 1}\n"),
    ("a: &m\n  x: 1e-4\nb: *m\n", {"b.w": 1}, "a: &m\n  x: 1e-4\nb:\n  w: 1\n  x: 1e-4\n"),
]
JSON = [
    ('{"a": "auto", "lr": 1e-4}', {"a": True}, '{"a": true, "lr": 1e-4}'),
    ('{"a": 1 }', {"a": "é", "b.c": None}, '{"b": {"c": null}, "a": "é" }'),
    ('{\n\t"a": 1.0 // one\n}\n', {"b": 2}, '{\n\t"b": 2,\n\t"a": 1.0 // one\n}\n'),
    (
        '{\n "a": {"on": true},\n "b": {"on": true},\n}',
        {"b.on": False, "a.x": 1},
        '{\n "a": {"x": 1, "on": true},\n "b": {"on": false},\n}',
    ),
    ("{\n  a: some text\n}", {"b": 2}, '{\n  "b": 2,\n  a: some text\n}'),
    ("a: x\nb: 1.0\n", {"a": "y z"}, 'a: "y z"\nb: 1.0\n'),
    ("a: x\nb: 1.0\n", {"c": 2}, '{\n"c": 2,\n"a": "x",\n"b": 1.0\n}\n'),
]


@pytest.mark.parametrize(
    ("name", "before", "edits", "after"),
    [*(("c.Yml", *case) for case in YAML), *(("c.JSON", *case) for case in JSON)],
)
def test_only_the_changed_values_differ(edit, name, before, edits, after):
    assert edit(before, edits, name) == after
    if "\n" in before:
        windows = edit("\ufeff" + before.replace("\n", "\r\n"), edits, name)
        assert windows == "\ufeff" + after.replace("\n", "\r\n")


@pytest.mark.parametrize(
    "value",
    [
        *[
            "no",
            "16",
            "1e-4",
            "null",
            "",
            "1:30",
            "a: b #c",
            "it's",
            'a"\\',
            "a\nb",
            "é\u2028😀",
            "./a",
        ],
        *[1e-5, 1e22, 0.5, 1.0, -3, True, None],
    ],
)
def test_every_parser_reads_a_new_value_as_it_was_meant(edit, value):
    edits = dict.fromkeys("abcd", value)
    text = edit("a: 1\nb: 'x'\nc: \"x\"\n", edits)
    as_json = edit('{"a": 1, "b": "x"}', edits, "c.json")
    omega = OmegaConf.to_container(OmegaConf.create(text))
    for found in (yaml.safe_load(text), omega, json.loads(as_json)):
        assert repr(sorted(found.items())) == repr(sorted(edits.items()))


@pytest.mark.parametrize("key", ["a.b", "c", "d", "d.e.f"])
def test_an_edit_that_does_not_fit_is_refused(edit, key):
    with pytest.raises(CannotApply, match=r"c\.yaml: [a-e.]+ (holds|is not)"):
        edit("a: 1\nc: [1]\nd: {e: 1}\n", {key: 2})


def test_a_copy_that_would_mean_something_else_is_refused(edit, monkeypatch):
    monkeypatch.setattr(yaml_files, "dumps", lambda *_: ["a: &n 1\nb: *n", "a: &n 2\nb: *n"])
    with pytest.raises(CannotApply, match="cannot be edited safely"):
        edit("a: &n 1\nb: *n", {"a": 2})


def random_yaml(rng, anchors, depth=0):
    """The lines of a block mapping, thick with anchors, aliases and merge keys."""
    lines = []
    mappings = [name for name, is_mapping in anchors if is_mapping]
    if mappings and rng.random() < 0.5:
        sources = [f"*{name}" for name in rng.choices(mappings, k=2)]
        lines.append("<<: " + rng.choice([sources[0], f"[{', '.join(sources)}]"]))
    for key in rng.sample("abcd", rng.randint(1, 4)):
        name, roll = f"n{rng.getrandbits(40)}", rng.random()
        if anchors and roll < 0.3:
            lines.append(f"{key}: " + rng.choice(["*{}", "[*{}]"]).format(rng.choice(anchors)[0]))
        elif depth < 2 and roll < 0.7:
            inner = random_yaml(rng, anchors, depth + 1)
            lines += [f"{key}: &{name}  # note", *(f"  {line}" for line in inner)]
            anchors.append((name, True))
        else:
            lines.append(f"{key}: &{name} " + rng.choice(["1", "é, x", "'q'", "", "${a}", "1:30"]))
            anchors.append((name, False))
    return lines


def random_edits(rng, data):
    """Make a few edits to `data`, and return them."""
    edits = {}
    for _ in range(3):
        keys, holder = [rng.choice("abcde")], data
        while isinstance(holder.get(keys[-1]), dict):
            holder = holder[keys[-1]]
            keys.append(rng.choice("abcde"))
        if not isinstance(holder.get(keys[-1]), list):
            holder[keys[-1]] = edits[".".join(keys)] = rng.choice([2, "no", False, None])
    return edits


def test_an_edit_never_reaches_another_key(edit):
    rng = random.Random(0)
    for _ in range(100):
        text = "\n".join(random_yaml(rng, []))
        data = json.loads(json.dumps(yaml.safe_load(text)))
        as_json, as_hjson = json.dumps(data, indent=rng.choice([None, 2])), hjson.dumps(data)
        edits = random_edits(rng, data)
        copy = edit(text, edits)
        assert yaml.safe_load(copy) == data, text
        assert json.loads(edit(as_json, edits, "c.json")) == data
        assert json.loads(json.dumps(hjson.loads(edit(as_hjson, edits, "c.json")))) == data
