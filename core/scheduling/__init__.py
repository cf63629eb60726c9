"""Which tokens each step computes, and what its result does to the requests."""
