"""Errors of libraries, in words for users."""


def describe(error: Exception, within: str = "") -> str:
    """The error's message, with a field named as `a.b` where msgspec has `$.a.b`. `within` goes before the name."""
    return str(error).replace("$.", within)
