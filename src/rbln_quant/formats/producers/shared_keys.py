"""Settings that a tool writes under several values of quant_method."""

from .settings import Keys

RUN_TIME_TRANSFORM = "which asks for a run-time transform, and the NPU has none"

# auto-round 0.4 to 0.16. A module's entry in extra_config holds these, and so does the top level.
_AUTOROUND_SCHEME = Keys(
    read=("bits", "group_size", "sym", "data_type"),
    inert=("act_data_type", "act_group_size", "act_sym", "act_dynamic", "scale_dtype"),
    only={"super_bits": (), "super_group_size": (), "rotation_config": (), "spinquant_config": ()},
    dropped={"act_bits": (16, 32)},
    reasons={"rotation_config": RUN_TIME_TRANSFORM, "spinquant_config": RUN_TIME_TRANSFORM},
)
AUTOROUND = _AUTOROUND_SCHEME | Keys(
    inert=(
        *("autoround_version", "provider", "model_free", "amp", "batch_size", "dataset", "iters", "lr", "minmax_lr"),
        *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "gradient_accumulate_steps"),
        *("low_gpu_mem_usage", "nsamples", "n_samples", "train_bs", "seqlen", "supported_types"),
        *("static_kv_granularity", "static_attention_granularity"),
        # Lists of what was, or was not, quantized.
        *("block_name_to_quantize", "to_quant_block_names", "quant_block_list", "modules_to_not_convert"),
        *("modules_in_block_to_quantize", "ignored_layers"),
    ),
    dropped={"static_kv_dtype": (), "static_attention_dtype": ()},
    nested={"extra_config": Keys(each=_AUTOROUND_SCHEME | Keys(weights=True))},
)

# GPTQModel 2.2 to 7.7. A `dynamic` rule may override any of these.
GPTQMODEL_RULE = Keys(
    read=("bits", "group_size", "sym", "desc_act"),
    inert=(
        *("damp_percent", "damp_auto_increment", "static_groups", "act_group_aware", "mse", "true_sequential"),
        *("fallback", "gptaq", "foem", "hessian", "smooth", "smoother"),
    ),
    only={"pack_dtype": ("int32", "torch.int32"), "rotation": (), "adapter": ()},
    dropped={"activation": ()},
    reasons={"rotation": RUN_TIME_TRANSFORM, "adapter": "which adds a low-rank branch that is not in these weights"},
)
GPTQMODEL = GPTQMODEL_RULE | Keys(
    read=("quant_method", "method", "format", "checkpoint_format"),
    inert=("meta", "lm_head", "pack_impl"),
    nested={"dynamic": Keys(each=GPTQMODEL_RULE | Keys(weights=True))},
)

# What GPTQ and AWQ checkpoints share: the above, AutoGPTQ's keys, and those of transformers' and optimum's GPTQConfig.
PACKED_INTEGERS = (
    AUTOROUND
    | GPTQMODEL
    | Keys(
        read=("w_bit", "wbits", "q_group_size"),
        inert=(
            *("model_name_or_path", "model_file_base_name", "tokenizer", "model_seqlen", "pad_token_id", "backend"),
            *("module_name_preceding_first_block", "max_input_length", "cache_block_outputs"),
            *("use_exllama", "exllama_config", "use_cuda_fp16", "disable_exllama"),
        ),
        only={"is_marlin_format": (), "data_type": ("int", "int_sym", "int_asym")},
    )
)
