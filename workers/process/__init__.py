"""A worker as a process: its sockets, its start and its loop."""
