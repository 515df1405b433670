"""The architecture's description, and the one decoder that runs it."""
