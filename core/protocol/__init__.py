"""What the processes say to each other.

`messages` is the public wire between clients and the core, and `steps` the private one between the
core and its workers. `params` holds a request's settings, and `validation` the one check that every
request passes.
"""
