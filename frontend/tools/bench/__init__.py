"""`tercet bench`: throughput and latency on fixed workloads."""
