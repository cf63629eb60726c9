"""`tercet verify`: this engine's results beside those of transformers."""
