model: Qwen/Qwen3-8B-FP8
