"""x rounded to FP8, times a packed 4-bit matrix that is widened to FP8 on its way to the tensor cores."""
