"""The core's record of a request: its sequences, its beams and its drafts."""
