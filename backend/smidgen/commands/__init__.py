"""The `smidgen` command line."""
