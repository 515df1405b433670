"""Draft heads: small networks that draft from the served model's hidden states."""
