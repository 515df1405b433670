"""Add to a projection what each token's own LoRA adapter changes."""
