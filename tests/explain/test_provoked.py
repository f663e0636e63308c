"""The installed libraries still word their errors as the rules expect."""

import copy
import traceback

import pytest

from trainwright.explain import explain

torch = pytest.importorskip("torch")
PROVOKED = {}


def provokes(why):
    """`why` is a part of the account that the error should get."""
    return lambda function: PROVOKED.setdefault(function, why) and function


def weights(*shape, **options):
    return torch.nn.Parameter(torch.ones(*shape, **options))


def scaled_step(parameter, loss):
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([parameter])
    scaler.scale(loss).backward()
    return scaler, optimizer


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))


@provokes("float32 master weights")
def half_weights_under_a_scaler(_):
    half = weights(2, dtype=torch.float16)
    scaler, optimizer = scaled_step(half, half.sum().float())
    scaler.step(optimizer)


@provokes("no gradient to check")
def an_optimizer_of_other_weights(_):
    scaler, optimizer = scaled_step(weights(2), weights(2).sum())
    scaler.step(optimizer)


@provokes("more than one micro-batch")
def unscaling_twice(_):
    weight = weights(2)
    scaler, optimizer = scaled_step(weight, weight.sum())
    scaler.unscale_(optimizer)
    scaler.unscale_(optimizer)


@provokes("a KV cache grew")
def a_cache_that_grows_under_checkpointing(_):
    from torch.utils.checkpoint import checkpoint

    cache = []

    def attend(x):
        cache.append(x)
        return torch.cat(cache).sin()

    checkpoint(attend, weights(2), use_reentrant=False).sum().backward()


@provokes("a backward pass of its own")
def grad_through_reentrant_checkpointing(_):
    from torch.utils.checkpoint import checkpoint

    weight = weights(2)
    torch.autograd.grad(checkpoint(torch.sin, weight, use_reentrant=True).sum(), weight)


@provokes("everything is frozen")
def a_frozen_loss(_):
    torch.ones(2).sum().backward()


@provokes("in an earlier step")
def backward_twice(_):
    loss = weights(2).exp().sum()
    loss.backward()
    loss.backward()


@provokes("overwrote it")
def a_change_in_place(_):
    weights(2).exp().add_(1).sum().backward()


@provokes("outside autocast")
def float32_into_bfloat16(_):
    torch.nn.Linear(2, 2, dtype=torch.bfloat16)(torch.ones(1, 2))


@provokes("turned into an array")
def bfloat16_into_numpy(_):
    torch.ones(2, dtype=torch.bfloat16).numpy()


@provokes("exist only as shapes")
def moving_meta_weights(_):
    torch.nn.Linear(2, 2, device="meta").to("cpu")


@provokes("flat or empty")
def a_flat_embedding(_):
    torch.nn.functional.embedding(torch.tensor([0]), torch.ones(4))


@provokes("all parameters are frozen")
def nothing_to_train(_):
    torch.optim.SGD([])


@provokes("matched by position")
def another_optimizers_state(_):
    saved = torch.optim.SGD([weights(1), weights(1)]).state_dict()
    torch.optim.SGD([weights(1)]).load_state_dict(saved)


@provokes("only one side was wrapped")
def a_compiled_models_keys(_):
    model = torch.nn.Linear(2, 2)
    model.load_state_dict(model.state_dict(prefix="_orig_mod."))


@provokes("tokens were added")
def a_larger_vocabulary(_):
    model = torch.nn.ModuleDict({"lm_head": torch.nn.Linear(2, 8, bias=False)})
    model.load_state_dict({"lm_head.weight": torch.ones(9, 2)})


@provokes("only tensors and plain containers")
def an_object_in_a_checkpoint(folder):
    torch.save(folder, folder / "state.pt")
    torch.load(folder / "state.pt", weights_only=True)


@provokes("the job's own state")
def a_key_that_was_not_saved(folder):
    import torch.distributed.checkpoint as dcp

    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"a": torch.ones(1)}, checkpoint_id=folder)
    with pytest.warns(UserWarning, match="single process"):
        dcp.load({"b": torch.ones(1)}, checkpoint_id=folder)


@provokes("stacks samples as they are")
def ragged_samples(_):
    list(torch.utils.data.DataLoader([torch.ones(1), torch.ones(2)], batch_size=2))


@provokes("no worker to keep")
def persistent_workers_without_workers(_):
    torch.utils.data.DataLoader([0], persistent_workers=True)


@provokes("traces with shapes alone")
def a_branch_in_a_full_graph(_):
    torch.compile(lambda x: x if x.sum() else -x, fullgraph=True, backend="eager")(torch.ones(2))


