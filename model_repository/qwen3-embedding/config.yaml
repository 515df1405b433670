model: Qwen/Qwen3-Embedding-0.6B
