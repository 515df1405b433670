"""What each argument of vLLM's engine and server means here, with those of older releases and of KServe's runtime."""

from typing import Literal

from smidgen.compat.effect import Effect, api_keys
from smidgen.compat.vllm import images, pooling, rules, speculation
from smidgen.compat.vllm.pooling import EDIT_CONFIG
from smidgen.compat.vllm.rules import Rule, refused, same_as, sets, sets_size, unless_given, unneeded
from smidgen.compat.vllm.values import Arguments, words

Arity = Literal["switch", "one", "many"]

_OWN_CODE = "a subclass of Predictor can change requests and answers"
_HUB_FILES = "config.json, the tokenizer and the safetensors files are read, in the layout of transformers"

# A row has names of one meaning. On a command line, NAME? is a switch, and NAME* takes several values.
_ENGINE: dict[str, Rule] = {
    # The model
    "model": sets("model"),
    "revision": sets("revision"),
    "served_model_name*": rules.names,
    "dtype": sets("dtype"),
    "device": sets("device"),
    "quantization": rules.quantization,
    "tokenizer hf_config_path": same_as("model"),
    "tokenizer_revision": same_as("revision", "model_revision"),
    "tokenizer_mode": refused("chats are rendered by the model's template", "auto hf slow mistral", _HUB_FILES),
    "config_format": refused("config.json is needed", "auto hf mistral", _HUB_FILES),
    "load_format": refused(
        "weights must be safetensors files",
        "auto hf safetensors bitsandbytes fastsafetensors instanttensor mistral runai_streamer",
        _HUB_FILES,
    ),
    "model_impl": refused("only Smidgen's own families run", "auto vllm transformers", "Smidgen's own families run"),
    "hf_overrides": pooling.hf_overrides,
    "rope_scaling rope_theta": refused(f"{EDIT_CONFIG}, set this key in its config.json, and serve that folder"),
    "disable_sliding_window?": refused("leave it out, and set --max-model-len to the window for the same answers"),
    "quantization_config quantization_param_path": refused("quantize the model first, with `smidgen quantize`"),
    "trust_remote_code? code_revision": unneeded("a repository's code is never run"),
    "runner convert task": pooling.task,
    "pooler_config override_pooler_config": pooling.pooler_config,
    "diffusion_config mm_encoder_only? io_processor_plugin": refused("only text, embeddings and scores are served"),
    "skip_tokenizer_init?": refused("the tokenizer is always loaded, and a prompt may be token ids"),
    "enable_prompt_embeds?": refused("a prompt is text or token ids"),
    "model_class_overrides logits_processors* scheduler_cls worker_extension_cls": refused(
        f"vLLM's plugins cannot run; {_OWN_CODE}"
    ),
    "worker_cls": refused("vLLM's plugins cannot run", "auto"),
    # Loading
    "download_dir": sets("HF_HUB_CACHE"),
    "hf_token": rules.hub_token,
    "allow_deprecated_quantization? ignore_patterns* max_parallel_loading_workers model_loader_extra_config "
    "model_share_config pt_load_map_location release_weight_page_cache? safetensors_load_strategy "
    "safetensors_prefetch_block_size safetensors_prefetch_num_threads shuffle_safetensors_files? "
    "use_tqdm_on_load?": unneeded("it tunes vLLM's loader"),
    "cpu_offload_gb cpu_offload_params* offload_backend offload_group_size offload_num_in_group offload_params* "
    "offload_prefetch_step engram_config": unneeded("all weights stay on the device; `smidgen plan` says if they fit"),
    # Sampling
    "generation_config": rules.generation_config,
    "override_generation_config": rules.sampling_defaults,
    "seed use_fp64_gumbel?": unneeded("a request's own seed makes it repeatable"),
    "max_logprobs": unneeded("the limits on one request are fixed"),
    "logprobs_mode": refused("log-probabilities are the model's own", "raw_logprobs"),
    "masked_token_ids*": refused("a request can give logit_bias or allowed_token_ids"),
    "watermark_config": refused("text is not watermarked"),
    "aux_output_config enable_return_routed_experts? enable_trace_replay? return_sampling_mask? "
    "weight_transfer_config checkpoint_prepare_on_startup?": refused("there are no hooks for training or snapshots"),
    # Chats
    "enable_auto_tool_choice? enable_reasoning? reasoning_config reasoning_parser reasoning_parser_plugin "
    "tool_call_parser tool_parser_plugin": unneeded("reasoning and tool calls are recognised from the chat template"),
    "structured_outputs_config": rules.structured_outputs,
    "guided_decoding_backend": unneeded("llguidance is the only backend"),
    # Images, audio and video
    "language_model_only?": sets("text_only"),
    "limit_mm_per_prompt": images.limits,
    "allowed_media_domains*": images.hosts,
    "mm_processor_kwargs": images.processor_settings,
    "allowed_local_media_path": unneeded("a request cannot name a file, so send the image itself"),
    "default_mm_loras": unneeded("a request names its adapter, or gets default_adapter"),
    "enable_tower_connector_lora?": unneeded("an adapter's tensors for the vision tower are always applied"),
    "enable_mm_embeds?": unneeded("an image must come as a file, and not as embeddings"),
    "trust_request_mm_kwargs?": unneeded("a request cannot change how its images are processed"),
    "interleave_mm_strings?": unneeded("an image always keeps its place among a message's texts"),
    "encoder_cache_size": unneeded("--image-cache-mib sets the size of the encoder cache"),
    "media_io_kwargs": unneeded("images are read as transformers reads them, and audio and video are refused"),
    "video_pruning_method video_pruning_rate": unneeded("a request with audio or video is refused"),
    "disable_chunked_mm_input? disable_mm_preprocessor_cache? ec_events_config ec_manager_config ec_transfer_config "
    "enable_shm_tensor_arena? mm_device_do_normalize? mm_encoder_attn_backend "
    "mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_every_wrap? "
    "mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm "
    "mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device "
    "mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling?": unneeded(
        "it tunes how vLLM processes and encodes images"
    ),
    # Devices
    "tensor_parallel_size": rules.tensor_parallel,
    "data_parallel_size": rules.data_parallel,
    "data_parallel_size_local": rules.local_replicas,
    "device_ids": sets("CUDA_VISIBLE_DEVICES"),
    "pipeline_parallel_size prefill_context_parallel_size": refused("use the same GPUs by tensor parallelism", "1"),
    "nnodes": refused("--ray-address spans machines", "1"),
    "node_rank data_parallel_start_rank": refused("--ray-address spans machines", "0"),
    "data_parallel_external_lb? data_parallel_hybrid_lb? data_parallel_multi_port_external_lb? "
    "data_parallel_rank": refused("a server's replicas are behind one port, and separate servers share nothing"),
    "data_parallel_backend distributed_executor_backend engine_use_ray? worker_use_ray?": unneeded(
        "the workers run on this machine, unless --ray-address names a cluster"
    ),
    "cpu_distributed_timeout_seconds data_parallel_address data_parallel_coordinator_startup_timeout_seconds "
    "data_parallel_rpc_port distributed_timeout_seconds master_addr master_port": unneeded(
        "the ranks find each other by themselves"
    ),
    "enable_expert_parallel?": unneeded("tensor parallelism divides the experts too"),
    "all2all_backend all2all_timeout_seconds cp_kv_cache_interleave_size dbo_decode_token_threshold "
    "dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate? "
    "decode_context_parallel_size disable_custom_all_reduce? disable_nccl_for_dp_synchronization? dp_sync_interval "
    "elastic_ep_max_dp_size enable_batch_sharded_sampling? enable_dbo? enable_elastic_ep? enable_ep_weight_filter? "
    "enable_eplb? enable_hc_sp? eplb_config expert_placement_strategy numa_bind? numa_bind_cpus* numa_bind_nodes* "
    "pp_microbatch_min_tokens ubatch_size": unneeded("it tunes how vLLM's ranks share their work"),
    "enable_fault_tolerance? fault_tolerance_config watchdog_config": unneeded("failed workers are always restarted"),
    # Memory and the KV cache
    "gpu_memory_utilization device_memory_utilization": sets("memory_fraction"),
    "max_model_len": rules.context,
    "num_gpu_blocks_override": rules.cache_blocks,
    "kv_cache_memory_bytes": unneeded("--kv-cache-tokens or --memory-fraction sets the size of the cache"),
    "kv_cache_dtype": sets("kv_cache_dtype"),
    "calculate_kv_scales? kv_cache_dtype_skip_layers*": refused("an FP8 cache has fixed scales, and is in every layer"),
    "enable_prefix_caching?": sets("prefix_cache"),
    "kv_offloading_size": rules.offloading_size,
    "kv_transfer_config": rules.kv_transfer,
    "kv_offloading_backend": unneeded("the host cache is built in"),
    "kv_events_config": unneeded("no cache events are published, so a router can only estimate who has a prefix"),
    "preemption_mode swap_space": unneeded("a preempted request is computed again, from the prefix cache"),
    "block_size disable_hybrid_kv_cache_manager? enable_extensible_kv_cache? enable_mamba_shared_prefix_checkpoint? "
    "kv_sharing_fast_prefill? mamba_block_size mamba_cache_mode prefix_cache_retention_interval "
    "prefix_caching_hash_algo prefix_match_unit replayssm_buffer_len swa_bounded_replay? use_replayssm? "
    "use_v2_block_manager? watermark": unneeded("it tunes vLLM's cache"),
    "enable_mamba_cache_stochastic_rounding? mamba_cache_dtype mamba_cache_philox_rounds "
    "mamba_ssm_cache_dtype": unneeded("recurrent state is kept in float32"),
    "enable_cumem_allocator? enable_nccl_comm_suspend? enable_sleep_mode? sleep_mode_backend "
    "sleep_mode_offload_cudagraph? sleep_preserve_parameter_names*": unneeded("there is no sleep mode"),
    # Scheduling
    "max_num_seqs": unless_given("max_num_active_seqs", rules.batch_size),
    "max_num_active_seqs": rules.batch_size,
    "max_num_batched_tokens": unless_given("max_num_scheduled_tokens", rules.batched_tokens),
    "max_num_scheduled_tokens": rules.batched_tokens,
    "max_num_queued_reqs": sets_size("max_concurrent_requests"),
    "max_num_queued_tokens": unneeded("--max-queue bounds the queue, in requests"),
    "scheduling_policy": refused("there is one policy", "fcfs priority", "calls take fair turns, and priority counts"),
    "enable_chunked_prefill? long_prefill_token_threshold long_prefill_token_threshold_adaptive? "
    "max_long_partial_prefills max_num_partial_prefills": unneeded("prompts share each step fairly, in chunks"),
    "async_scheduling? async_scheduling_depth cache_aware_admission_threshold cache_aware_admission_window "
    "disable_async_output_proc? enable_prefill_hold? max_async_kv_loads_per_step max_num_inflight_kv_loads "
    "max_paddings multi_step_stream_outputs? num_lookahead_slots num_scheduler_steps performance_mode "
    "prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval scheduler_delay_factor "
    "scheduler_reserve_full_isl? stream_interval": unneeded("it tunes vLLM's scheduler"),
    "renderer_num_workers tokenizer_pool_size tokenizer_pool_type": unneeded("long prompts are tokenized on threads"),
    # Speculation
    " ".join(speculation.ARGUMENTS): speculation.speculation,
    "ngram_prompt_lookup_max ngram_prompt_lookup_min speculative_disable_by_batch_size "
    "speculative_draft_tensor_parallel_size": unneeded("it tunes vLLM's drafts"),
    # Adapters
    "enable_lora?": unneeded("adapters are served when there are any"),
    "max_loras": sets("adapter_slots"),
    "max_lora_rank": sets("max_adapter_rank"),
    "max_expert_lora_rank": sets("max_expert_adapter_rank"),
    "max_cpu_loras": unneeded("--adapter-cache-mib sets the host memory for adapters"),
    "lora_dtype": refused("an adapter runs in the model's type", "auto"),
    "lora_target_modules*": refused("an adapter is applied whole"),
    "enable_lora_bias? enable_prompt_adapter? long_lora_scaling_factors* qlora_adapter_name_or_path": refused(
        "only plain LoRA adapters are served"
    ),
    "enable_lora_embedding_modules? enable_mixed_moe_lora_format? enable_moe_shared_loras? fully_sharded_loras? "
    "lora_extra_vocab_size lora_split_k_reduction max_lora_cls_labels specialize_active_lora?": unneeded(
        "it tunes vLLM's adapters"
    ),
    # Kernels
    "additional_config attention_backend attention_config disable_cascade_attn? enable_flashinfer_autotune? "
    "gdn_prefill_backend ir_op_priority kda_decode_backend kda_prefill_backend kernel_config linear_backend "
    "mamba_backend mamba_prefill_backend mamba_ssu_algorithm moe_backend monokernel? "
    "sparse_indexer_topk_backend": unneeded("kernels are chosen and tested at start"),
    "compilation_config cuda_graph_sizes* cudagraph_capture_sizes* enforce_eager? max_context_len_to_capture "
    "max_cudagraph_capture_size max_seq_len_to_capture optimization_level": unneeded("CUDA graphs are chosen at start"),
    # Monitoring
    "otlp_traces_endpoint": sets("otlp_traces_endpoint"),
    "collect_detailed_traces*": unneeded("a trace always has the same detail"),
    "aggregate_engine_logging? cudagraph_metrics? custom_histogram_buckets disable_log_stats? enable_mfu_metrics? "
    "kv_cache_metrics? kv_cache_metrics_sample per_request_spec_decode_metrics "
    "show_hidden_metrics_for_version": unneeded("/metrics always has the same series"),
    "disable_log_requests? enable_log_requests? enable_logging_iteration_details? fail_on_environ_validation? "
    "jit_monitor_mode jit_monitor_verbose? log_level logging_config max_log_len": unneeded(
        "the log has one line for each request, with no prompt or answer"
    ),
    "enable_layerwise_nvtx_tracing? profiler_config ray_workers_use_nsight?": unneeded("there is no profiler"),
}

