"""What a model would need, from its configs and tensor headers alone. `report` and `shares` need no torch."""
