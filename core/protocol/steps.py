"""The private wire between the core (ROUTER) and its workers (DEALER).

A running sequence has a `seq_id` below `max_num_seqs`: its row in the worker's tables. It is sent
once, and later steps carry only what changed. A worker runs steps in the order sent, so a seq_id or
block that one step is done with can be given to another sequence in the next. Each generation of
workers gets a new socket, so no message outlives a restart. An empty frame is only a probe.
"""

from bisect import bisect_left
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from tercet.core.config import EngineConfig
from tercet.core.protocol.controls import Activity, CheckWeights, LoadWeights, ResetPrefixCache, WeightVersion
from tercet.core.protocol.messages import Adapter, EngineInfo, Pooling, TokenLogprobs
from tercet.core.protocol.params import MAX_BEAM_END_IDS, TokenParams
from tercet.core.protocol.provenance import Provenance

NULL_BLOCK = 0  # takes the writes of padding; the pool's blocks, and its rows of recurrent state, count from 1
NO_ADAPTER = 0  # the index of the plain model; those of adapters count from 1
BLOCKS = 0  # the number of the pool of KV blocks
STATES = 1  # and of the pool of recurrent states

Place = tuple[int, int]  # a pool's number, and a block or a row in it


class WorkerMessage(Struct, tag=True, omit_defaults=True):
    pass


class Load(WorkerMessage):
    """The core's answer to `Register`."""

    config: EngineConfig
    rendezvous: str  # torch.distributed's init_method
    adapter_store: str = ""  # a folder on the core's machine for copies of adapters, which outlasts the workers
    commits: dict[str, str] = {}  # those of the earlier workers' `Provenance`
    weights: WeightVersion | None = None  # likewise


class CompileConstraint(WorkerMessage):
    """The worker that samples compiles it off the step loop, and holds it until its command's key is released."""

    constraint: dict[str, Any]


class LoadAdapter(WorkerMessage):
    """Replace the adapter at an index."""

    index: int
    adapter: Adapter


class SetActivity(WorkerMessage):
    """Give up the memory that is asleep, and take back the rest. If one worker cannot, all stay as they were."""

    activity: Activity


class CacheEntry(NamedTuple):
    """A block of KV, or a row of recurrent state."""

    pool: int
    name: bytes  # in the prefix cache
    place: int = NULL_BLOCK

    @property
    def key(self) -> bytes:
        return bytes([self.pool]) + self.name


class Offload(WorkerMessage):
    """Copy these to the store, or mark them as used if it has them. The last counts as the most recent."""

    entries: list[CacheEntry]
    withdrawn: list[Place] = []  # as in `Step`, and applied first


class FindOffloaded(WorkerMessage):
    """The answer says which of these the store lacks."""

    entries: list[CacheEntry]


class LoadOffloaded(WorkerMessage):
    """Copy these from the store to their places, which no later step uses until the answer has come."""

    entries: list[CacheEntry]


OffloadAction = Offload | FindOffloaded | LoadOffloaded
Action = CompileConstraint | LoadAdapter | OffloadAction | ResetPrefixCache | SetActivity | CheckWeights | LoadWeights


class WorkerCommand(WorkerMessage):
    """Anything but a step.

    It acts between the steps around it, and every worker answers with `CommandDone`.
    """

    key: int  # never used twice
    action: Action


class Release(WorkerMessage):
    """No later step needs what this command made.

    If it is still being made, that stops, and no answer comes.
    """

    key: int


class Join(Struct, array_like=True):
    """A sequence takes a seq_id.

    Without `params`, it has the settings and the prompt of the join before it.
    """

    seq_id: int
    token_ids: list[int]  # the prompt, unless it is repeated, and the output so far
    prompt_length: int
    params: TokenParams | None  # with defaults and a seed filled in
    index: int  # which of its request's samples
    sampler_state: float | None  # its last entry of `StepResult.sampler_states`
    score_from: int  # the first position whose logits are still needed for prompt logprobs
    blocks: list[int]  # its table: for each block of tokens, an entry for each group of layers
    cross_blocks: list[int]
    cross_length: int
    images: list[tuple[int, int, int]] = []  # (the position after it, rows, columns), for rotary positions
    pooling: Pooling | None = None  # its one sampled position then gives a vector, and no token
    adapter_index: int = NO_ADAPTER
    salt: bytes = b""  # a digest of its cache salt and its adapter


class Encode(Struct, array_like=True):
    """Run the encoder.

    Its keys and values go to `blocks`; without any, its embeddings are kept under `digest`.
    """

    digest: bytes
    token_ids: list[int]
    image: bytes | None
    blocks: list[int]
    grid: tuple[int, int] = (1, 1)  # the image's rows and columns of cells
    adapter_index: int = NO_ADAPTER


class Splice(NamedTuple):
    """Consecutive tokens of a row that stand for consecutive tokens of an image."""

    row: int
    position: int
    digest: bytes
    first: int  # among the image's tokens
    length: int


