"""Sockets, child processes, the log and the machine's limits, as all three kinds of process use them."""
