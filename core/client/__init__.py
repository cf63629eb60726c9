"""Talking to a core in token ids. This package needs only pyzmq and msgspec."""

from tercet.core.client.client import Client, TokenResult, Tokens

__all__ = ["Client", "TokenResult", "Tokens"]
