"""Ollama's API. Its embeddings are in `tasks/pooling/`, and its store of models in `checkpoints/`."""