_SERVER: dict[str, Rule] = {
    # Listening
    "host": sets("host"),
    "port": sets_size("http_port"),
    "grpc_port": sets("grpc_port"),
    "shutdown_timeout": sets_size("drain_seconds"),
    "uds": refused("the server listens on TCP"),
    "root_path": refused("have the proxy strip the prefix"),
    "grpc?": refused("the gRPC that is served is KServe's V2, on --grpc-port"),
    "headless? headless_client_handshake_address": refused("--ray-address spans machines"),
    "api_server_count data_parallel_supervisor_port dp_supervisor_probe_failure_threshold "
    "dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s": unneeded("one process is in front of all replicas"),
    "h11_max_header_count h11_max_incomplete_event_size max_tokenize_tokens": unneeded(
        "the limits on one request are fixed"
    ),
    "sse_keep_alive_interval": unneeded("a stream is silent until it has a token, so give a proxy a long timeout"),
    # Access
    "api_key*": lambda value, _: api_keys(*words(value)),
    "ssl_certfile": sets("tls_cert"),
    "ssl_keyfile": sets("tls_key"),
    "enable_ssl_refresh?": unneeded("certificates always reload"),
    "ssl_cert_reqs": refused("client certificates are not checked", "0"),
    "ssl_ca_certs": unneeded("client certificates are not checked"),
    "ssl_ciphers": refused("the ciphers are the defaults of OpenSSL and gRPC"),
    "middleware": refused(f"it might guard the server, and cannot run; {_OWN_CODE}"),
    "allow_credentials? allowed_headers allowed_methods allowed_origins": unneeded(
        "no CORS headers are sent, so browsers need a gateway"
    ),
    # Requests and replies
    "lora_modules*": rules.lora_modules,
    "chat_template": sets("chat_template"),
    "default_chat_template_kwargs": sets("chat_template_kwargs"),
    "chat_template_content_format": unneeded("the form of a message's content is recognised from the template"),
    "trust_request_chat_template?": unneeded("a request with a template of its own is refused"),
    "anthropic_disabled_thinking_effort": refused("a request's effort reaches the template as it is", "auto"),
    "reasoning_effort_map": refused("a request's effort reaches the template as it is"),
    "response_role": refused("the assistant answers", "assistant"),
    "exclude_tools_when_tool_choice_none?": refused("the tools stay in the prompt, so leave them out of the request"),
    "tool_strict_level": refused("a request can mark its tools as strict", "auto"),
    "tool_server": refused("the client runs the tools"),
    "enable_force_include_usage?": refused("a stream has usage only if its stream_options ask for it"),
    "return_tokens_as_token_ids?": refused("a request can ask for that itself"),
    "enable_prompt_tokens_details? enable_request_id_headers?": unneeded("that feature is always on"),
    "enable_per_request_metrics? fingerprint_mode fingerprint_value": unneeded("replies have no such field"),
    "enable_prompt_token_ids? enable_scale_out? mm_tensor_refs_config tokens_only?": refused(
        "a server does its own rendering and prefill"
    ),
    "cohere_format cohere_is_reasoning_model? disable_fastapi_docs? enable_flash_late_interaction? "
    "enable_offline_docs? enable_server_load_tracking? enable_tokenizer_info_endpoint? "
    "endpoint_plugin_stop_timeout": unneeded("those routes are not served"),
    "disable_access_log_for_endpoints disable_uvicorn_access_log? enable_log_deltas? enable_log_outputs? "
    "log_config_file log_error_stack? uvicorn_log_level": unneeded(
        "the log has one line for each request, with no prompt or answer, and none for a probe"
    ),
    "disable_frontend_multiprocessing?": unneeded("the workers are always processes of their own"),
    # KServe's huggingfaceserver. Its --model_dir, --model_name, --http_port and --grpc_port are our own flags too.
    "model_id": sets("model"),
    "model_revision": sets("revision"),
    "max_length": rules.context,
    "backend": unneeded("there is one backend"),
    "disable_lower_case? disable_special_tokens? return_offsets_mapping? return_probabilities? return_raw_logits? "
    "return_token_type_ids? tensor_input_names": unneeded("it is for encoder models"),
    "predictor_host": refused("Smidgen is a predictor, and no transformer"),
    "enable_predictor_health_check? predictor_protocol predictor_request_retries predictor_request_timeout_seconds "
    "predictor_use_ssl protocol": unneeded("it is for a transformer"),
    "enable_grpc": rules.grpc_switch,
    "access_log_format configure_logging enable_docs_url enable_latency_logging event_loop "
    "grpc_max_receive_message_length grpc_max_send_message_length max_asyncio_workers max_threads timeout_keep_alive "
    "workers": unneeded("it tunes KServe's own server"),
}