@provokes("each tensor once")
def tied_weights_in_safetensors(folder):
    from safetensors.torch import save_file

    save_file(dict.fromkeys("ab", torch.ones(2)), folder / "model.safetensors")


@provokes("transformers renamed it")
def an_old_training_argument(folder):
    from transformers import TrainingArguments

    TrainingArguments(folder, evaluation_strategy="no")


@provokes("a later release added")
def a_model_of_tomorrow(folder):
    from transformers import AutoConfig

    (folder / "config.json").write_text('{"model_type": "tomorrow"}')
    AutoConfig.from_pretrained(folder)


@provokes("older ones cannot read")
def a_tokenizer_of_tomorrow(_):
    from tokenizers import Tokenizer

    Tokenizer.from_str('{"version": "1.0", "model": {"type": "Tomorrow"}}')


@provokes("linear layers")
def another_models_lora_targets(_):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["c_attn"]))


@provokes("class labels and indices")
def labels_in_int32(_):
    torch.nn.functional.cross_entropy(torch.ones(1, 2), torch.zeros(1, dtype=torch.int32))


@provokes("class labels and indices")
def ids_in_float32(_):
    torch.nn.Embedding(2, 2)(torch.ones(1))


@provokes("less than the embedding's size")
def an_id_too_large(_):
    torch.nn.Embedding(2, 2)(torch.tensor([2]))


@provokes("than the number of classes")
def a_label_too_large(_):
    torch.nn.functional.cross_entropy(torch.ones(1, 2), torch.tensor([2]))


@provokes("a transpose or a slice")
def a_view_of_a_transpose(_):
    torch.ones(2, 3).t().view(6)


@provokes("variance from one value")
def a_batch_of_one(_):
    torch.nn.BatchNorm1d(2)(torch.ones(1, 2))


@provokes("matched nothing")
def no_samples(_):
    torch.utils.data.DataLoader([], shuffle=True)


@provokes("only tensors, arrays")
def a_sample_that_is_none(_):
    list(torch.utils.data.DataLoader([None]))


@provokes("float16 overflowed")
def sampling_from_nan(_):
    torch.multinomial(torch.tensor([torch.nan, 1.0]), 1)


@provokes("autograd cannot use such tensors")
def a_cache_from_evaluation(_):
    with torch.inference_mode():
        cached = torch.ones(2)
    weights(2) * cached


@provokes("NumPy knows neither")
def an_array_with_a_gradient(_):
    weights(2).numpy()


@provokes("leave it out")
def a_schedule_resumed_alone(_):
    torch.optim.lr_scheduler.StepLR(torch.optim.SGD([weights(1)]), 1, last_epoch=3)


@provokes("another size, number of classes")
def another_head(_):
    torch.nn.Linear(2, 2).load_state_dict(torch.nn.Linear(2, 3).state_dict())


@provokes("only warned")
def ragged_lists(_):
    pytest.importorskip("numpy").array([[1], [1, 2]])


@provokes("dropped old aliases")
def an_old_alias(_):
    pytest.importorskip("numpy").float(1)


@provokes("checks them against")
def an_argument_that_generate_lacks(_):
    llama().generate(torch.tensor([[1]]), colour=1)


@provokes("counts the prompt too")
def a_prompt_past_the_limit(_):
    llama().generate(torch.tensor([[1, 1, 1]]), max_length=2)


@provokes("only an adapter")
def a_folder_without_weights(folder):
    llama().config.save_pretrained(folder)
    type(llama()).from_pretrained(folder)


@provokes("a whole model")
def a_folder_without_an_adapter(folder):
    pytest.importorskip("peft").PeftModel.from_pretrained(llama(), folder)


@provokes("old columns are kept")
def a_map_that_changes_the_rows(_):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"text": ["a", "b"]})
    rows.map(lambda _: {"ids": [1]}, batched=True)


@provokes("ends at 65504")
def a_mask_too_large_for_float16(_):
    torch.ones(1).half().masked_fill(torch.tensor([True]), -1e9)


@provokes("stored as integers")
def integers_with_gradients(_):
    weights(1, dtype=torch.uint8)


@provokes("was not reduced")
def a_loss_for_each_sample(_):
    (weights(2) * 2).backward()


@provokes("groups overlap")
def a_parameter_in_two_groups(_):
    torch.optim.SGD([{"params": [shared]} for shared in [weights(1)] * 2])


@provokes("differ in length")
def ragged_labels(_):
    torch.tensor([[1, 2], [1]])


@provokes("YAML reads")
def a_learning_rate_from_yaml(_):
    torch.optim.Adam([weights(1)], **pytest.importorskip("yaml").safe_load("lr: 1e-4"))


