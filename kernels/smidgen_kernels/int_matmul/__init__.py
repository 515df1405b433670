"""x times a matrix of 4- or 8-bit codes, each group of inputs with its own scale and zero point."""
