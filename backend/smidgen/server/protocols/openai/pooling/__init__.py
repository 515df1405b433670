"""The routes of models that pool: OpenAI's embeddings, Cohere's and Jina's rerank, and vLLM's classify."""

from smidgen.server.protocols.openai.pooling.classify import classify
from smidgen.server.protocols.openai.pooling.embeddings import embeddings
from smidgen.server.protocols.openai.pooling.rerank import rerank

__all__ = ["classify", "embeddings", "rerank"]
