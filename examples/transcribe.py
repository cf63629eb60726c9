"""A recording's text, with the time at which each part is said: transcribe.py talk.mp3"""

import sys

from tercet import LLM

if len(sys.argv) != 2:
    sys.exit(__doc__)

with LLM("openai/whisper-tiny") as llm:
    for segment in llm.stream_transcription(sys.argv[1], timestamps=True):
        print(f"{segment.start:7.2f} {segment.text.strip()}")
