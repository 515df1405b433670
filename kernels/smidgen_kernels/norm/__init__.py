"""Add a branch to the residual stream, then normalize the sum."""
