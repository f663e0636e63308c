"""llm-foundry's `train_loader` and `eval_loader`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from trainwright.config.keys import Keys
from trainwright.config.schema import (
    Boundary,
    Count,
    Data,
    NonNegative,
    Positive,
    Source,
    Whole,
)
from trainwright.storage.location import is_url
from trainwright.storage.sizes import parse_count

_TASKS = {"text": "pretrain", "finetuning": "finetune"}
_DEFAULT_SHUFFLE_SEED = 9176
_OWN_ORDER = "the order is our own, so it differs from streaming's as with another seed"


def read_data(root: Keys, seq_len: int, *, isolates: bool) -> Data:
    data = read_loader(root.section("train_loader"), seq_len)
    if data.seq_len not in (seq_len, None):
        lengths = f"train_loader.dataset.max_seq_len is {data.seq_len} and max_seq_len {seq_len}"
        fix = "set the variable that both refer to, such as variables.max_seq_len"
        root.ledger.say("warning", f"{lengths}; the loader's applies", fix)
    if isolates and data.task == "pretrain" and data.train:  # Examples are always kept apart.
        boundary = _read_boundary(root.section("train_loader").section("dataset"))
        data = replace(data, isolate_documents=boundary)
    held_out: list[Source] = []
    for loader in (*root.sections("eval_loader"), *root.sections("eval_loaders")):
        label = loader.take("label", str)
        other = read_loader(loader, seq_len)
        held_out += [replace(source, label=label) for source in other.train]
        if other.task != data.task:
            loader.refuse("name", "must be of the same kind as train_loader.name")
        loader.ignore("drop_last", "evaluation always takes every sample", even_if_used=True)
        loader.section("dataset").ignore(
            "shuffle shuffle_seed packing_ratio epoch_size max_seq_len target_prompts"
            " target_responses eos_token_id bos_token_id",
            "evaluation takes its samples in order, and treats them as training does",
            even_if_used=True,
        )
    return replace(data, eval=tuple(held_out), epoch_batches=take_subset(root, "train", 1))


def take_subset(keys: Keys, of: str, batch_size: int) -> int | None:
    """The samples in so many batches. None means all."""
    return max(keys.take(f"{of}_subset_num_batches", int, -1), 0) * batch_size or None


def _read_boundary(keys: Keys) -> Boundary:
    after, before = keys.take("eos_token_id", Whole), keys.take("bos_token_id", Whole)
    if (after is None) == (before is None):
        reason = "attn_uses_sequence_id finds the documents by exactly one of this and bos_token_id"
        keys.refuse("eos_token_id", reason, "give the id of the token that the data has")
    return Boundary(after=after, before=before)


def read_loader(loader: Keys, seq_len: int) -> Data:
    loader.need("name", str, "")
    task = loader.choose("name", _TASKS, "text", "loader")
    loader.ignore(
        "num_workers pin_memory prefetch_factor persistent_workers timeout",
        "batches are prefetched on a thread, without worker processes",
    )
    keys = loader.section("dataset")
    if loader.is_refused("name"):
        for section in (keys, loader):
            section.abandon("belongs to a loader that is not supported")
        return Data(train=())
    _ignore_streaming_options(keys)
    data = Data(
        train=_read_sources(keys, task),
        holdout=0,
        task=task,
        seq_len=keys.take("max_seq_len", Count, seq_len),
        shuffle=keys.take("shuffle", bool, False),
        seed=keys.take("shuffle_seed", Whole, _DEFAULT_SHUFFLE_SEED),
        drop_last=loader.take("drop_last", bool, True),
        epoch_size=_take_count(keys, "epoch_size"),
        cache_limit=keys.take("cache_limit", int | str),
        token_dtype=keys.take("token_encoding_type", str),
        overlong="cut",
    )
    if data.shuffle:
        keys.ledger.say("note", f"samples are shuffled, but {_OWN_ORDER}")
    return _with_finetuning(keys, data) if task == "finetune" else replace(data, mask_pad_loss=True)


def _ignore_streaming_options(keys: Keys) -> None:
    keys.ignore(
        "shuffle_algo shuffle_block_size num_canonical_nodes partition_algo sampling_granularity"
        " batch_size",
        _OWN_ORDER,
    )
    keys.ignore(
        "predownload download_retry download_timeout validate_hash keep_zip keep_raw",
        "it only tunes how shards are fetched",
    )
    keys.ignore("tokenizer_name", "llm-foundry reads the `tokenizer` section instead")
    keys.ignore(
        "eos_token_id bos_token_id", "only MPT's attn_uses_sequence_id acts on document boundaries"
    )
    keys.unsupported("sampling_method", "the same draw in every epoch", "balanced")
    keys.unsupported("batching_method", "batches made stream by stream", "random")
    keys.unsupported("replication seq_parallel_replication", "sequence parallelism", 1)
    keys.unsupported("allow_unsafe_types", "pickled columns")
    keys.unsupported("mlm_probability", "masked language modelling")
    keys.unsupported("stream_name stream_config", "a stream class of its own", "stream")


def _with_finetuning(keys: Keys, data: Data) -> Data:
    keys.ignore("allow_pad_trimming pad_to_longest", "batches are packed, and hold no padding")
    keys.ignore("max_leftover_bins_to_keep auto_packing_replication", "packing leaves nothing over")
    keys.ignore("safe_load", "a dataset's own code is never run")
    keys.unsupported("separator_text", "a separator between prompt and response", "")
    if not keys.take("decoder_only_format", bool, True):
        keys.refuse("decoder_only_format", "false is for encoder-decoder models, such as T5")
    ratio = keys.take("packing_ratio", Positive | Literal["auto"], 1.0)
    if ratio != 1:
        keys.ledger.say(
            "note",
            "packing_ratio multiplies the examples in a step, as in llm-foundry; "
            "unlike there, they cannot attend to one another",
        )
    return replace(
        data,
        train_on_prompts=_read_target_prompts(keys),
        train_on_responses=keys.choose("target_responses", ("last", "all"), "last", "target"),
        prompt_style="plain",
        packing_ratio=ratio,
    )


def _read_target_prompts(keys: Keys) -> bool | int:
    if longer := re.fullmatch(r"length>=(\d+)", keys.take("target_prompts", str, "")):
        return int(longer[1])
    return bool(keys.choose("target_prompts", {"none": False, "all": True}, "none", "target"))


def _read_sources(keys: Keys, task: str) -> tuple[Source, ...]:
    preprocess, name = None, None
    if task == "finetune":
        preprocess = keys.take("preprocessing_fn", str | Mapping[str, str])
        name = keys.take("hf_name", str)
    streams = keys.section("streams")
    if name or streams.tree:
        keys.unsupported("local remote", "a second source of data")
    if name:
        if streams.tree:
            keys.refuse("streams", "cannot be given together with hf_name")
        source = Source(
            path=name,
            format="files" if is_url(name) or os.path.isfile(name) else "datasets",
            split=keys.need("split", str, "train"),
            options=keys.take("hf_kwargs", Mapping[str, Any], {}),
            preprocess=preprocess,
        )
        return (source,)
    keys.ignore("hf_kwargs", "there is no hf_name")
    sections = [streams.section(stream) for stream in streams.tree] or [keys]
    split = keys.take("split", str)
    return tuple(_read_stream(section, split, preprocess) for section in sections)


def _read_stream(keys: Keys, split: str | None, preprocess: Any) -> Source:
    _ignore_streaming_options(keys)
    remote = keys.take("remote", str)
    return Source(
        path=keys.take("local", str) if remote else keys.need("local", str, None),
        format="mds",
        remote=remote,
        split=keys.take("split", str, split),
        weight=keys.take("proportion", NonNegative),
        repeat=keys.take("repeat", NonNegative),
        choose=_take_count(keys, "choose"),
        preprocess=preprocess,
    )


def _take_count(keys: Keys, name: str) -> int | None:
    """Streaming also reads `100k` and `2m`."""
    if (text := keys.take(name, str)) is None:
        return None
    try:
        return parse_count(name, text)
    except ValueError:
        keys.refuse(name, f"must be a count such as 5000 or 100k, not {text}")
        return None
