"""Our names for the config keys of verl and of TRL's `GRPOConfig`, to be told in errors."""

_ACTOR = {
    "optim.lr": "optim.lr",
    "optim.lr_warmup_steps": "optim.warmup_steps",
    "optim.lr_warmup_steps_ratio": "optim.warmup_steps, in steps",
    "optim.lr_scheduler_type": "optim.schedule",
    "optim.warmup_style": "optim.schedule",
    "optim.min_lr_ratio": "optim.min_lr_ratio",
    "optim.weight_decay": "optim.weight_decay",
    "optim.betas": "optim.betas",
    "optim.clip_grad": "optim.max_grad_norm",
    "grad_clip": "optim.max_grad_norm",
    "strategy": "trainer.backend",
    "ppo_mini_batch_size": "algorithm.prompts_per_update",
    "ppo_micro_batch_size_per_gpu": "trainer.pack_tokens, in tokens",
    "ppo_max_token_len_per_gpu": "trainer.pack_tokens",
    "use_dynamic_bsz": "trainer.pack_tokens",
    "ppo_epochs": "algorithm.epochs",
    "clip_ratio": "algorithm.clip_low and algorithm.clip_high",
    "clip_ratio_low": "algorithm.clip_low",
    "clip_ratio_high": "algorithm.clip_high",
    "clip_ratio_c": "algorithm.dual_clip",
    "tau_pos": "algorithm.sapo_tau_positive",
    "tau_neg": "algorithm.sapo_tau_negative",
    "policy_loss.loss_mode": "algorithm.loss",
    "loss_agg_mode": "algorithm.aggregation",
    "entropy_coeff": "algorithm.entropy_coef",
    "use_kl_loss": "algorithm.kl_coef, where 0 is off",
    "kl_loss_coef": "algorithm.kl_coef",
    "kl_loss_type": "algorithm.kl_kind, where low_var_kl is k3",
    "ulysses_sequence_parallel_size": "trainer.context_parallel",
    "fsdp_config.param_offload": "trainer.offload",
    "fsdp_config.optimizer_offload": "trainer.offload_optimizer",
    "fsdp_config.fsdp_size": "trainer.shard_size",
    "megatron.tensor_model_parallel_size": "trainer.tensor_parallel",
    "megatron.pipeline_model_parallel_size": "trainer.pipeline_parallel",
    "megatron.expert_model_parallel_size": "trainer.expert_parallel",
    "megatron.context_parallel_size": "trainer.context_parallel",
}
_MODEL = {
    "path": "model",
    "trust_remote_code": "trust_remote_code",
    "custom_chat_template": "chat_template",
    "enable_gradient_checkpointing": "trainer.activation_checkpointing",
    "use_fused_kernels": "trainer.fused_kernels",
    "use_liger": "trainer.fused_kernels",
    "lora_rank": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.targets",
    "lora_adapter_path": "adapter",
}
_ROLLOUT = {
    "name": "engine.command",
    "n": "rollout.n",
    "temperature": "sampling.temperature",
    "top_p": "sampling.top_p",
    "top_k": "sampling.top_k",
    "response_length": "sampling.max_tokens",
    "max_model_len": "context_length",
    "gpu_memory_utilization": "engine.memory_share",
    "tensor_model_parallel_size": "engine.tensor_parallel",
    "max_num_batched_tokens": "engine.args",
    "max_num_seqs": "engine.args",
    "enforce_eager": "engine.args",
    "enable_rollout_routing_replay": "trainer.routing_replay",
    "val_kwargs.n": "eval.n",
    "val_kwargs.do_sample": "eval.sampling.temperature, where 0 is greedy",
    "val_kwargs.temperature": "eval.sampling.temperature",
    "val_kwargs.top_p": "eval.sampling.top_p",
    "val_kwargs.top_k": "eval.sampling.top_k",
    "agent.default_agent_loop": "agent",
    "agent.num_workers": "rollout.workers",
}
_REWARD = {"path": "reward, as file.py:name", "name": "reward, as file.py:name"}
_REWARD |= {"reward_kwargs": "reward_options"}
_SECTIONS = {
    "actor_rollout_ref.actor": _ACTOR,
    "actor_rollout_ref.model": _MODEL,
    "actor_rollout_ref.rollout": _ROLLOUT,
    "custom_reward_function": _REWARD,
    "reward.custom_reward_function": _REWARD,
    "data": {
        "train_files": "data.train",
        "val_files": "data.eval",
        "train_batch_size": "rollout.prompts",
        "train_max_samples": "data.limit",
        "prompt_key": "data.columns.prompt",
        "max_prompt_length": "context_length, for the prompt and the replies together",
        "max_response_length": "sampling.max_tokens",
        "apply_chat_template_kwargs": "chat_template_kwargs",
    },
    "algorithm": {
        "adv_estimator": "algorithm.name",
        "norm_adv_by_std_in_grpo": "algorithm.name, where dr_grpo does not divide",
        "use_kl_in_reward": "algorithm.kl_coef, which is a term of the loss",
        "kl_ctrl.kl_coef": "algorithm.kl_coef, which is a term of the loss",
        "filter_groups": "rollout.refills",
        "rollout_correction.rollout_is": "algorithm.importance",
        "rollout_correction.rollout_is_threshold": "algorithm.importance_cap",
    },
    "trainer": {
        "total_training_steps": "steps",
        "total_epochs": "steps, each of which takes rollout.prompts rows",
        "n_gpus_per_node": "trainer.workers, for all nodes together",
        "nnodes": "trainer.workers, for all nodes together",
        "save_freq": "checkpoint.every",
        "test_freq": "eval.every",
        "max_actor_ckpt_to_keep": "checkpoint.keep",
        "default_local_dir": "out",
        "experiment_name": "out",
        "resume_from_path": "out, or init_from for a new run",
        "project_name": "track.wandb",
        "logger": "track.wandb and track.tensorboard",
    },
}
VERL = {f"{name}.{key}": ours for name, keys in _SECTIONS.items() for key, ours in keys.items()}
TRL = {
    "model_name_or_path": "model",
    "dataset_name": "data.train, as hf:OWNER/NAME@SPLIT",
    "shuffle_dataset": "data.shuffle",
    "output_dir": "out",
    "reward_funcs": "reward",
    "reward_weights": "algorithm.reward_weights, by name",
    "max_steps": "steps",
    "num_train_epochs": "steps, each of which takes rollout.prompts rows",
    "num_generations": "rollout.n",
    "num_generations_eval": "eval.n",
    "generation_batch_size": "rollout.prompts times rollout.n",
    "per_device_train_batch_size": "trainer.pack_tokens, in tokens",
    "gradient_accumulation_steps": "rollout.prompts, since accumulation is automatic",
    "max_completion_length": "sampling.max_tokens",
    "temperature": "sampling.temperature",
    "top_p": "sampling.top_p",
    "top_k": "sampling.top_k",
    "learning_rate": "optim.lr",
    "warmup_steps": "optim.warmup_steps",
    "weight_decay": "optim.weight_decay",
    "max_grad_norm": "optim.max_grad_norm",
    "lr_scheduler_type": "optim.schedule",
    "beta": "algorithm.kl_coef",
    "epsilon": "algorithm.clip_low",
    "epsilon_high": "algorithm.clip_high",
    "num_iterations": "algorithm.epochs",
    "loss_type": "algorithm.loss and algorithm.aggregation",
    "scale_rewards": "algorithm.name, where dr_grpo does not divide",
    "gradient_checkpointing": "trainer.activation_checkpointing",
    "use_vllm": "engine.command",
    "vllm_gpu_memory_utilization": "engine.memory_share",
    "vllm_tensor_parallel_size": "engine.tensor_parallel",
    "lora_r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "save_steps": "checkpoint.every",
    "eval_steps": "eval.every",
    "report_to": "track.wandb and track.tensorboard",
}
_ONLY_VERLS = ("actor_rollout_ref", "critic", "reward_model", "custom_reward_function")


def foreign_key_hint(name: str) -> str | None:
    """A sentence for the error about an unknown key, if the key is verl's or TRL's."""
    ours = our_key(name)
    if ours:
        return f"That is {'TRL' if name in TRL else 'verl'}'s name. Here it is {ours}."
    if name.lstrip("+").partition(".")[0] in _ONLY_VERLS:
        return "That is a key of verl for which no name is known here."
    return None


def our_key(name: str) -> str | None:
    """Also for a key in a table that is listed whole. Hydra's `+` is ignored."""
    parts = name.lstrip("+").split(".")
    starts = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((VERL[start] for start in starts if start in VERL), TRL.get(name))
