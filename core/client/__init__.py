"""Talking to a core in token ids. This package needs only pyzmq and msgspec."""
