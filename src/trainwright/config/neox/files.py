"""Several files as one flat union of their keys, and the keys that change nothing here."""

from __future__ import annotations

from collections.abc import Sequence

from trainwright.config.codec import quote
from trainwright.config.documents import Document
from trainwright.config.keys import KERNEL, Ledger
from trainwright.config.trees import Tree, merge

INERT = {
    KERNEL: """
        scaled_upper_triang_masked_softmax_fusion scaled_masked_softmax_fusion bias_gelu_fusion
        bias_dropout_fusion rope_fusion layernorm_fusion rmsnorm_fusion
        fused_kernels_build_path use_flashattn_swiglu onnx_safe te_columnparallel
        te_rowparallel te_layernorm_mlp te_mha attention_type rotary_save_freqs_buffer
        use_cpu_initialization""",
    "it only decides where sums are rounded; the loss and the gradients are in fp32": """
        fp32_allreduce data_types communication_data_type fp16_lm_cross_entropy prescale_gradients
        gradient_predivide_factor apply_query_key_layer_scaling attention_softmax_in_fp32""",
    "it only tunes memory and speed": """
        partition_activations checkpoint_num_layers synchronize_each_layer checkpoint_in_cpu
        contiguous_checkpointing deepspeed_activation_checkpointing activation_checkpointing
        output_layer_parallelism sequence_parallel pipe_partition_method sparse_gradients
        zero_reduce_* zero_contiguous_gradients zero_allgather_bucket_size lazy_mpu_init
        zero_allow_untested_optimizer""",
    "it only tunes how data is read": """
        data_impl num_workers mmap_warmup use_shared_fs allow_chopped""",
    "ranks are started by the command's flags, such as --nproc-per-node and --nnodes": """
        hostfile include exclude num_nodes num_gpus master_addr master_port launcher force_multi
        no_ssh_check comment account detect_nvlink_pairs distributed_backend deepspeed
        deepspeed_mpi deepspeed_slurm deepscale deepscale_config elasticity adlr_autoresume*""",
    "it only concerns logging; every step is in metrics.jsonl": """
        log_dir log_interval log_grad* log_param_norm log_optimizer_states steps_per_print
        wall_clock_breakdown dump_state gradient_noise_scale_* peak_theoretical_tflops
        char_level_ppl wandb wandb_* tensorboard csv_monitor comms_logger use_comet comet_*""",
    "it only concerns profiling": """
        profile profile_step_* profile_backward memory_profiling* flops_profiler""",
    "it only concerns text generation and benchmarks": """
        text_gen_type temperature top_p top_k return_logits maximum_tokens prompt_end num_samples
        sample_input_file sample_output_file recompute eval_results_prefix eval_tasks""",
    "checkpoints are whole, checksummed, and resumed with this config's schedule": """
        checkpoint_validation_with_forward_pass checkpoint no_save_rng no_load_rng
        override_lr_scheduler use_checkpoint_lr_scheduler s3_chunk_size""",
    "optimizer.params.lr overwrites it": "lr",
    "GPT-NeoX overwrites it, or never reads it": """
        gas batch_size clip_grad optimizer_type use_bias_in_norms hysteresis loss_scale
        dynamic_loss_scale loss_scale_window min_scale short_seq_prob world_size rank local_rank
        is_pipe_parallel user_script config_files git_hash do_train do_valid do_test save_iters
        curriculum_seqlen""",
    "it belongs to a feature that this config does not use": """
        layernorm_epsilon rms_norm_epsilon scalenorm_epsilon rpe_* rotary_pct rotary_emb_base
        gpt_j_tied param_sharing_style sparsity_config gmlp_attn_dim mamba_* dim_att head_size
        ffn_dim moe_expert_interval moe_top_k moe_router_type moe_lbl_in_fp32 moe_jitter_eps
        moe_type moe_glu moe_loss_coeff moe_token_dropping moe_use_residual moe_min_capacity
        moe_expert_parallel_size moe_*_capacity_factor use_tutel enable_expert_tensor_parallelism
        create_moe_param_group expert_interval
        mup_* base_shapes_file te_fp8_* dpo_* kto_* kl_* z_loss
        fp32_reinforce reinforce_leave_one_out serve_model_weights weight_server_port
        online_dataserver_* weighted_sampler_alpha train_data_weights valid_data_weights
        mlp_multiple_of autotuning_run train_epochs train_data_paths valid_data_paths""",
}


def combine(documents: Sequence[Document], overrides: Sequence[Document], ledger: Ledger) -> Tree:
    for document in (*documents, *overrides):
        places = document.places.items()
        ledger.places.update({(_canonical(path[0]), *path[1:]): at for path, at in places})
    changes = [_flat(override) for override in overrides]
    tree: Tree = {}
    origins: dict[str, str] = {}
    for document in documents:
        for name, value in _flat(document).items():
            is_settled = any(name in change for change in changes)
            if tree.get(name, value) != value and not is_settled:
                clash = f"is {quote(value)} here, but {quote(tree[name])} in {origins[name]}"
                if name in document.tree:
                    ledger.refuse((name,), clash, f"remove one, or decide with {name}=VALUE")
                else:  # GPT-NeoX lets a later key win if it has dashes, and its files rely on it.
                    ledger.say("warning", f"{document.name}: {name} {clash}; the later one wins")
            tree[name], origins[name] = value, document.name
    for change in changes:
        tree = merge(tree, change)
    return tree


def _flat(document: Document) -> Tree:
    items = document.tree.items()
    return {_canonical(name): None if value == "None" else value for name, value in items}


def _canonical(name: str) -> str:
    return name.replace("-", "_")
