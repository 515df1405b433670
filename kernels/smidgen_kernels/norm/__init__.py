"""Add a branch to the residual stream, then RMS-normalize the sum."""
