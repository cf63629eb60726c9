"""What the workers keep between steps, as the core accounts for it: KV blocks and image embeddings."""
