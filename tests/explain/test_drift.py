"""Advice on a name that a release added, moved or removed, or that a file hides."""

import importlib
import re
from importlib import metadata

import pytest

from trainwright.explain import explain, releases

UNEXPECTED = "got an unexpected keyword argument"
NO_ADAMW = "ImportError: cannot import name 'AdamW' from 'transformers'"
NO_ATTRIBUTE = "AttributeError: '{}' object has no attribute '{}'".format


def within(place, message, function="f"):
    file = place if place.startswith("/") else f"/venv/site-packages/{place}/core.py"
    return f'  File "{file}", line 7, in {function}\n    call()\n{message}'


def exact(log):
    fixes = explain(log).findings[0].fixes
    pins = (fix for fix in fixes if re.search(r"(has|came with|is) .*\d", fix.text))
    return next((fix for fix in pins if (fix.command or "").startswith("pip install '")), None)


@pytest.mark.parametrize(
    ("log", "wanted"),
    [
        (NO_ADAMW, "transformers<4.49.1"),
        (
            "ImportError: cannot import name 'LlamaTokenizer' from 'transformers'",
            "transformers>=4.28",
        ),
        ("ModuleNotFoundError: No module named 'torch._six'", "torch<1.14"),
        ("ModuleNotFoundError: No module named 'triton.ops'", "triton<3.2"),
        ("module 'torch.nn' has no attribute 'RMSNorm'", "torch>=2.4"),
        ("AttributeError: module 'PIL.Image' has no attribute 'ANTIALIAS'", "pillow<9.6"),
        (NO_ATTRIBUTE("Tensor", "tile"), "torch>=1.8"),
        (f"TypeError: SFTTrainer.__init__() {UNEXPECTED} 'max_seq_length'", "trl<0.13"),
        (f"TypeError: SFTConfig.__init__() {UNEXPECTED} 'eval_strategy'", "transformers>=4.41"),
        (
            f"TypeError: __init__() {UNEXPECTED} 'progress_bar_refresh_rate'",
            "pytorch-lightning<1.7",
        ),
        (
            within("transformers", "NameError: name 'init_empty_weights' is not defined"),
            "accelerate>=0.8",
        ),
        ("ValueError: It has model type `qwen3` but Transformers does not", "transformers>=4.51"),
        ("No module named 'lightning.pytorch.utilities.distributed'", "lightning<1.10"),
        ("KeyError: 'mistral'", "transformers>=4.34"),
    ],
)
def test_code_gets_a_release_that_has_its_name(log, wanted):
    assert exact(log).command == f"pip install '{wanted}'"


@pytest.mark.parametrize(
    ("message", "before"),
    [
        (f"TypeError: MyTrainer.compute_loss() {UNEXPECTED} 'num_items_in_batch'", "4.46.1"),
        (f"TypeError: compute_loss() {UNEXPECTED} 'num_items_in_batch'", "4.46.1"),
        (
            "TypeError: Trainer.training_step() takes 3 positional arguments but 4 were given",
            "4.46.1",
        ),
        (NO_ATTRIBUTE("Config", "get_text_config"), "4.45"),
        ("ValueError: 'aimv2' is already used by a Transformers config", "4.54"),
    ],
)
def test_code_that_lacks_what_a_library_now_asks_for_gets_an_earlier_one(message, before):
    assert exact(within("transformers", message)).command == f"pip install 'transformers<{before}'"


def test_a_call_from_before_an_argument_was_required():
    message = (
        "LlamaRotaryEmbedding.forward() missing 1 required positional argument: 'position_ids'"
    )
    finding = explain(within("/app/patch.py", f"TypeError: {message}")).findings[0]
    assert finding.cause == "version-mismatch"
    assert finding.fixes[0].command == "pip install 'transformers<4.38'"


@pytest.mark.parametrize(
    "log",
    [
        f"TypeError: forward() {UNEXPECTED} 'position_ids'",
        f"TypeError: GRPOTrainer.__init__() {UNEXPECTED} 'tokenizer'",
        NO_ATTRIBUTE("Config", "max_length"),
        within("/app/train.py", NO_ATTRIBUTE("RunConfig", "max_length")),
        within("deepspeed", NO_ATTRIBUTE("DeepSpeedZeroOptimizer", "ipg_index")),
        within("/app/train.py", "KeyError: 'mistral'"),
        within("transformers", NO_ADAMW, "<module>"),
        f"transformers version: 4.40.2\n{NO_ADAMW}",
    ],
)
def test_no_release_is_named_where_the_name_is_unclear(log):
    assert exact(log) is None


def test_the_caller_the_stated_version_and_the_new_place_are_named():
    message = "ModuleNotFoundError: No module named 'transformers.modeling_bert'"
    text = exact("- Transformers version: 4.41.2\n" + within("peft", message, "<module>")).text
    assert "the log states 4.41.2" in text
    assert "`transformers.models.bert.modeling_bert`" in text
    assert "a newer peft" in text


@pytest.mark.parametrize(
    ("log", "own"),
    [
        (
            "ImportError: cannot import name 'load' from 'datasets' (/a/datasets/__init__.py)",
            "/a/datasets",
        ),
        (
            within(
                "/a/random.py",
                "AttributeError: module 'random' has no attribute 'x'",
            ),
            "/a/random.py",
        ),
        ("ModuleNotFoundError: No module named 'peft.utils'; 'peft' is not a package", "peft.py"),
        ("ImportError: cannot import name 'x' from 'random' (/usr/lib/python3.11/random.py)", None),
        ("ImportError: cannot import name 'x' from 'trl' (/src/trl/trl/__init__.py)", None),
    ],
)
def test_a_file_that_hides_a_package_is_named(log, own):
    named = re.match(r"rename your own (\S+):", explain(log).findings[0].fixes[0].text)
    assert (named and named[1]) == own


def test_a_table_agrees_with_the_release_that_is_installed():
    module = importlib.import_module("numpy.lib")
    found = releases.facts(r"numpy\.lib", r"[a-z]\w+")
    gone = [fact.name for fact in found if not fact.holds_in(metadata.version("numpy"))]
    assert len(gone) > 100
    assert [name for name in gone if hasattr(module, name)] == []


def test_the_tables_stay_small():
    assert sum(path.stat().st_size for path in releases.FOLDER.glob("*.txt")) < 10**6
