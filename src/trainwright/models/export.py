"""Turn any weights into a folder that transformers loads."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from trainwright.checkpoints.find import Weights
from trainwright.checkpoints.folder import MANIFEST, find_damage, refuse_damaged
from trainwright.checkpoints.load import MODEL, load_weights, model_tensors, stored_shapes
from trainwright.checkpoints.pickles import Read, Stored, read_distributed
from trainwright.checkpoints.state import MODEL_FILES, RunState
from trainwright.checkpoints.stock import Tensors
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import wrong_usage
from trainwright.models.architecture import as_ids, head_of, skeleton
from trainwright.models.build import Built, load_mapped, require_same_base
from trainwright.models.convert import Options, convert, open_given, remove_secrets
from trainwright.models.destination import publishing, writing
from trainwright.models.init import allocate
from trainwright.models.lora import (
    TOKENS,
    add_rows,
    attach,
    frozen_vocabulary,
    merge_rows,
    save_adapter,
    take_generation_config,
)
from trainwright.models.shards import Conversion, require_space, rounded
from trainwright.storage.cache import room
from trainwright.storage.errors import invalid
from trainwright.storage.hub import fetching
from trainwright.storage.location import is_url
from trainwright.storage.remote import Remote
from trainwright.tokens.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from peft import PeftConfig


_ADAPTER = "adapter"
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
_TO_TRUST = "add --trust-remote-code"


#: In a generation config: `plain` or `alpaca`, for a model that was finetuned with no template.
WORDING = "prompt_wording"


def model_files(
    built: Built,
    tokenizer: PreTrainedTokenizerBase | None,
    stop_tokens: Sequence[int],
    wording: Callable[[str | None], str | None],
) -> dict[str, bytes]:
    """What a checkpoint has to hold, besides tensors, for `export` to need nothing else.

    `wording` gives the trained model's, from the one that it had.
    """
    files = _files(built.model, tokenizer, stop_tokens, built.revision, built.adapter)
    settings = json.loads(files[name := f"{MODEL_FILES}/generation_config.json"])
    if learned := wording(settings.pop(WORDING, None)):
        settings[WORDING] = learned
    return files | {name: json.dumps(settings, indent=2).encode()}


def _files(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    stop_tokens: Sequence[int],
    revision: str | None,
    adapter: PeftConfig | None = None,
) -> dict[str, bytes]:
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as name:
        folder = Path(name) / MODEL_FILES
        folder.mkdir()
        if model._auto_class:  # Remote code.
            custom_object_save(model, folder, config=model.config)  # type: ignore[arg-type]
        model.config.save_pretrained(folder)
        _generation_config(model, stop_tokens).to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        _add_processor(folder, model.config, model.name_or_path, revision)
        if adapter:
            adapter.save_pretrained(str(folder / _ADAPTER))
        files = filter(Path.is_file, folder.rglob("*"))
        return {str(path.relative_to(name)): path.read_bytes() for path in files}


def inherit_files(model: PreTrainedModel, checkpoint: Path) -> None:
    """What a model takes from its first weights, besides them: their dtype, and how they stop."""
    files = checkpoint / MODEL_FILES
    if dtype := json.loads((files / "config.json").read_bytes()).get("dtype"):
        model.config.dtype = getattr(torch, dtype)
    model.generation_config = GenerationConfig.from_pretrained(files)


def export(weights: Weights, out: str, options: Options) -> None:
    """`out` is a path or a URL, which may hold an earlier export of the same run."""
    with publishing(out, weights.location) as draft, on_this_machine(weights, options) as path:
        write_model(weights, path, draft, options)


@contextmanager
def on_this_machine(weights: Weights, options: Options) -> Iterator[str]:
    """A path or a hub id, of weights that are whole and can be read as `options` ask."""
    with room() as folder:
        path = weights.location
        if is_url(path):
            weights.download(folder)
            path = str(weights.path_in(folder))
        require_readable(weights, path, options)
        yield path


def require_readable(weights: Weights, path: str, options: Options) -> None:
    """A model's own code runs only if it is trusted, whatever a checkpoint's config says."""
    is_ours = weights.kind == "trainwright"
    if is_ours:
        choose = list if options.with_weights else _all_but_tensors
        source = Remote(weights.location) if is_url(weights.location) else Path(path)
        refuse_damaged(source, find_damage(Path(path), choose))
    if is_ours and any(Path(path).glob(f"{MODEL_FILES}/*.py")) and not options.trusted:
        raise invalid(
            f"{weights} holds a model with code of its own, which runs only on request",
            f"if you trust that code, {_TO_TRUST}",
        )
    if not options.merge_lora and not Path(path, MODEL_FILES, _ADAPTER).is_dir():
        summary = f"{weights} was not trained with LoRA here, so it has no adapter to write"
        raise wrong_usage(summary, "leave out --adapter")
    if options.config and weights.kind not in ("Composer", "GPT-NeoX"):
        summary = f"{weights} describes its own model, and --config is for Composer and GPT-NeoX"
        raise wrong_usage(summary, "leave out --config")


def write_model(weights: Weights, path: str, folder: Path, options: Options) -> None:
    """Into the empty `folder`, from the `path` that `on_this_machine` gives."""
    if weights.kind in ("Composer", "GPT-NeoX"):
        convert(weights, Path(path), folder, options)
        return
    if weights.kind == "trainwright":
        _write_checkpoint(Path(path), folder, options)
    elif not options.with_weights:
        base, architecture = _base_of(path, options)
        if (tokenizer := _tokenizer_of([path, base], options)) is not None:
            text = architecture.get_text_config()
            text.vocab_size = max(text.vocab_size, len(tokenizer))  # As peft grows it.
            tokenizer.save_pretrained(folder)
        architecture.save_pretrained(folder)
    else:
        as_stored = options if is_adapter(path) else replace(options, dtype=None)
        model, tokenizer = load_merged(path, as_stored)
        _save(_cast(model, options.dtype) if options.dtype else model, folder)
        for file, content in _files(model, tokenizer, (), None).items():
            (folder / Path(file).name).write_bytes(content)
    if options.tokenizer.name:
        open_given(options.tokenizer, options).save_pretrained(folder)


def is_adapter(name: str) -> bool:
    with fetching(name):
        return find_adapter_config_file(name) is not None


def load_merged(
    name: str, options: Options
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """A Hugging Face model, or an adapter merged into its base."""
    trust: dict[str, Any] = {"trust_remote_code": options.trusted}
    homes = [name]
    with fetching(name, to_trust=_TO_TRUST):
        if is_adapter(name):
            from peft import AutoPeftModelForCausalLM

            base, architecture = _base_of(name, options)
            homes.append(base)
            adapted = AutoPeftModelForCausalLM.from_pretrained(name, dtype=torch.float32, **trust)
            model = adapted.get_base_model()
            _merge(adapted, model)
            _cast(model, options.dtype or architecture.dtype or torch.float32)
            take_generation_config(model, name)
        else:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name, dtype=options.dtype or "auto", output_loading_info=True, **trust
            )
            model, loading = loaded
            if missing := sorted(loading["missing_keys"]):
                summary = f"{name} lacks weights of {type(model).__name__}, such as {missing[0]}"
                raise invalid(summary, "name a whole causal language model")
    return model, _tokenizer_of(homes, options)


def _base_of(adapter: str, options: Options) -> tuple[str, PreTrainedConfig]:
    from peft import PeftConfig

    with fetching(adapter, "the adapter"):
        settings = PeftConfig.from_pretrained(adapter)
    name, revision = str(settings.base_model_name_or_path), settings.revision
    with fetching(name, "the adapter's base model", to_trust=_TO_TRUST):
        return name, AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=options.trusted
        )


def _tokenizer_of(names: list[str], options: Options) -> PreTrainedTokenizerBase | None:
    for name in names:
        with suppress(TrainwrightError):
            return load_tokenizer(name, trust_remote_code=options.trusted)
    return None


def require_standalone(base_model: object) -> None:
    if base_model is None:
        raise invalid(
            "this adapter cannot be exported alone: the weights under it are not those of a "
            "pretrained model, unchanged",
            "export it merged into the model, which is the default",
        )


def _generation_config(model: PreTrainedModel, stop_tokens: Sequence[int]) -> GenerationConfig:
    """The model's own, which also stops where training taught it to."""
    own = getattr(model, "generation_config", None) or GenerationConfig.from_dict({})
    generation = GenerationConfig.from_dict(own.to_dict())
    ends = as_ids(generation.eos_token_id)
    if added := [token for token in stop_tokens if token not in ends]:
        generation.eos_token_id = [*ends, *added]
    generation._from_model_config = False  # Or transformers derives it from config.json again.
    return generation


