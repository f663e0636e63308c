import json
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from tests.prepare.support import END, PARAGRAPHS, small_bpe
from trainwright.findings import TrainwrightError
from trainwright.prepare import Recipe
from trainwright.prepare.encoder import make_encoder
from trainwright.tokens.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def byte_tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    load_tokenizer("bytes").save_pretrained(folder)
    return load_tokenizer("bytes"), load_tokenizer(folder)


@given(parts=st.lists(st.text(), min_size=1, max_size=3))
def test_bytes_is_the_same_built_in_saved_and_in_prepare(byte_tokenizers, parts):
    text = END.join(parts)
    expected = [number for part in parts for number in (*part.encode(), 256)][:-1]
    for tokenizer in byte_tokenizers:
        assert tokenizer(text)["input_ids"] == expected
        assert tokenizer.decode(expected) == text
        assert (len(tokenizer), tokenizer.eos_token_id) == (257, 256)
    (packed,) = make_encoder(Recipe(["a"], "o", tokenizer="bytes", concat_tokens=1)).encode([text])
    assert list(memoryview(packed).cast("i")) == expected


def test_a_file_its_folder_and_neoxs_name_give_one_tokenizer(bpe_file):
    for tokenizer in (
        load_tokenizer(bpe_file),
        load_tokenizer(Path(bpe_file).parent),
        load_tokenizer("HFTokenizer", vocab_file=bpe_file, merge_file="unused.txt"),
    ):
        assert tokenizer(PARAGRAPHS[0])["input_ids"] == small_bpe().encode(PARAGRAPHS[0]).ids
        assert tokenizer.eos_token == END


def test_neoxs_characters_have_512_ids():
    tokenizer = load_tokenizer("CharLevelTokenizer")
    assert (len(tokenizer), tokenizer.eos_token_id) == (512, 0)
    assert tokenizer("aé\0")["input_ids"] == [97, 195, 169, 0]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_gives_its_own_ids(kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PARAGRAPHS[:200]),
        model_prefix="spm",
        model_type=kind,
        vocab_size=200,
        num_threads=1,
        minloglevel=2,
    )
    text = "The value of an\nexpression  is assigned."
    tokenizer = load_tokenizer("SPMTokenizer", vocab_file="spm.model")
    assert tokenizer(text)["input_ids"] == sentencepiece.SentencePieceProcessor("spm.model").encode(
        text
    )
    assert tokenizer.decode(tokenizer("The value")["input_ids"]) == "The value"
    assert tokenizer.eos_token_id == 2


def test_a_template_is_read_from_the_file_that_is_named():
    template = "{% for m in messages %}é{{ m.content }}\n{% endfor %}"
    Path("tools.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    Path("chat_template.json").write_text(json.dumps({"chat_template": template}))
    for option in (template, "tools.jinja", "chat_template.json", {"default": "tools.jinja"}):
        tokenizer = load_tokenizer("bytes", chat_template=option)
        messages = [{"role": "user", "content": "hi"}]
        assert tokenizer.apply_chat_template(messages, tokenize=False) == "éhi\n"


@pytest.mark.parametrize("option", ["token", "use_auth_token"])
def test_a_hub_token_is_not_saved_with_the_tokenizer(option):
    load_tokenizer("bytes").save_pretrained("plain")
    for name in ("bytes", "plain"):
        tokenizer = load_tokenizer(name, **{option: "planted-secret"})
        tokenizer.save_pretrained("saved")
        assert len(tokenizer) == 257
        assert not any("planted" in path.read_text() for path in Path("saved").iterdir())


@pytest.mark.parametrize(
    ("name", "kwargs", "complaint"),
    [
        ("./absent", {}, "./absent does not exist"),
        (".", {}, "holds no tokenizer"),
        ("words.json", {}, "cannot load the tokenizer words.json"),
        ("HFTokenizer", {}, "needs a vocabulary file"),
        ("HFTokenizer", {"vocab_file": "word.json"}, "did you mean words.json"),
        ("GPT2BPETokenizer", {"vocab_file": "words.json"}, "needs both"),
        ("bytes", {"chat_template": "tools.jinja"}, "template's file tools.jinja does not exist"),
        ("bytes", {"chat_template": "words.json"}, "words.json holds no chat template"),
        ("s3://bucket/tokenizer.json", {}, "is a URL"),
        ("HFTokenizer", {"vocab_file": "s3://bucket/tokenizer.json"}, "is a URL"),
        ("TiktokenTokenizer", {"vocab_file": "cl100k_base"}, "not a Hugging Face tokenizer"),
    ],
)
def test_a_wrong_tokenizer_is_named(name, kwargs, complaint):
    Path("words.json").write_text('{"a": 0}')
    with pytest.raises(TrainwrightError, match=complaint):
        load_tokenizer(name, **kwargs)
