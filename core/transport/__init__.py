"""Sockets and child processes, as all three kinds of process use them."""
