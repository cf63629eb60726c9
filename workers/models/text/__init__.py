"""Decoder-only families."""
