"""Command lines from vLLM's recipes and KServe's samples, each with what it must come to."""

from typing import Any, NamedTuple

# What our runtime puts before an InferenceService's args.
RUNTIME = "serve --model-dir=/mnt/models --model-name=service --host=0.0.0.0 --log-format=json --drain-seconds=20"
HOPPER_YAML = (
    "kv-cache-dtype: fp8\nasync-scheduling: true\nno-enable-prefix-caching: true\nmax-num-batched-tokens: 8192\n"
)


class Line(NamedTuple):
    words: str
    model: str
    name: str
    keys: dict[str, Any]
    port: int = 8000


def recipe(model, flags, **keys):
    return Line(f"vllm serve {model} {flags}", model, model, keys)


LINES = {
    "Llama 3.3": recipe(
        "nvidia/Llama-3.3-70B-Instruct-FP8",
        "--config Llama3.3_Hopper.yaml --tensor-parallel-size 1",
        kv_cache_dtype="fp8", prefix_cache=False, max_step_tokens=8192,
    ),
    "GLM-4.7": recipe(
        "zai-org/GLM-4.7-FP8",
        "--tensor-parallel-size 4 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 "
        "--tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice",
        tensor_parallel=4, speculate=1,
    ),
    "Gemma 4": recipe(
        "google/gemma-4-31B-it",
        "--tensor-parallel-size 2 --max-model-len 32768 --no-enable-prefix-caching "
        """--limit-mm-per-prompt '{"image": 0, "audio": 0}' --async-scheduling""",
        tensor_parallel=2, max_context=32768, prefix_cache=False, text_only=True,
    ),
    "Ministral 3": recipe(
        "mistralai/Ministral-3-8B-Reasoning-2512",
        "--tokenizer_mode mistral --config_format mistral --load_format mistral --enable-auto-tool-choice "
        "--tool-call-parser mistral --reasoning-parser mistral",
    ),
    "gpt-oss": recipe(
        "openai/gpt-oss-120b",
        "--gpu-memory-utilization 0.95 --max-num-batched-tokens 1024",
        memory_fraction=0.95, max_step_tokens=1024,
    ),
    "Qwen3.5": recipe(
        "Qwen/Qwen3.5-397B-A17B-FP8",
        "-tp 2 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 --enable-prefix-caching",
        tensor_parallel=2, text_only=True,
    ),
    "MiMo": recipe(
        "XiaomiMiMo/MiMo-V2-Flash",
        "--host 0.0.0.0 --port 9001 --seed 1024 --served-model-name mimo_v2_flash --tensor-parallel-size 4 "
        "--trust-remote-code --gpu-memory-utilization 0.9 --tool-call-parser qwen3_xml --reasoning-parser qwen3 "
        "--generation-config vllm",
        tensor_parallel=4, memory_fraction=0.9, use_generation_config=False,
    )._replace(name="mimo_v2_flash", port=9001),
    "KServe's LLMInferenceService": recipe(
        "/mnt/models",
        "--served-model-name Qwen/Qwen3-Coder publishers/team/models/Qwen/Qwen3-Coder --port 8000 "
        "--disable-access-log-for-endpoints /health,/metrics,/ping --shutdown-timeout 40 "
        "--enable-auto-tool-choice --tool-call-parser=qwen3_coder --enable-log-requests --enable-log-outputs",
        aliases=["publishers/team/models/Qwen/Qwen3-Coder"],
    )._replace(name="Qwen/Qwen3-Coder"),
    "KServe's vLLM runtime": Line(
        f"{RUNTIME} --model Qwen/Qwen2-0.5B-Instruct --served-model-name qwen-chat --max-model-len 512 "
        "--dtype bfloat16",
        "Qwen/Qwen2-0.5B-Instruct", "qwen-chat", {"max_context": 512, "dtype": "bfloat16"}, 8080,
    ),
    "KServe's Hugging Face runtime": Line(
        f"{RUNTIME} --model_name=llama2 --model_id=meta-llama/Llama-2-7b-chat-hf",
        "meta-llama/Llama-2-7b-chat-hf", "llama2", {}, 8080,
    ),
}  # fmt: skip
