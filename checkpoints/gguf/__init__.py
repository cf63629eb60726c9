"""GGUF, the format of llama.cpp: one file, or a few shards, with a config, a tokenizer and the weights."""