class Step(WorkerMessage):
    """Applied in the order of the fields."""

    withdrawn: list[Place] = []  # entries of an `Offload` that may change from now on, so an unfinished copy is void
    answers: list[tuple[bytes, list[int]]] = []  # (salt, output) of sequences that have ended, for suffix drafts
    joins: list[Join] = []
    forks: list[tuple[int, int]] = []  # (seq_id, the seq_id that it becomes a copy of)
    token_edits: list[tuple[int, int, int]] = []  # (seq_id, position, token), of those that the core chose
    block_edits: list[tuple[int, int, int]] = []  # (seq_id, entry of its table, block)
    block_copies: list[tuple[int, int]] = []  # (to, from); none is read after it is written
    state_copies: list[tuple[int, int]] = []  # (to, from), one after another; the null row gives zeros
    dropped_images: list[bytes] = []  # embeddings that the cache gives up
    encodes: list[Encode] = []
    # Columns with a row for each sequence that computes.
    seq_ids: list[int] = []
    starts: list[int] = []  # the first position
    counts: list[int] = []
    samples: list[int] = []  # how many of its last positions are sampled: 0 or 1, before drafts are added
    state_rows: list[int] = []  # the recurrent state that it updates, if the model has any
    splices: list[Splice] = []
    # By row: it has blocks for so many draft tokens behind its one, which may be 0. Such a row
    # computes its sequence's last token. That lies after its start if the step before accepted
    # drafts, which the core does not know yet.
    max_drafts: dict[int, int] = {}
    prompt_experts: list[int] = []  # the rows whose prompt's experts are wanted


ToWorker = Load | WorkerCommand | Release | Step


class Register(WorkerMessage):
    rank: int
    address: str | None = None  # a free host:port of this worker's, when workers are on several machines


class PassCosts(Struct):
    """How long a model's passes took."""

    tokens: list[int]  # ascending from 1
    times: list[float]  # in seconds, at the start of a sequence
    key_seconds: float  # more for each key that a token attends to

    def seconds(self, tokens: float, keys: float = 0) -> float:
        sizes = self.tokens
        times = self.times
        above = bisect_left(sizes, tokens)
        if above == len(sizes):
            seconds = times[-1] * tokens / sizes[-1]
        elif above:
            slope = (times[above] - times[above - 1]) / (sizes[above] - sizes[above - 1])
            seconds = times[above] - slope * (sizes[above] - tokens)
        else:
            seconds = times[0]
        return seconds + keys * self.key_seconds


class DraftCosts(Struct):
    model: PassCosts
    draft_model: PassCosts | None = None
    stall: float = 0.0  # the seconds that a GPU idles before a step with `max_drafts`, if the proposer must wait
    # The longest draft of a trained head, which a checkpoint may bring unasked. `draft_model` then has its passes, by
    # their sequences. It never has to catch up.
    head_length: int = 0
    one_pass: bool = False  # gives a whole draft


class Ready(WorkerMessage):
    """It comes again if the size of the weights changes."""

    info: EngineInfo
    draft_costs: DraftCosts | None = None  # if it has a proposer
    provenance: Provenance = Provenance()
    times_steps: bool = False  # on a CPU, where the host's time is the step's


class Failed(WorkerMessage):
    """The worker cannot load, and exits."""

    message: str


class Progress(WorkerMessage):
    """Sent every second, on a socket of its own.

    A busy worker whose counter stands still is hung.
    """

    rank: int
    counter: int


class OffloadReport(Struct, omit_defaults=True):
    missing: list[int] = []  # the indexes of the entries that were not found, or not loaded
    saved_bytes: int = 0
    loaded_bytes: int = 0
    failures: int = 0

    def __add__(self, other: "OffloadReport") -> "OffloadReport":
        """Each worker has a part of every entry, so what one of them lacks is missing."""
        return OffloadReport(
            sorted({*self.missing, *other.missing}),
            self.saved_bytes + other.saved_bytes,
            self.loaded_bytes + other.loaded_bytes,
            self.failures + other.failures,
        )


class CommandDone(WorkerMessage):
    """A second one, with an error, says that what the command made has been lost."""

    key: int
    error: str | None = None
    report: OffloadReport | None = None  # for an `OffloadAction`


class Candidate(Struct, array_like=True):
    """A way to extend a beam."""

    token_id: int
    score: float  # its logprob after penalties and processors
    logprob: float  # raw
    details: TokenLogprobs | None
    routed_experts: bytes = b""  # the core notes those of its beam's last token


class StepResult(WorkerMessage):
    # Columns with an entry for each sampled position, in the order of the step's rows. The dicts
    # are by entry.
    token_ids: list[int] = []  # meaningless for a beam or a failure
    logprobs: list[float] = []  # raw
    details: dict[int, TokenLogprobs] = {}
    candidates: dict[int, list[Candidate]] = {}  # a beam's best, best first, without banned ones
    sampler_states: dict[int, float] = {}  # what the sampler remembers after this token, if anything
    failures: dict[int, str] = {}
    routed_experts: list[bytes] = []  # with enable_return_routed_experts
    vectors: list[bytes] = []  # from a model that pools, in place of the other columns
    # By row. A logprob of NaN means that the model's logits were not finite.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
    prompt_experts: dict[int, bytes] = {}
    drafts: dict[int, tuple[int, int]] = {}  # by row: the tokens proposed, each with one more entry, and those accepted
    draft_passes: list[tuple[int, int]] = []  # a draft model's: their tokens, and the keys that those attended to
    seconds: float = 0.0  # that the host spent on the step


FromWorker = Register | Ready | Failed | Progress | CommandDone | StepResult


def constraint_digest(constraint: dict[str, Any]) -> bytes:
    """Equal for equal constraints.

    The order of a schema's keys counts, as it is the order of the output.
    """
    return sha256(msgspec.msgpack.encode(constraint)).digest()


def beam_candidates(params: TokenParams) -> int:
    """How many of one beam's candidates fill the width even if each end id is among them; 0 without beams."""
    if not params.use_beam_search:
        return 0
    width = params.best_of or params.n
    return width + min(width * len(set(params.end_token_ids)), MAX_BEAM_END_IDS)
