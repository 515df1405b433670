"""The largest router that `router.py` takes. The model asks too, so this needs no Triton."""

MOST_LOGITS = 1024
WIDEST_ROUTER = 8192
