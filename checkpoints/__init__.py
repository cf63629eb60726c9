"""What the frontend and the workers both read from a checkpoint: its place, its tokenizer and GGUF's metadata."""
