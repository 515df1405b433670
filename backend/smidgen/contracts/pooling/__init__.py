"""Pooling, by which a model gives one vector for a text in place of generating: an embedding, or scores."""
