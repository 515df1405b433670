"""Vision towers, which turn an image into embeddings for the decoder. Only `towers` imports transformers."""
