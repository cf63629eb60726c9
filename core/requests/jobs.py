"""A request inside the core, and the sequences that it owns."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from tercet.core.protocol.capacity import cross_length, image_grids, most_blocks
from tercet.core.protocol.controls import FIRST_VERSION
from tercet.core.protocol.messages import EngineInfo, Request
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import NO_ADAPTER, Candidate, constraint_digest
from tercet.core.protocol.validation import image_runs
from tercet.core.requests.acceptance import Acceptance

CRASHES_BEFORE_ISOLATION = 2


class PromptImage(NamedTuple):
    digest: bytes
    pixels: bytes
    grid: tuple[int, int]  # rows and columns
    runs: list[int]  # where each row begins in the prompt
    run_length: int

    @property
    def tokens(self) -> int:
        return len(self.runs) * self.run_length

    @property
    def offset(self) -> int:
        return self.runs[0]

    @property
    def end(self) -> int:
        return self.runs[-1] + self.run_length


@dataclass(slots=True, eq=False)
class Sequence:
    index: int
    tokens: list[int]  # the prompt, and the output so far
    pending: int = 0  # tokens that steps in flight will add and later ones may use, besides drafts
    reserved: int = 0  # the draft tokens that they may add
    sampler_state: float | None = None
    hashes: list[bytes] = field(default_factory=list)  # of its first full blocks
    acceptance: Acceptance | None = None  # of its drafts
    ended: bool = False

    # What it holds while it runs. Steps in flight count as done.
    seq_id: int | None = None
    parent_seq_id: int | None = None  # a fork that the worker has yet to hear of
    sent: int = 0  # the tokens that the worker knows
    computed: int = 0  # the tokens whose KV is in `blocks`
    blocks: list[int] = field(default_factory=list)
    published: int = 0  # the blocks that the cache knows
    state: int = 0  # the row of its recurrent state after `computed` tokens
    drafted: int = 0  # about how many of its tokens a draft model has read

    # A beam's.
    score: float = 0.0
    trail: list[Candidate] = field(default_factory=list)  # one for each output token
    candidates: list[Candidate] | None = None  # for its next token, until every beam has them


class Job:
    def __init__(
        self,
        key: int,
        client: Hashable,
        request: Request,
        params: TokenParams,
        info: EngineInfo,
        size: int,
        runs_ahead: bool,
    ) -> None:
        self.key = key  # the engine's own id, in order of arrival
        self.client = client
        self.id = request.id
        self.priority = request.priority
        self.request = request
        self.params = params
        self.size = size  # in bytes
        self.runs_ahead = runs_ahead  # whether a step may use its tokens before the core has them
        self.prompt_length = len(request.prompt_token_ids)
        self.max_tokens = params.max_tokens or 0
        self.max_positions = self.prompt_length + self.max_tokens - 1  # a sequence never computes its last token
        self.width = params.best_of or 1
        self.end_ids = frozenset(params.end_token_ids)
        self.cross_length = cross_length(request, info)
        self._info = info
        self.constraint_digest: bytes | None = None
        if params.structured_outputs:
            self.constraint_digest = constraint_digest(params.structured_outputs)

        self.salt = _salt(request)
        self.images = _images(request, info, self.salt)  # those that stand in the prompt
        # Names the encoder's input, and starts the chain of the decoder's block hashes.
        self.root = digest(self.salt, packed(request.encoder_token_ids))
        if info.encoder == "image":
            self.root = self.images.pop().digest

        self.sequences = _first_sequences(request, params)  # the live ones
        self.hypotheses: list[tuple[float, list[Candidate]]] = []  # ended beams and their scores, best first
        self.scored = _first_unscored(request, params)  # the prompt logprobs that are delivered, or not wanted
        self.weight_version = FIRST_VERSION  # as its client last heard
        self.spans_versions = False
        self.needs_prompt_experts = info.routed_experts is not None
        self.started = False
        self.running = False
        self.finished = False
        self.num_crashes = 0  # the crashes that it was part of since its last token

        # What it holds while it runs.
        self.forked = False  # until then its first sequence computes the prompt for all
        self.spare_seq_ids: list[int] = []
        self.cross_blocks: list[int] = []
        self.adapter_index = NO_ADAPTER
        self.branch = 0  # where its tokens left those that were cached

    @property
    def rank(self) -> tuple[int, int]:
        """Lower runs earlier."""
        return self.priority, self.key

    @property
    def must_run_alone(self) -> bool:
        return self.num_crashes >= CRASHES_BEFORE_ISOLATION

    @property
    def num_seqs(self) -> int:
        if self.params.use_beam_search:
            return self.width
        return len(self.sequences)

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.scored < self.prompt_length - 1

    @property
    def worst_blocks(self) -> int:
        return most_blocks(self.prompt_length, self.max_tokens, self.width, self.cross_length, self._info)

    @property
    def next_blocks(self) -> int:
        """The most blocks that it takes to give each sequence one more token."""
        output = max(len(sequence.tokens) for sequence in self.sequences) - self.prompt_length
        output = min(output + 1, self.max_tokens)
        return most_blocks(self.prompt_length, output, self.num_seqs, self.cross_length, self._info)


def _salt(request: Request) -> bytes:
    salt = sha256(request.cache_salt.encode()).digest()
    if request.adapter is None:
        return salt
    # By its contents, as a name may come to stand for other weights.
    return digest(salt, sha256(request.adapter.digest.encode()).digest())


def _images(request: Request, info: EngineInfo, salt: bytes) -> list[PromptImage]:
    runs = [[0]] if info.encoder == "image" else image_runs(request, info)
    images = []
    for pixels, grid, starts in zip(request.images, image_grids(request, info), runs, strict=True):
        _, columns = grid
        name = digest(salt, packed(list(grid)), pixels)
        images.append(PromptImage(name, pixels, grid, starts, columns * info.image_tokens))
    return images


def _first_sequences(request: Request, params: TokenParams) -> list[Sequence]:
    prompt = request.prompt_token_ids
    if request.resume is not None and request.resume.samples:  # it is now as if it had been preempted
        return [
            Sequence(sample.index, prompt + sample.token_ids, sampler_state=sample.sampler_state)
            for sample in request.resume.samples
        ]
    if params.use_beam_search:  # beams begin as one, and fork once they differ
        return [Sequence(0, list(prompt))]
    return [Sequence(index, list(prompt)) for index in range(params.best_of or 1)]


def _first_unscored(request: Request, params: TokenParams) -> int:
    if params.prompt_logprobs is None:
        return len(request.prompt_token_ids) - 1
    if request.resume is not None:
        return request.resume.num_prompt_logprobs
    return 0


def digest(*parts: bytes) -> bytes:
    hasher = sha256()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def packed(tokens: list[int]) -> bytes:
    return array("i", tokens).tobytes()
