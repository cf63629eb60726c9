"""A counter that moves while the worker works, so that the core can tell a long step from a hang."""

counter = 0


def tick() -> None:
    global counter
    counter += 1
