"""The frontend: text and images to token ids and back, behind Python, HTTP and the command line."""
