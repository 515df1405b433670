"""Choose one token for each row of logits."""
