"""Reading a checkpoint, from a folder or the hub: its config, its generation defaults and its tensors."""
