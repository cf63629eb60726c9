"""Pictures and pages to the tiles of pixels that a model reads, and to their places in a prompt.

The engine sees an image as a grid of cells, and an image of a fixed size as one cell. Workers keep
the embeddings of recent images, up to a number of tokens, and the core says which to drop. So a
prompt can be cut in the middle of an image, unless the image's tokens attend to each other in both
directions, as Gemma 3's do. Such an image runs whole, as an encoder does.

Rotary positions are separate from KV positions, because in Qwen's models an image takes fewer of
them than it has tokens. Every family with images in its prompts is a native text model and
transformers' vision tower (`workers/models/vision/`).
"""
