"""The worker process: the model and the sampler, one process for each device."""
