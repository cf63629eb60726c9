"""Whisper. A window of sound reaches it as an image of one channel: its log-mel spectrogram."""

import msgspec
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.core.protocol.messages import SpeechInfo
from tercet.ops import Weight
from tercet.workers.layers import Builder, Matrix
from tercet.workers.models.seq2seq import bart

KERNEL = 3  # of both convolutions
STRIDE = 2  # of the second
ENGLISH_ONLY_VOCABULARY = 51_864


class WhisperConfig(Struct):
    vocab_size: Count = 51_865
    num_mel_bins: Count = 80
    max_source_positions: Count = 1500
    max_target_positions: Count = 448
    eos_token_id: int = 50_256


class WhisperGeneration(Struct):
    """Older fine-tunes lack some of these."""

    no_timestamps_token_id: int | None = None
    max_initial_timestamp_index: int | None = None
    begin_suppress_tokens: list[int] | None = None
    is_multilingual: bool | None = None
    language: str | None = None


class Whisper(bart.BartDecoder):
    def __init__(self, build: Builder) -> None:
        config, prefix = msgspec.convert(build.checkpoint.config, WhisperConfig), build.prefix("model.")
        fixed = {"max_position_embeddings": config.max_target_positions, "layernorm_embedding": False}
        text = msgspec.convert(build.checkpoint.config | fixed | {"scale_embedding": False}, bart.BartConfig)
        build.narrows_floats = True
        super().__init__(build, text, f"{prefix}decoder", "proj_out")

        name, hidden, length = f"{prefix}encoder", text.d_model, config.max_source_positions
        self.first = _convolution(build, f"{name}.conv1", hidden, config.num_mel_bins)
        self.second = _convolution(build, f"{name}.conv2", hidden, hidden)
        self.positions = build.keep(build.matrix(f"{name}.embed_positions", length, hidden).floats(), self.ops.dtype)
        self.encoder = bart.layer_stack(build, text, name, "encoder")
        self.spec = self.describe(
            text.vocab_size,
            build.max_model_len(config.max_target_positions),
            encoder="image",
            decoder_prompt=[build.checkpoint.decoder_start],
            prompts_need_start=False,  # earlier text stands before it
            image_shape=(1, config.num_mel_bins, STRIDE * length),
            image_tokens=length,
            speech=_speech_info(build, config),
        )

    def encode_image(self, pixels: Tensor) -> Tensor:
        ops, frames = self.ops, pixels[0].T.to(self.ops.dtype)  # [frames, mel bins]
        states = ops.linear(_neighbours(frames, 1), self.first, "gelu")
        states = ops.linear(_neighbours(states, STRIDE), self.second, "gelu")
        return self.encoder.encode(ops.add(states, self.positions), [len(states)])


def _convolution(build: Builder, name: str, outputs: int, inputs: int) -> Weight:
    """The matrix that does to `_neighbours` what this convolution does to the frames."""
    kernel = build.tensors.read(f"{name}.weight", outputs, inputs, KERNEL)
    return build.pack(Matrix(kernel.transpose(1, 2).flatten(1), build.tensors.read(f"{name}.bias", outputs)))


def _neighbours(frames: Tensor, stride: int) -> Tensor:
    """[frames, width] -> [frames / stride, 3 * width]: a frame between the ones before and after it."""
    padded = F.pad(frames, (0, 0, 1, 1)).flatten()
    return padded.unfold(0, KERNEL * frames.shape[1], stride * frames.shape[1]).contiguous()


def _speech_info(build: Builder, config: WhisperConfig) -> SpeechInfo:
    given = msgspec.convert(build.checkpoint.generation_config, WhisperGeneration)
    timestamps = config.max_source_positions + 1  # which end the vocabulary
    multilingual = given.is_multilingual
    initial = given.max_initial_timestamp_index
    return SpeechInfo(
        end_token_id=config.eos_token_id,
        no_timestamps_token_id=given.no_timestamps_token_id or config.vocab_size - timestamps - 1,
        max_initial_timestamp=timestamps if initial is None else initial,
        begin_suppress_token_ids=[id_ for id_ in given.begin_suppress_tokens or () if 0 <= id_ < config.vocab_size],
        multilingual=config.vocab_size != ENGLISH_ONLY_VOCABULARY if multilingual is None else multilingual,
        language=given.language,
        max_audio_seconds=build.config.max_audio_seconds,
    )
