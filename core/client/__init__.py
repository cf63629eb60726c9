"""Talking to a core in token ids. This package needs only pyzmq and msgspec.

A launcher says where each replica's core listens: it starts children, lists cores that already run,
or reads what Ray has placed. Ray's driver runs in a child process, because it would take over the
frontend's signals, and end it if the cluster's head died. No token passes through Ray.
"""

from tercet.core.client.client import Client, TokenResult, Tokens

__all__ = ["Client", "TokenResult", "Tokens"]
