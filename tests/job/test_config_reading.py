import pytest

from mendrun.errors import UsageError
from mendrun.job.configs.files import read_config


@pytest.fixture
def read(tmp_path):
    def read(text, name="c.yaml"):
        (tmp_path / name).write_bytes(text.encode())
        return read_config(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("yes", True), ("Off", False), ("'no'", "no"), ("~", None), ("", None)],
        *[("16", 16), ('"16"', "16"), ("1_000", 1000), ("1e-4", 1e-4), ("5.0e-3", 5e-3)],
        *[("auto", "auto"), ("${a.b}", "${a.b}"), ("???", "???"), ("2024-01-02", "2024-01-02")],
        *[("!ref <seed>", "<seed>"), ("!!str 1", "1"), ("!!float 1e-4", 1e-4), ("=", "=")],
    ],
)
def test_yaml_scalars(read, text, value):
    found = read(f"on: {text}\n")[("on",)]
    assert (found, type(found)) == (value, type(value))


def test_merge_keys_are_resolved_and_lists_skipped(read):
    text = (
        "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc: !new:C\n  <<: [*a, *b]\n  y: 3\n  l: [{q: 1}]"
    )
    found = {keys[1]: value for keys, value in read(text).items() if keys[0] == "c"}
    assert found == {"x": 1, "y": 3, "z": 2}


@pytest.mark.parametrize(
    "text",
    [
        '{"fp16": {"enabled": "auto", "scale": 1.0}, "lr": 1e-4, "betas": [0.9, Infinity]}',
        '\ufeff{\r\n\t"fp16": {"enabled": "auto", "scale": 1.0,}, // é\r\n\t"lr": 1e-4,\r\n}',
        "# no braces\nfp16: {\n  enabled: auto\n  /* x */ scale: 1.0\n}\nlr: 1e-4",
    ],
)
def test_json_and_hjson(read, text):
    found = read(text, "ds.json")
    assert found == {("fp16", "enabled"): "auto", ("fp16", "scale"): 1.0, ("lr",): 1e-4}
    assert isinstance(found["fp16", "scale"], float)


@pytest.mark.parametrize(("text", "name"), [("", "c.yaml"), ("- a", "c.yaml"), ("[1]", "c.json")])
def test_a_file_with_no_mapping_has_no_values(read, text, name):
    assert read(text, name) == {}


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("a: 1\nb: 2\na: 3", "c.yaml", "c.yaml:3: duplicate key 'a', also on line 1"),
        ('{\n"a": 1,\n"a": 2}', "c.json", "c.json:3: duplicate key 'a'"),
        ("a: 1\n b: 2", "c.yaml", "c.yaml:2: invalid YAML"),
        ('{\n"a": 1,\n"b" 2}', "c.json", "c.json:3: invalid JSON"),
        ('{\n"a": {\n"b": 2', "c.json", "c.json:3: invalid JSON"),
        ('{"a": 1}\n}', "c.json", "c.json:2: invalid JSON"),
        ('{"a": 1 /* open', "c.json", "c.json:1: invalid JSON"),
        ("[" * 5000, "c.json", "c.json:1: nested deeper"),
        ("a: &a " + "[" * 30 + "]" * 30 + "\nb: " + "[" * 30 + "*a", "c.yaml", ":2: nested deeper"),
        (" " * 2**21, "c.json", "c.json: larger than"),
    ],
    ids=lambda text: text[:20],
)
def test_faults_name_their_line(read, text, name, message):
    with pytest.raises(UsageError) as caught:
        read(text, name)
    assert message in str(caught.value)
