"""What the engine can be asked to do. Each task is a generator, as `engine/task.py` describes."""
