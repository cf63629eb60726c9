"""Pictures and pages to the tiles of pixels that a model reads, and to their places in a prompt."""
