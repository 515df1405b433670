"""The process that holds the model. The engine starts it, and never imports it."""
