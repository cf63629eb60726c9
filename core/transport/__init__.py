"""Sockets, child processes and the machine's limits, as all three kinds of process use them."""
