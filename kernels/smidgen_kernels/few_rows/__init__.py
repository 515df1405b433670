"""Few rows times a matrix, or a token times its experts, in the layouts of the kernels for many rows."""