@provokes("another layout")
def a_column_that_is_not_there(_):
    pytest.importorskip("datasets").Dataset.from_dict({"text": ["a"]}).remove_columns("label")


@provokes("an unused parameter")
def a_gradient_of_something_else(_):
    torch.autograd.grad(weights(2).sum(), weights(2))


@provokes("which is no parameter")
def optimizing_a_computed_tensor(_):
    torch.optim.SGD([weights(2) * 2])


@provokes("ties it to a graph")
def copying_a_computed_tensor(_):
    copy.deepcopy(weights(2) * 2)


@provokes("share their elements")
def writing_to_an_expanded_tensor(_):
    torch.ones(1).expand(2).add_(1)


@provokes("cannot change between")
def real_data_for_a_meta_weight(_):
    weights(1, device="meta").data = torch.ones(1)


@provokes("by default sorted")
def an_empty_packed_sequence(_):
    torch.nn.utils.rnn.pack_padded_sequence(torch.ones(1, 1), [0])


@provokes("one loss for each GPU")
def several_losses_as_a_number(_):
    torch.ones(2).item()


@provokes("a filter left nothing")
def the_largest_of_nothing(_):
    torch.ones(0).max()


@provokes("masks became bool")
def one_minus_a_mask(_):
    1 - torch.tensor([True])


@provokes("has no `forward`")
def calling_a_list_of_modules(_):
    torch.nn.ModuleList()(torch.ones(1))


@provokes("runs backwards")
def a_flipped_array(_):
    torch.from_numpy(pytest.importorskip("numpy").ones(2)[::-1])


@provokes("training diverged")
def a_distribution_around_nan(_):
    torch.distributions.Normal(torch.nan, 1.0, validate_args=True)


@provokes("passed no sigmoid")
def logits_as_probabilities(_):
    torch.nn.functional.binary_cross_entropy(torch.tensor([2.0]), torch.ones(1))


@provokes("nearly singular")
def factoring_zeros(_):
    torch.linalg.cholesky(torch.zeros(2, 2))


@provokes("and little else")
def adding_to_fp8(_):
    torch.ones(1).to(torch.float8_e4m3fn) + torch.ones(1)


@provokes("no launcher set it")
def the_device_of_no_rank(_):
    torch.device("cuda", -1)


@provokes("a flat list of tensors")
def optimizing_a_list_of_lists(_):
    torch.optim.SGD([[weights(1)]])


@provokes("in that order")
def unscaling_before_scaling(_):
    torch.amp.GradScaler("cpu").unscale_(torch.optim.SGD([weights(1)]))


@provokes("whatever was saved")
def weights_as_a_model(_):
    torch.nn.Linear(1, 1).state_dict().eval()


@provokes("path is None")
def loading_no_path(_):
    torch.load(None)


@provokes("moved it to the GPU")
def a_random_state_of_another_type(_):
    torch.Generator().set_state(torch.ones(1))


@provokes("decides the order by itself")
def shuffling_a_sampler(_):
    torch.utils.data.DataLoader([0], sampler=[0], shuffle=True)


@provokes("rounded or written for other data")
def a_split_that_does_not_add_up(_):
    torch.utils.data.random_split(range(5), [2, 2])


@provokes("one class number")
def labels_with_an_extra_axis(_):
    torch.nn.functional.cross_entropy(torch.ones(1, 2), torch.zeros(1, 1, dtype=torch.long))


@provokes("it is grey")
def a_grey_image(_):
    torch.nn.Conv2d(3, 1, 1)(torch.ones(1, 1, 1, 1))


@provokes("each stride shrinks it")
def a_tiny_image(_):
    torch.nn.Conv2d(1, 1, 3)(torch.ones(1, 1, 2, 2))


@provokes("missing or extra")
def an_image_without_a_batch(_):
    torch.nn.BatchNorm2d(1)(torch.ones(1, 2, 2))


@provokes("the last batch is smaller")
def a_state_for_another_batch(_):
    torch.nn.GRU(1, 1)(torch.ones(1, 1, 1), torch.ones(1, 2, 1))


@provokes("a beta written as")
def a_whole_number_as_a_beta(_):
    torch.optim.Adam([weights(1)], betas=(0, 0.99))


@pytest.mark.parametrize("provoke", PROVOKED, ids=lambda function: function.__name__)
def test_a_real_error_gets_its_own_advice(provoke, tmp_path):
    with pytest.raises(BaseException) as raised:  # The class is the library's choice.
        provoke(tmp_path)
    log = "".join(traceback.format_exception(raised.value))
    assert PROVOKED[provoke] in explain(log).findings[0].why, log
