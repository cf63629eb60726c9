"""Embedding, classifying and scoring: each request gives one vector in place of tokens."""
