"""The core process: scheduling, KV blocks and sequence state. It loads no tensor library."""
