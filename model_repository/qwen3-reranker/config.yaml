model: Qwen/Qwen3-Reranker-0.6B
task: rerank
