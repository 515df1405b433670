"""The parent's side of adapters: where they come from, their names and versions, and which the workers hold."""
