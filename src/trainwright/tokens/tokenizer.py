"""Load a tokenizer by any of the names that users and their configs have for one."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING, Any, cast

from trainwright.config.schema import NEOX_TYPES, Config
from trainwright.findings.errors import missing_file, require_extra
from trainwright.storage.errors import invalid
from trainwright.storage.hub import fetching
from trainwright.storage.location import Location, expanded, local_path

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase


BYTES = "bytes"
END_OF_TEXT = "<|endoftext|>"
HUB_SECRETS = ("token", "use_auth_token", "proxies")
_NEOX_FILES = ("vocab_file", "merge_file")
_JINJA = re.compile(r"\{[{%]")
_GPT2 = "openai-community/gpt2"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)(?<!\.model)")


def load_tokenizer(name_or_path: Location, **kwargs: Any) -> PreTrainedTokenizerBase:
    """`bytes`, a hub name, a folder, a `tokenizer.json` or a SentencePiece `.model`.

    Or one of `NEOX_TYPES`, with `vocab_file` and `merge_file` as GPT-NeoX reads them. Other
    keywords go to transformers. A `chat_template` is a template, or the file that holds one.
    """
    require_extra("prepare", "a tokenizer", "tokenizers", "transformers")
    name = _local(name_or_path, "the tokenizer")
    with fetching(
        name,
        "the tokenizer",
        built_in=(BYTES, *NEOX_TYPES),
        to_trust='give it the argument {"trust_remote_code": true}',
        to_mend="check its files and arguments; a vocab.json needs GPT2BPETokenizer and its merges",
    ):
        if (template := kwargs.get("chat_template")) is not None:
            kwargs["chat_template"] = _templates(template)
        tokenizer = _load(name, _with_hub_token(kwargs))
    for option in HUB_SECRETS:  # Or `save_pretrained` writes them.
        tokenizer.init_kwargs.pop(option, None)
    return tokenizer


def _load(name: str, kwargs: dict[str, Any]) -> PreTrainedTokenizerBase:
    if name in NEOX_TYPES:
        files = {key: _local(file, key) for key in _NEOX_FILES if (file := kwargs.get(key))}
        return _neox(name, **{**kwargs, **files})
    if name == BYTES:
        return _wrapped(byte_tokenizer(), kwargs)
    if os.path.isfile(name):
        return _from_file(name, kwargs)
    return _pretrained(name, kwargs)


def _local(location: Location, what: str) -> str:
    """As it was typed, since `./gpt2` is a folder where `gpt2` may be on the hub."""
    local_path(location, what)
    return expanded(location)


def _with_hub_token(kwargs: dict[str, Any]) -> dict[str, Any]:
    """transformers would add the value of its old `use_auth_token` to the vocabulary."""
    token = kwargs.pop("use_auth_token", None)
    return {"token": token, **kwargs} if token else kwargs


def _templates(given: Any) -> Any:
    """One template, or several by name. Text with no Jinja in it names a file."""
    if isinstance(given, list | tuple):
        given = {entry["name"]: entry["template"] for entry in given}
    if isinstance(given, Mapping):
        return {name: _templates(template) for name, template in given.items()}
    if _JINJA.search(given := str(given)):
        return given
    text = _read_text(path := _local(given, "chat_template"), "the chat template's file")
    if path.endswith(".json"):  # A tokenizer_config.json, or a processor's chat_template.json.
        text = json.loads(text).get("chat_template") or ""
    if isinstance(text, str) and not _JINJA.search(text):
        raise invalid(f"{path} holds no chat template", "name a file with a Jinja template in it")
    return _templates(text)


def hide_torch() -> None:
    """Spare a process that will never train the seconds and the memory of importing torch.

    transformers imports it wherever it is installed, even to load a tokenizer.
    """
    sys.meta_path[:] = [_TorchlessFinder if f is PathFinder else f for f in sys.meta_path]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


class _TorchlessFinder(PathFinder):
    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


def byte_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 is `<|endoftext|>`."""
    return _byte_level([*_byte_symbols(), END_OF_TEXT])


def _neox(
    kind: str, vocab_file: str | None = None, merge_file: str | None = None, **kwargs: Any
) -> PreTrainedTokenizerBase:
    if kind == "CharLevelTokenizer":
        unused = [f"<|unused_{number}|>" for number in range(256, 512)]
        return _wrapped(_byte_level([END_OF_TEXT, *_byte_symbols()[1:], *unused]), kwargs)
    if kind == "HFGPT2Tokenizer":
        return _pretrained(vocab_file or _GPT2, {"pad_token": "<|padding|>", **kwargs})
    if kind == "TiktokenTokenizer":
        if vocab_file not in ("gpt2", "r50k_base"):
            raise invalid(
                f"the tiktoken encoding {vocab_file} is not a Hugging Face tokenizer",
                "name a hub tokenizer with the same vocabulary, or a tokenizer.json of it",
            )
        return _pretrained(_GPT2, kwargs)
    if kind == "GPT2BPETokenizer":
        # To GPT-NeoX, an <|endoftext|> inside a document is ordinary text.
        return _gpt2(vocab_file, merge_file, {"split_special_tokens": True, **kwargs})
    if vocab_file is None:
        raise invalid(f"{kind} needs a vocabulary file", "give it as --vocab-file or vocab_file")
    return _from_file(vocab_file, kwargs)


