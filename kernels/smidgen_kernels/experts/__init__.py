"""Send each token to its likeliest experts, and add up what they give."""
