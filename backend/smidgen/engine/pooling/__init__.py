"""The engine's part of embedding and reranking: texts to prompts, and pooled vectors to results."""