def _add_processor(
    folder: Path, architecture: PreTrainedConfig, name: str | None, revision: str | None
) -> None:
    """The files by which `AutoProcessor` prepares a multimodal model's images and sound."""
    is_composite = architecture.sub_configs or hasattr(architecture, "auto_map")
    if not name or not (is_composite or os.path.isdir(name)):
        return
    pending = [*_PROCESSOR_FILES]
    if not (folder / "chat_template.jinja").exists():  # Else these would hide the one trained with.
        pending += ["chat_template.jinja", "chat_template.json"]
    for file in pending:
        if (folder / file).exists():
            continue
        try:
            source = cached_file(name, file, revision=revision)
        except OSError:  # The model has no such file.
            continue
        if source:
            shutil.copyfile(source, folder / file)
        if source and file in _PROCESSOR_FILES:
            classes = json.loads(Path(source).read_bytes()).get("auto_map", {}).values()
            pending += [f"{own.partition('.')[0]}.py" for own in classes if "/" not in own]


def _all_but_tensors(names: list[str]) -> list[str]:
    return [name for name in names if not name.endswith(".distcp")]


def _write_checkpoint(checkpoint: Path, draft: Path, options: Options) -> None:
    state, files = RunState.read(checkpoint), checkpoint / MODEL_FILES
    with fetching(str(files), to_trust=_TO_TRUST):
        architecture = AutoConfig.from_pretrained(files, trust_remote_code=options.trusted)
    dtype = options.dtype or architecture.dtype or torch.float32
    if not options.with_weights:
        architecture.save_pretrained(draft)
    elif (files / _ADAPTER).is_dir():
        _write_adapted(checkpoint, state, architecture, draft, dtype, options)
    else:
        model = skeleton(architecture, trust_remote_code=options.trusted)
        stored = read_distributed(checkpoint)

        def tensors(read: Read) -> Tensors:
            for (key,), tensor in sorted(stored.items()):
                if key.startswith(MODEL) and isinstance(tensor, Stored):
                    yield key.removeprefix(MODEL), read(tensor)

        Conversion(model, tensors, checkpoint).write(draft, dtype)
        architecture.dtype, architecture.architectures = dtype, [type(model).__name__]
        architecture.save_pretrained(draft)
    shutil.copytree(
        files, draft, ignore=shutil.ignore_patterns("config.json", _ADAPTER), dirs_exist_ok=True
    )
    remove_secrets(draft)
    if json.loads((checkpoint / MANIFEST).read_bytes())["version"] == 1:  # It has no processor.
        _add_processor(draft, architecture, state.config.model.name, state.config.model.revision)


