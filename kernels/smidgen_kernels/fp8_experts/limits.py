"""Where the Gluon kernel takes over. The model asks too, so this needs no Triton."""


def most_few_rows(experts: int) -> int:
    """Of all the experts together. Up to here, the Triton kernel is the faster."""
    return min(2 * experts, 288)
