"""One step as it is put together: the message for the workers, and what the core must remember of it."""

from msgspec import Struct

from tercet.core.cache.embeddings import ImageCache
from tercet.core.protocol.messages import Counts
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import Encode, Join, Splice, Step
from tercet.core.requests.jobs import Job, PromptImage, Sequence


class PlannedRow(Struct, gc=False):
    """One is made for every token.

    Nothing that it holds leads back to it, so the garbage collector need not see it.
    """

    job: Job
    sequence: Sequence
    start: int
    length: int
    samples: int


class Plan:
    def __init__(self, budget: int, images: ImageCache) -> None:
        self.budget = budget  # the tokens left to spend
        self.step = Step()
        self.rows: list[PlannedRow] = []
        self.jobs: set[Job] = set()
        self.state_tickets: dict[int, bytes] = {}  # by row, from `StateCache.set_aside`
        self.counts = Counts()
        self._images = images
        self._asked_for_experts: Job | None = None  # last
        self._joined: Job | None = None  # whose sequence joined last

    def fits_whole(self, tokens: int) -> bool:
        """For work that cannot be chunked, as an encoder's.

        Over the budget, it runs when no other prompt does.
        """
        return tokens <= self.budget or self.counts.prompt_tokens == 0

    def add_encoder(self, encode: Encode, tokens: int) -> None:
        self.step.encodes.append(encode)
        self.budget -= tokens
        self.counts.prompt_tokens += tokens
        self.counts.encoder_runs += 1

    def whole_images_end(self, job: Job, start: int, end: int) -> int:
        """Where to end a chunk that could go on to `end`, if no image may be split.

        Like encoders, they run whole.
        """
        for image in job.images:
            if image.offset < end < image.end and start < end:
                if start >= image.offset and not self.counts.prompt_tokens:
                    return image.end
                return image.offset
        return end

    def add_images(self, job: Job, start: int, count: int) -> int:
        """Provide the images for the next row's positions.

        Returns how many of those positions can be computed.
        """
        for image in job.images:
            splices = self._splices(image, start, start + count)
            if not splices:
                continue
            if image not in self._images:
                if not (self.fits_whole(image.tokens) and self._images.has_room(image, self.step)):
                    self.budget = 0  # nobody starts behind it, to compute the same prefix again
                    return splices[0].position - start
                self.add_encoder(Encode(image.digest, [], image.pixels, [], image.grid), image.tokens)
            self._images.use(image, self.step)
            self.step.splices += splices
        return count

    def add_sequence(self, job: Job, sequence: Sequence, seq_id: int) -> None:
        """Tell the workers what they do not know of this sequence yet."""
        if sequence.sent == 0:
            self._join(job, sequence, seq_id)
        else:
            if sequence.parent_seq_id is not None:
                self.step.forks.append((seq_id, sequence.parent_seq_id))
            for position in range(sequence.sent, len(sequence.tokens)):
                self.step.token_edits.append((seq_id, position, sequence.tokens[position]))
        sequence.sent = len(sequence.tokens)
        sequence.parent_seq_id = None
        self.jobs.add(job)

    def add_row(self, job: Job, sequence: Sequence, seq_id: int, count: int) -> None:
        """Compute `count` more of the sequence's tokens."""
        step = self.step
        start = sequence.computed
        known = len(sequence.tokens) + sequence.pending
        samples = 1 if start + count == known else 0
        if start < job.prompt_length or start < known - 1:
            self.counts.prompt_tokens += count
        if sequence.reserved:
            step.max_drafts[len(self.rows)] = 0
        if job.needs_prompt_experts and start + count >= job.prompt_length - 1 and self._asked_for_experts is not job:
            step.prompt_experts.append(len(self.rows))
            self._asked_for_experts = job
        step.seq_ids.append(seq_id)
        step.starts.append(start)
        step.counts.append(count)
        step.samples.append(samples)
        if sequence.state:
            step.state_rows.append(sequence.state)
        self.rows.append(PlannedRow(job, sequence, start, count, samples))
        self.budget -= count
        sequence.computed += count
        if job.runs_ahead:
            sequence.pending += samples

    def _join(self, job: Job, sequence: Sequence, seq_id: int) -> None:
        params: TokenParams | None = job.params
        first_token = 0
        if self._joined is job:  # the prompt and the settings may be megabytes, so they are not repeated
            params = None
            first_token = job.prompt_length
        join = Join(
            seq_id=seq_id,
            token_ids=sequence.tokens[first_token:],
            prompt_length=job.prompt_length,
            params=params,
            index=sequence.index,
            sampler_state=sequence.sampler_state,
            score_from=job.scored,
            blocks=list(sequence.blocks),
            cross_blocks=job.cross_blocks,
            cross_length=job.cross_length,
            images=[(image.end, *image.grid) for image in job.images],
            pooling=job.request.pooling,
            adapter_index=job.adapter_index,
            salt=job.salt,
        )
        self.step.joins.append(join)
        self._joined = job

    def _splices(self, image: PromptImage, start: int, end: int) -> list[Splice]:
        """The parts of the image that lie between two positions."""
        if end <= image.offset or image.end <= start:
            return []
        splices = []
        for index, run in enumerate(image.runs):
            part = range(max(start, run), min(end, run + image.run_length))
            if part:
                first = index * image.run_length + part.start - run
                splices.append(Splice(len(self.rows), part.start, image.digest, first, len(part)))
        return splices