def _gpt2(
    vocab_file: str | None, merge_file: str | None, kwargs: dict[str, Any]
) -> PreTrainedTokenizerBase:
    if vocab_file is None and merge_file is None:
        return _pretrained(_GPT2, kwargs)
    if vocab_file is None or merge_file is None:
        raise invalid(
            "GPT2BPETokenizer needs both a vocabulary file and a merge file",
            "give both, or neither for GPT-2's own",
        )
    from tokenizers.models import BPE

    lines = [
        line for line in _read_text(merge_file).splitlines() if not line.startswith("#version")
    ]
    pairs = [(left, right) for left, right in filter(None, map(str.split, lines))]
    return _wrapped(_with_byte_symbols(BPE(json.loads(_read_text(vocab_file)), pairs)), kwargs)


def _from_file(path: str, kwargs: dict[str, Any]) -> PreTrainedTokenizerBase:
    from tokenizers import Tokenizer

    if not path.endswith(".model"):
        return _wrapped(Tokenizer.from_str(_read_text(path)), kwargs)
    if not os.path.isfile(path):
        raise missing_file(path, "the tokenizer file")
    require_extra("prepare", "a SentencePiece model", "sentencepiece")
    backend_class = _backend_class()
    arguments = backend_class.convert_to_native_format(vocab_file=path, **kwargs)
    tokenizer = backend_class(**arguments)
    _match_sentencepiece(tokenizer.backend_tokenizer, path)
    return cast("PreTrainedTokenizerBase", tokenizer)


def _match_sentencepiece(backend: Tokenizer, path: str) -> None:
    """transformers 5.20 drops a model's rules for spaces, and 5.0 misreads its pieces too."""
    from sentencepiece import SentencePieceProcessor
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from tokenizers import Regex, decoders, normalizers

    model = SentencePieceProcessor(model_file=path)

    def agrees() -> bool:
        probe = "The value of an  expression is the statement that follows."
        return bool(backend.encode(probe, add_special_tokens=False).ids == model.encode(probe))

    if agrees():
        return
    spec = ModelProto.FromString(model.serialized_model_proto()).normalizer_spec
    steps: list[normalizers.Normalizer] = []
    undoing = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
        undoing.append(decoders.Strip(" ", 1))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer, backend.decoder = None, decoders.Sequence(undoing)
    if not agrees():
        raise invalid(
            f"this version of transformers reads {path} with other ids than SentencePiece gives",
            "upgrade transformers, or name the model's tokenizer.json",
        )


def _pretrained(name: str, kwargs: dict[str, Any]) -> PreTrainedTokenizerBase:
    if os.path.isdir(name):
        files = set(os.listdir(name))
        if "tokenizer.json" in files and not files & {"tokenizer_config.json", "config.json"}:
            return _from_file(os.path.join(name, "tokenizer.json"), kwargs)
        if not any(re.search("token|vocab|piece|tekken", file) for file in files):
            raise invalid(
                f"the folder {name} holds no tokenizer",
                "name the folder with tokenizer.json, a tokenizer on the hub, or `bytes`",
            )
    elif not _HUB_NAME.fullmatch(name):
        raise missing_file(name, "the tokenizer")
    from transformers import AutoTokenizer

    # Left unset, transformers would stop and ask whether to run the repository's code.
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
        name, **{"trust_remote_code": False, **kwargs}
    )
    return tokenizer


def _wrapped(backend: Tokenizer, kwargs: dict[str, Any]) -> PreTrainedTokenizerBase:
    end = next((token for token in _USUAL_ENDS if backend.token_to_id(token) is not None), None)
    pad = end if backend.token_to_id("<|padding|>") is None else "<|padding|>"
    defaults = {"eos_token": end, "pad_token": pad, "post_processor": backend.post_processor}
    tokenizer = _backend_class()(tokenizer_object=backend, **{**defaults, **kwargs})
    return cast("PreTrainedTokenizerBase", tokenizer)


def _backend_class() -> Any:
    """It has no annotations."""
    from transformers import TokenizersBackend

    return TokenizersBackend


def _byte_symbols() -> list[str]:
    """Byte-level BPE spells a visible byte as itself, and the others from U+0100 on, in order."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


def _byte_level(symbols: list[str]) -> Tokenizer:
    from tokenizers.models import BPE

    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    tokenizer = _with_byte_symbols(BPE(vocabulary, [], unk_token=END_OF_TEXT))
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def _with_byte_symbols(model: Any) -> Tokenizer:
    from tokenizers import Tokenizer, decoders, pre_tokenizers

    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _read_text(path: str, what: str = "the tokenizer file") -> str:
    if not os.path.exists(path):
        raise missing_file(path, what)
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError:
        raise invalid(f"{what} {path} is not UTF-8 text", "save it as UTF-8") from None


def open_tokenizer(config: Config) -> PreTrainedTokenizerBase | None:
    """None where a model built from settings trains on tokens, with no tokenizer named."""
    wanted, model = config.tokenizer, config.model
    options = {"trust_remote_code": True} if model.trust_remote_code else {}
    if wanted.name:
        return load_tokenizer(wanted.name, **{**options, **wanted.options})
    if model.name:
        return load_tokenizer(
            model.name, **{**options, "revision": model.revision, **wanted.options}
        )
    return None
