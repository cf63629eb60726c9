"""What a stage may know of its rows: their settings, kept on the host by seq_id, and their tokens on the device."""

import hashlib

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import astuple, replace
from torch import Tensor

from tercet.core.protocol.params import TokenParams
from tercet.ops import Ops
from tercet.workers.sequence import WorkerSequence
from tercet.workers.transfer import Array, upload

COLUMNS = {name: column for column, name in enumerate(TokenParams.__struct_fields__)}
_OFF = {"top_p": 1, "repetition_penalty": 1, "logprobs": -1, "forced_bos_token_id": -1, "forced_eos_token_id": -1}
_UNSET = [_OFF.get(name, 0) for name in COLUMNS]  # what stands for None


class Tables:
    """Host arrays with an entry for each seq_id."""

    def __init__(self, num_seqs: int, num_stages: int) -> None:
        self.sequences = np.empty(num_seqs, object)
        self.settings = np.zeros((num_seqs, len(COLUMNS)))  # every number in `TokenParams`
        self.prompt_lengths = np.zeros(num_seqs, np.int64)
        self.streams = np.zeros(num_seqs, np.uint64)  # a hash of the seed and the sample's index
        self.features = np.zeros(num_seqs, np.int64)  # a bit for each stage that it uses, and the sampler's own
        self.prepared = np.empty((num_seqs, num_stages), object)  # by each stage's `prepare`
        self.beam_candidates = np.zeros(num_seqs, np.int64)

    def assign(self, sequence: WorkerSequence) -> None:
        """Record what tells the sequences of one request apart."""
        digest = hashlib.blake2b(f"{sequence.params.seed} {sequence.index}".encode(), digest_size=8).digest()
        self.streams[sequence.seq_id] = int.from_bytes(digest)
        self.sequences[sequence.seq_id] = sequence
        self.prompt_lengths[sequence.seq_id] = sequence.prompt_length

    def set_params(self, seq_id: int, params: TokenParams) -> None:
        values = zip(astuple(params), _UNSET, strict=True)
        self.settings[seq_id] = [value if isinstance(value, int | float) else unset for value, unset in values]

    def copy(self, seq_id: int, parent: int) -> None:
        for table in vars(self).values():
            table[seq_id] = table[parent]


class SamplingRows(Struct):
    """Some of a step's rows. Arrays are [rows] on the host; tensors are on the device."""

    ops: Ops
    tables: Tables
    history: Tensor  # [seq_ids, max_model_len]
    num_tokens: int  # the ids from here on are the output layer's padding
    failures: dict[int, str]  # by entry; shared by the whole step
    entries: Array  # their places in the step
    seq_ids: Array
    lengths: Array
    stage: int = 0  # whose prepared data they show

    def subset(self, picked: Array, stage: int = 0) -> "SamplingRows":
        return replace(
            self, entries=self.entries[picked], seq_ids=self.seq_ids[picked], lengths=self.lengths[picked], stage=stage
        )

    def __getitem__(self, setting: str) -> Array:
        return np.asarray(self.tables.settings[self.seq_ids, COLUMNS[setting]])

    def upload(self, values: Array, dtype: type = np.int64) -> Tensor:
        return upload(values.astype(dtype, copy=False), self.ops.device)

    def column(self, values: str | Array, dtype: type = np.float32) -> Tensor:
        """[rows, 1]: a setting by its name, or any array with a value for each row."""
        return self.upload(self[values] if isinstance(values, str) else values, dtype)[:, None]

    @property
    def generated(self) -> Array:
        """The length of the output so far."""
        return np.asarray(self.lengths - self.tables.prompt_lengths[self.seq_ids])

    @property
    def sequences(self) -> Array:
        return np.asarray(self.tables.sequences[self.seq_ids])

    @property
    def prepared(self) -> Array:
        return np.asarray(self.tables.prepared[self.seq_ids, self.stage])

    def items(self) -> tuple[Array, Array]:
        """The prepared arrays of all rows end to end, and before them the row that each item belongs to."""
        arrays = self.prepared
        return np.repeat(np.arange(len(arrays)), list(map(len, arrays))), np.concatenate(arrays)

    def recent(self, counts: Array) -> Tensor:
        """[rows, max(counts)] int64: the last `counts` tokens of each row, newest first, and then -1."""
        back = torch.arange(int(counts.max()), device=self.ops.device)
        positions = (self.column(self.lengths - 1, np.int64) - back).clamp_(min=0)
        tokens = self.history[self.column(self.seq_ids, np.int64), positions]
        return tokens.long().masked_fill_(back >= self.column(counts, np.int64), -1)

    def noise_keys(self) -> Array:
        """int64, never 0: a hash of the seed, the sample's index and the position."""
        return (self._hash() | 1).view(np.int64)

    def coins(self) -> Array:
        """Uniform in [0, 1), from the same hash, and independent of the noise."""
        return (_mix(self._hash()) >> 11) * 2.0**-53

    def _hash(self) -> Array:
        return _mix(self.tables.streams[self.seq_ids] + self.lengths.astype(np.uint64) * 0x9E3779B97F4A7C15)

    def fail(self, row: int, message: str) -> None:
        """End the row's request with this error, unless an earlier stage has."""
        self.failures.setdefault(int(self.entries[row]), message)


def _mix(x: Array) -> Array:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return np.asarray(x ^ (x >> 31))
