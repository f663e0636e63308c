import pytest

from trainwright.config.documents import is_override, read_document, read_override
from trainwright.config.read import Unreadable, read_config
from trainwright.config.trees import merge
from trainwright.findings import TrainwrightError

TEXT = "name: café\noptimizer:\n  lr: 1e-4  # peak\n  betas: [0.9, 0.95]\n"
TREE = {"name": "café", "optimizer": {"lr": 1e-4, "betas": [0.9, 0.95]}}


@pytest.mark.parametrize(
    "raw",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n  ", "\n\t").replace(": ", ":\t").encode(),
        TEXT.replace("\n  ", "\n\xa0\xa0").encode(),
        f"```yaml\n{TEXT}```\n".encode(),
        TEXT.replace("\n  ", "\n\t", 1).encode(),
        f"---\n\n{TEXT}\n...\n".encode(),
        '{\n\t"name": "café",\n\t"optimizer": {"lr": 1E-4, "betas": [0.9, 0.95],},\n}'.encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, raw):
    (tmp_path / "run.yml").write_bytes(raw)
    assert read_document("run", str(tmp_path)).tree == TREE


def test_a_tab_within_a_string_is_kept(tmp_path):
    (tmp_path / "run.yml").write_text("code: |\n  def f():\n  \tpass\nask: 'Q:\twhy'\n")
    tree = read_document("run", str(tmp_path)).tree
    assert tree == {"code": "def f():\n\tpass\n", "ask": "Q:\twhy"}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "holds no settings"),
        ("- a\n- b\n", "holds no settings"),
        ("a: 1\nb: [1, 2\nc: 3\n", "run.yml:3 is not valid YAML"),
        ("a: \x00", "is not YAML"),
        ("a: !!python/name:os.getcwd ''", "run.yml:1 is not valid YAML"),
        ("a: &a [*a]", r"^\S+ \S+run.yml nests deeper"),
        ("a: " + "[" * 500 + "]" * 500, "nests deeper"),
        (LAUGHS, "over 100,000 values"),
        (f"a: &a {'x' * 2000}\nb: [{'*a,' * 600}]", "or 1 MiB"),
        ("a:\n  b:\n\t- c: 1\n      d: 2\n", "mixes them with tabs"),
        ("a: !!bool maybe", "is not YAML"),
        ("a: 1\nb:2\nc: 3\n", "(?s)run.yml:2 .*a space after the colon"),
        ("a:\n  b: [1]\n c: 2\n", "(?s)run.yml:3 .*indent it"),
        ('a: "C:\\data"', "single quotes"),
        ("a: 1\n---\na: 2\n", "one config in a file"),
        ("#" * (1 << 21), "is over 1 MiB"),
    ],
    ids=range(16),
)
def test_what_is_no_config_is_refused_with_the_reason(tmp_path, text, phrase):
    (tmp_path / "run.yml").write_text(text)
    with pytest.raises(TrainwrightError, match=phrase):
        read_document(str(tmp_path / "run.yml"))


def test_every_missing_file_is_named_with_its_neighbour(tmp_path):
    for name in ("local_setup.yml", "small.yml"):
        (tmp_path / name).write_text("seed: 1")
    with pytest.raises(Unreadable) as raised:
        read_config(["smal.yml", "local_configs.yml"], folder=str(tmp_path))
    first, second = (finding.summary for finding in raised.value.findings)
    assert first.endswith("did you mean small.yml?")
    assert second.endswith("did you mean local_setup.yml?")


@pytest.mark.parametrize(
    ("word", "tree"),
    [
        ("a.b=3", {"a": {"b": 3}}),
        ("lr=1e-4", {"lr": 1e-4}),
        ("x=null", {"x": None}),
        ("x=", {"x": None}),
        ("y=[1,2]", {"y": [1, 2]}),
        ("y={a: 1}", {"y": {"a": 1}}),
        ("y[0].z=a=b", {"y": {"0": {"z": "a=b"}}}),
        ("split=90,10,0", {"split": "90,10,0"}),
        ("name=2026-01-31", {"name": "2026-01-31"}),
        ("prompt=Q: why?", {"prompt": "Q: why?"}),
        ("prompt=Who is #1?", {"prompt": "Who is #1?"}),
        ("prompt=- one", {"prompt": "- one"}),
        ("style=plain\r", {"style": "plain"}),
        ("prompts=- one\n- two", {"prompts": ["one", "two"]}),
        ("name=!!str 7", {"name": "7"}),
        ("name='7'", {"name": "7"}),
        ("path=*.jsonl", {"path": "*.jsonl"}),
        ("folder={run_name}/saved", {"folder": "{run_name}/saved"}),
    ],
)
def test_an_override_is_yaml_or_else_text(word, tree):
    assert is_override(word)
    assert read_override(word).tree == tree


def test_a_file_with_an_equals_sign_is_not_an_override(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=3.yaml").touch()
    assert not is_override("lr=3.yaml")
    assert not is_override("sweep/lr=4.yaml")


def test_maps_merge_lists_are_replaced_and_indices_reach_into_them():
    base = {"a": {"x": 1}, "b": [1, 2], "c": [{"x": 1}]}
    change = {"a": {"y": 2}, "b": [3], "c": {"0": {"y": 2}}}
    assert merge(base, change) == {"a": {"x": 1, "y": 2}, "b": [3], "c": [{"x": 1, "y": 2}]}
