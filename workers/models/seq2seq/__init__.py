"""Encoder-decoder families that read text."""
