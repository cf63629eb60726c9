"""Recordings to text, for Whisper: a window of sound at a time, each an ordinary request to the engine."""
