"""Recordings to text, for Whisper: a window of sound at a time, each an ordinary request to the engine.

The frontend cuts a recording into windows, and sends each one's spectrogram to the core as it would
send an image, so the scheduler knows nothing of speech. A window's language, text and retries are
requests that share its cross-attention blocks. Only the rules for timestamps run in the worker, as
a stage of the sampler.

Only as many windows are begun as the KV pool can keep between those requests. Recordings take turns
a window at a time, so a clip does not wait behind hours of sound.
"""
