"""x rounded to FP8, times an FP8 matrix, on a GPU that has that arithmetic."""
