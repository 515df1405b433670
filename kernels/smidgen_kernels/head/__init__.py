"""The logits of only those tokens that can be drawn, found by an 8-bit copy of the head and a bound on its error."""
