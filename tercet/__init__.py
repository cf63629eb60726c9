"""Tercet: an inference engine for language models."""
