"""x times a matrix of packed codes, which are expanded on the way: integers, FP8, or places in a table."""
