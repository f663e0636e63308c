"""From files and overrides, in any of the three formats, to one config and its account."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike, fspath
from typing import Literal

from trainwright.config import foundry, native, neox
from trainwright.config.codec import field_kinds
from trainwright.config.documents import Document, read_document, read_override
from trainwright.config.keys import KeyReport, Keys, Ledger
from trainwright.config.locations import Site, with_home_expanded
from trainwright.config.schema import Config
from trainwright.findings import Finding, TrainwrightError

Format = Literal["trainwright", "llm-foundry", "GPT-NeoX"]

# Top-level keys that only one format has.
_SIGNS: dict[Format, str] = {
    "trainwright": "model data batch duration schedule parallel evaluation checkpoints export"
    " version",
    "llm-foundry": "model train_loader eval_loader max_duration max_seq_len global_train_batch_size"
    " variables fsdp_config algorithms callbacks device_train_microbatch_size icl_tasks parameters",
    "GPT-NeoX": "num_layers hidden_size seq_length train_iters data_path train_data_paths save load"
    " vocab_file train_micro_batch_size_per_gpu zero_optimization pipe_parallel_size fp16"
    " global_num_gpus attention_config",
}
_FIXES_FOR_MISSING: dict[Format, str] = {
    "trainwright": "add what is missing; the shortest config is `model: ID` and `data: PATH`",
    "llm-foundry": "add what is missing: llm-foundry needs it too",
    "GPT-NeoX": "GPT-NeoX files are often fragments: name the others too, or add key=value",
}
_NOWHERE = Site()
_SHARED_SECTIONS = ("model", "tokenizer", "optimizer", "precision", "seed")
_SHARED_WITH_FOUNDRY = "name pretrained trust_remote_code lr betas eps weight_decay"


@dataclass(frozen=True)
class Reading:
    """With an error among `findings`, `config` only serves to look for further problems."""

    format: Format
    config: Config
    keys: KeyReport
    findings: tuple[Finding, ...]
    unsound: frozenset[str]  # The config's fields that hold stand-ins for bad or missing values.


class Unreadable(TrainwrightError):
    """Some of the files or overrides could not be read at all. `findings` has each."""

    def __init__(self, errors: Sequence[TrainwrightError]) -> None:
        super().__init__(str(errors[0]))
        self.finding = errors[0].finding
        self.findings = tuple(error.finding for error in errors)


def read_config(
    files: Sequence[str | PathLike[str]],
    overrides: Sequence[str] = (),
    *,
    folder: str | None = None,
    site: Site = _NOWHERE,
) -> Reading:
    """`folder` holds the files."""
    readers = [partial(read_document, fspath(file), folder) for file in files]
    documents, errors = [], []
    for read in (*readers, *(partial(read_override, word) for word in overrides)):
        try:
            documents.append(read())
        except TrainwrightError as error:
            errors.append(error)
    if errors:
        raise Unreadable(errors)
    return interpret(documents[: len(files)], documents[len(files) :], site)


def interpret(
    documents: Sequence[Document], overrides: Sequence[Document] = (), site: Site = _NOWHERE
) -> Reading:
    format = _recognise(documents)
    ledger = Ledger([*documents, *overrides])
    if format != "GPT-NeoX":  # There, the last of the two wins.
        for path in (path for document in documents for path in document.repeated):
            ledger.refuse(path, "is written twice", "keep one of the two")
    if format == "trainwright":
        tree, changes = native.combine([*documents, *overrides]), {}
        config = native.translate(Keys(ledger, tree))
    else:
        ours = [change for change in overrides if _is_ours(change, format, documents)]
        theirs = [change for change in overrides if change not in ours]
        if format == "GPT-NeoX":
            tree = neox.combine(documents, theirs, ledger)
            config = neox.translate(Keys(ledger, tree), site)
        else:
            tree = foundry.combine(documents, theirs, ledger)
            config = foundry.translate(Keys(ledger, tree), documents[0].name, site)
        changes = native.combine(ours)
        config = native.amend(config, changes, ledger)
    config = with_home_expanded(replace(config, out=site.out or config.out))
    keys = ledger.close(tree, changes)
    findings = ledger.findings(_FIXES_FOR_MISSING[format])
    return Reading(format, config, keys, findings, frozenset(ledger.unsound))


def _is_ours(override: Document, format: Format, documents: Sequence[Document]) -> bool:
    """Our own keys work on an imported config too, unless its format has one of that name."""
    section, *inner = next(iter(override.places))
    if section not in field_kinds(Config):
        return False
    if section == "callbacks":  # llm-foundry's are a map.
        return not isinstance(override.tree[section], dict | None)
    if section not in _SHARED_SECTIONS:
        return not any(section in document.tree for document in documents)
    if section == "seed" or not inner or inner[0] not in field_kinds(field_kinds(Config)[section]):
        return False
    return format == "GPT-NeoX" or inner[0] not in _SHARED_WITH_FOUNDRY.split()


def _recognise(documents: Sequence[Document]) -> Format:
    keys = (key for document in documents for key in document.tree)
    names = {key.replace("-", "_").partition(".")[0] for key in keys}
    votes = {format: len(names.intersection(signs.split())) for format, signs in _SIGNS.items()}
    if not any(votes.values()) and names.intersection(" ".join(neox.INERT.values()).split()):
        return "GPT-NeoX"
    return max(votes, key=lambda format: votes[format])
