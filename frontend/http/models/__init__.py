"""The models of one server.

The operator's words become `offers`, and nothing else is ever loaded. Each offer has an `entry` in the `table`, which
loads and unloads them. A request makes its `choice` among the entries, and holds a lease on one until its reply ends.
"""