SHORT_FLAGS = {
    "-ac": "attention_config", "-asc": "api_server_count", "-cc": "compilation_config", "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size", "-dp": "data_parallel_size", "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend", "-dpe": "data_parallel_external_lb", "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local", "-dpm": "data_parallel_multi_port_external_lb", "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port", "-dpr": "data_parallel_start_rank", "-ep": "enable_expert_parallel",
    "-n": "nnodes", "-O": "optimization_level", "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size", "-q": "quantization", "-r": "node_rank", "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}  # fmt: skip

_MARKS: dict[str, Arity] = {"?": "switch", "*": "many"}
_MARKED = {name: rule for names, rule in (_ENGINE | _SERVER).items() for name in names.split()}
RULES = {name.rstrip("?*"): rule for name, rule in _MARKED.items()}
ARITIES = {name.rstrip("?*"): _MARKS.get(name[-1], "one") for name in _MARKED}
ENGINE_ARGUMENTS = [name.rstrip("?*") for names in _ENGINE for name in names.split()]


def effect_of(name: str, given: Arguments) -> Effect:
    """Its settings are not checked yet, since one that a flag overrides may be wrong."""
    first_to_speculate = next((each for each in given if each in speculation.ARGUMENTS), None)
    if name in speculation.ARGUMENTS and name != first_to_speculate:
        return Effect()  # the first has the effect of all
    return RULES[name](given[name], given)
