"""Open what a config names, short of its weights, and note each problem instead of stopping."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainwright.checkpoints.state import saved_state
from trainwright.config import Config
from trainwright.config.schema import Data
from trainwright.findings import Finding, TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.storage.errors import invalid
from trainwright.tokens.tokenizer import BYTES, open_tokenizer
from trainwright.train.plan.memory import Sizer
from trainwright.train.plan.types import Description, Shape

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


# The one form of MPT that transformers' class computes. It takes the others without a word.
_STOCK_MPT = {"no_bias": True, "expansion_ratio": 4, "logit_scale": None}
_STOCK_MPT_ATTENTION = {"alibi": True, "alibi_bias_max": 8, "qk_ln": False, "prefix_lm": False}
_BOTH_UNREACHABLE = (["hub-access"] * 2, ["file-not-found"] * 2)

OFFLINE = {"HF_HUB_OFFLINE": "1"}

_PATIENCE = 5.0  # Seconds, unless HF_HUB_ETAG_TIMEOUT gives the hub more.
_NEED_NO_HUB = (BYTES, "CharLevelTokenizer", "json", "csv", "parquet", "text")


class Survey:
    """What could not be found out stays None. `unsound` fields of the config are not looked at."""

    def __init__(self, config: Config, unsound: frozenset[str]) -> None:
        self.problems: list[Finding] = []
        self.shape: Shape | None = None
        self.data: Description | None = None
        self._tokenizer: PreTrainedTokenizerBase | None = None
        self._lacks_tokenizer = True
        self._saved = saved[1] if config.out and (saved := saved_state(config.out)) else None
        if "model" not in unsound:
            config, unsound = self._find_model(config, unsound)
        self._name = config.model.name
        self.has_own_base = not config.model.weights  # It is not converted from a checkpoint.
        if "tokenizer" not in unsound and (config.tokenizer.name or "model" not in unsound):
            with self._noting_problems():
                self._tokenizer, self._lacks_tokenizer = open_tokenizer(config), False
        model = config.model
        is_sized = model.name or "vocab_size" in model.settings or not self._lacks_tokenizer
        if "model" not in unsound and is_sized:
            with self._noting_problems():
                self.shape = _read_shape(config, self._tokenizer)
        causes = [problem.cause for problem in self.problems]
        if config.tokenizer.name in (None, model.name) and causes in _BOTH_UNREACHABLE:
            del self.problems[0]  # One name, so one error: the model's.
        if "data" not in unsound:
            with self._noting_problems():
                self._read_data(config)
        if config.callbacks or config.objective.is_users:
            self._find_extensions(config)
        if config.evaluation.icl_tasks and not self._lacks_tokenizer:
            from trainwright.train.benchmarks import Benchmarks

            with self._noting_problems():
                Benchmarks(config, self._tokenizer)

    def seq_len(self, config: Config) -> int | None:
        return config.data.seq_len or (self.data.seq_len if self.data else None)

    def sizer(self, config: Config) -> Sizer | None:
        """Where the data is out of reach, every sequence counts as full."""
        data, ratio = self.data, config.data.packing_ratio
        length = data.longest if data else config.data.seq_len
        if self.shape is None or not length:
            return None
        is_uneven = data.is_uneven if data else config.data.task in ("finetune", "preference")
        packed = (data and ratio != 1 and data.pace.samples_per_step) or config.batch.size
        packed /= config.batch.size
        seq_len = self.seq_len(config)
        return Sizer(self.shape, self._tokenizer, seq_len, length, packed, is_uneven, self._name)

    def _find_model(self, config: Config, unsound: frozenset[str]) -> tuple[Config, frozenset[str]]:
        """A checkpoint gives its config and its tokenizer. The ranks convert its weights."""
        from trainwright.models.pretrained import with_local_model
        from trainwright.models.quantize import require_quantizable

        named = replace(config, model=replace(config.model, weights=None))
        local = None
        with self._noting_problems():
            require_quantizable(config)
            local = with_local_model(named, with_weights=False)
            if config.model.weights and not self._saved:
                with_local_model(config, with_weights=False)
        return local or config, unsound if local else unsound | {"model"}

    def _find_extensions(self, config: Config) -> None:
        from trainwright.train.extensions import Callback, constructor
        from trainwright.train.objective import Objective

        for named in config.callbacks:
            with self._noting_problems():
                constructor(named, Callback, config)
        if config.objective.is_users:
            with self._noting_problems():
                constructor(config.objective, Objective, config)

    def _read_data(self, config: Config) -> None:
        if not config.data.train:
            fix = "name the file with the data paths too, or add data_path=PREFIX"
            raise TrainwrightError("the config names no data", cause="file-not-found", fix=fix)
        try:
            self.data = self._describe(config)
        except TrainwrightError as error:
            self._note_data_problem(error, config)

    def _describe(self, config: Config) -> Description:
        from trainwright.train.plan.description import describe

        shape = self.shape
        description = describe(
            config, self._tokenizer, shape.vocabulary if shape else None, self._saved
        )
        most = shape.positions if shape else None
        if config.data.seq_len is None and most and description.seq_len > most:
            return self._describe(replace(config, data=replace(config.data, seq_len=most)))
        return description

    def _note_data_problem(self, error: TrainwrightError, config: Config) -> None:
        from trainwright.tokens.encode import NoTokenizerError

        if self._lacks_tokenizer and isinstance(error, NoTokenizerError):
            return  # It follows from a problem that is already noted.
        self._note(error)
        sources = (*config.data.train, *config.data.eval)
        for source in sources if error.finding.cause == "file-not-found" else ():
            alone = Data(train=(source,), task=config.data.task, holdout=0)
            try:  # Opening stops at the first missing dataset, and there may be more.
                self._describe(replace(config, data=alone))
            except TrainwrightError as another:
                if another.finding.cause == "file-not-found":
                    self._note(another)

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except TrainwrightError as error:
            self._note(error)
        except OSError as error:
            self._note(from_os_error(error))

    def _note(self, error: TrainwrightError) -> None:
        if error.finding not in self.problems:
            self.problems.append(error.finding)


def _read_shape(config: Config, tokenizer: PreTrainedTokenizerBase | None) -> Shape:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from trainwright.models import count_parameters, model_config

    architecture = model_config(config, tokenizer)
    kind, text = architecture.model_type, architecture.get_text_config()
    if kind == "mpt" and not config.model.trust_remote_code:
        _require_stock_mpt(architecture)
    parameters, trainable, quantizable = count_parameters(config, tokenizer)
    return Shape(
        architecture=MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind, kind),
        parameters=parameters,
        trainable=trainable,
        quantizable=quantizable,
        layers=getattr(text, "num_hidden_layers", 0),
        width=getattr(text, "hidden_size", 0),
        vocabulary=max(text.vocab_size, len(tokenizer or ())),
        positions=getattr(text, "max_position_embeddings", getattr(text, "max_seq_len", None)),
        has_position_table=not getattr(text, "rope_parameters", None),
    )


def _require_stock_mpt(architecture: Any) -> None:
    for section, stock in (
        (architecture, _STOCK_MPT),
        (architecture.attn_config, _STOCK_MPT_ATTENTION),
    ):
        for name, value in stock.items():
            if getattr(section, name) != value:
                raise invalid(
                    f"this MPT has {name}={getattr(section, name)}, and transformers' own class "
                    f"would train it as if it were {value}",
                    "run the model's own code, if you trust it: model.trust_remote_code=true",
                )


def go_offline_unless_hub_answers(config: Config) -> bool:
    """True if it went offline, where whatever is cached still loads."""
    if not _may_need_hub(config):
        return False
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        return False
    patience = constants.HF_HUB_ETAG_TIMEOUT if "HF_HUB_ETAG_TIMEOUT" in os.environ else _PATIENCE
    session, answered = get_session(), threading.Event()

    def ask() -> None:
        with suppress(Exception):
            session.head(constants.ENDPOINT, timeout=patience, follow_redirects=False)
            answered.set()

    asking = threading.Thread(target=ask, daemon=True)  # No timeout covers a name's look-up.
    asking.start()
    asking.join(patience)
    if not answered.is_set():
        constants.HF_HUB_OFFLINE = True
        os.environ.update(OFFLINE)
    return not answered.is_set()


def _may_need_hub(config: Config) -> bool:
    sources = (*config.data.train, *config.data.eval)
    names = (
        config.model.name,
        config.model.weights,
        config.model.lora and config.model.lora.adapter,
        config.tokenizer.options.get("vocab_file") or config.tokenizer.name,
        *(source.path for source in sources if source.format in ("auto", "datasets")),
    )
    return any(name and name not in _NEED_NO_HUB and not _is_local(str(name)) for name in names)


def _is_local(name: str) -> bool:
    return os.path.exists(name) or os.path.isdir(os.path.dirname(name)) or name[0] in "./~"