def _write_adapted(
    checkpoint: Path,
    state: RunState,
    architecture: PreTrainedConfig,
    draft: Path,
    dtype: torch.dtype,
    options: Options,
) -> None:
    """An adapter is merged in fp32, and only the sum is rounded."""
    if not options.merge_lora:
        require_standalone(state.base_model)
    model = _base(architecture, state, options.trusted)
    adapted = attach(model, _adapter_settings(checkpoint / MODEL_FILES, state))
    stored = stored_shapes(checkpoint, MODEL)
    new_tokens = next((shape[0] for key, shape in stored.items() if key.endswith(TOKENS)), 0)
    add_rows(model, [0] * new_tokens)  # The checkpoint says which they are.
    tensors = model_tensors(model)
    load_weights(checkpoint, tensors, partial=state.base_model is not None)
    merge_rows(model)
    if options.merge_lora:
        _merge(adapted, model)
        _save(_cast(model, dtype), draft)
    else:
        frozen = set(frozen_vocabulary(adapted).values())
        has_changed = new_tokens > 0 or any(tensors[key] in frozen for key in stored)
        adapted.to(options.dtype or torch.float32)
        save_adapter(adapted, draft, with_vocabulary=has_changed)


def _cast(model: PreTrainedModel, dtype: Any) -> PreTrainedModel:
    for name, weight in model.named_parameters():
        weight.data = rounded(name, weight.data, dtype)
    model.config.dtype = dtype
    model.to(dtype)
    return model


def _save(model: PreTrainedModel, folder: Path) -> None:
    """Without its generation config, which transformers refuses to save if it has any flaw."""
    require_space(folder, sum(tensor.nbytes for tensor in model_tensors(model).values()))
    own, model.generation_config = model.generation_config, GenerationConfig.from_dict({})
    # In a process group transformers lets only rank 0 write, and here each rank has its own folder.
    vars(model)["should_save_on_this_rank"] = lambda _: True
    model.save_pretrained(folder)
    model.generation_config = own


def _base(architecture: PreTrainedConfig, state: RunState, trusted: bool) -> PreTrainedModel:
    if base := state.base_model:
        require_same_base(base)
        text = architecture.get_text_config()
        rows = text.vocab_size
        text.vocab_size = base.get("vocab_size", rows)
        model = load_mapped(
            base["name"], architecture, revision=base["revision"], trust_remote_code=trusted
        )
        if "vocab_size" in base:
            model.resize_token_embeddings(rows, mean_resizing=False)
    else:
        model = skeleton(architecture, trust_remote_code=trusted)
    model.to(torch.float32)
    for tensor in model_tensors(model).values():
        if tensor.is_meta:
            allocate(tensor, torch.device("cpu"))
    return model


def _adapter_settings(files: Path, state: RunState) -> PeftConfig:
    from peft import PeftConfig

    settings: PeftConfig = PeftConfig.from_pretrained(str(files / _ADAPTER))
    settings.inference_mode = False
    settings.init_lora_weights = True  # type: ignore[attr-defined]  # PiSSA's would alter the base.
    settings.revision = state.base_model["revision"] if state.base_model else None
    return settings


def _merge(adapted: Any, model: PreTrainedModel) -> None:
    """An adapter on the head or on the embedding makes tied weights differ."""

    def ends() -> list[Any]:
        return [head_of(model), model.get_input_embeddings()]

    head, embedding = bases = [getattr(layer, "base_layer", layer) for layer in ends()]
    if bases != ends() and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    adapted.merge_and_unload()
    head, embedding = ends()
    if head.weight is not embedding.weight:
        model.config.tie_word_embeddings = False
