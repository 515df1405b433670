"""x times an unquantized matrix."""
