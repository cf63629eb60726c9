"""Trained draft heads: small networks that guess a model's next tokens from its own states."""
