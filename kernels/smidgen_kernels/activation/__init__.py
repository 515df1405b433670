"""The activation of an MLP, gated or not."""
