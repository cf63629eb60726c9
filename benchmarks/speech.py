"""Transcription beside CTranslate2, in turns: python -m benchmarks.speech FOLDER_OF_SHORT_RECORDINGS

Both read the same samples in English, greedily and in float32, all at once. It needs `pip install ctranslate2`.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import ctranslate2
import numpy as np
import transformers

from tercet import LLM
from tercet.frontend.tasks.speech.audio import RATE, read_samples

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="its WAV files, of up to 30 seconds each, are read")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    clips = [np.concatenate(list(read_samples(path, 30))) for path in sorted(args.folder.glob("*.wav"))]
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(args.model).convert(folder, force=True)
        peer = ctranslate2.models.Whisper(folder, compute_type="float32", intra_threads=os.cpu_count())

    def on_peer(sounds: list[np.ndarray]) -> list[str]:
        features = np.ascontiguousarray(processor(sounds, sampling_rate=RATE).input_features)
        results = peer.generate(ctranslate2.StorageView.from_array(features), [PROMPT] * len(sounds), beam_size=1)
        return [processor.decode(result.sequences_ids[0]).strip() for result in results]

    with LLM(args.model, device="cpu") as llm:

        def on_tercet(sounds: list[np.ndarray]) -> list[str]:
            return [result.text for result in llm.transcribe([(sound, RATE) for sound in sounds], language="en")]

        times, texts, rng = {on_tercet: [], on_peer: []}, {}, np.random.default_rng()
        for _ in range(1 + args.rounds):  # the first warms up
            # Noise far below hearing keeps the prefix cache out of it.
            sounds = [clip + rng.normal(0, 1e-6, len(clip)).astype(np.float32) for clip in clips]
            for run, own in times.items():
                began = time.perf_counter()
                texts[run] = run(sounds)
                own.append(time.perf_counter() - began)

    ours, theirs = (own[1:] for own in times.values())
    seconds = sum(map(len, clips)) / RATE
    print(
        f"{len(clips)} recordings, {seconds:.1f} s of sound; the same text in {sum(map(str.__eq__, *texts.values()))}"
    )
    print(f"Tercet {statistics.median(ours):.2f} s, CTranslate2 {statistics.median(theirs):.2f} s")
    print(f"ratios of the rounds: {', '.join(f'{ratio:.2f}' for ratio in sorted(np.divide(theirs, ours)))}")


if __name__ == "__main__":
    main()
