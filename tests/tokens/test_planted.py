import pytest

from tests.tokens.planted import LAYOUTS, Planter, astray, outcome
from tests.train.batches.support import CHAT_TEMPLATE, byte_tokenizer, make_config, write_jsonl


@pytest.mark.parametrize("template", [None, CHAT_TEMPLATE], ids=["none", "plain"])
def test_every_word_is_trained_context_or_accounted_for(tmp_path, template):
    planter = Planter(seed=0)
    records = [planter.record(layout) for layout in LAYOUTS * 6]
    config = make_config(write_jsonl(tmp_path / "d.jsonl", records))

    assert astray(planter.words, outcome(config, byte_tokenizer(template))) == {}
