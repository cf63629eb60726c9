"""One step as it is put together: the message for the workers, and what the core must remember of it."""

from msgspec import Struct

from tercet.core.cache.images import ImageCache
from tercet.core.protocol.messages import Counts
from tercet.core.protocol.steps import Encode, Join, Splice, Step
from tercet.core.requests.jobs import Image, Job, Sequence


class PlannedRow(Struct, gc=False):
    """One is made for every token. Nothing that it holds leads back to it, so the garbage collector need not see it."""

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
        self.counts = Counts()
        self._images = images
        self._joined: Job | None = None  # whose sequence joined last

    def fits_encoder(self, tokens: int) -> bool:
        """An encoder cannot be chunked, so one that is over the budget runs when no other prompt does."""
        return tokens <= self.budget or self.counts.prompt_tokens == 0

    def add_encoder(self, encode: Encode, tokens: int) -> None:
        self.step.encodes.append(encode)
        self.budget -= tokens
        self.counts.prompt_tokens += tokens
        self.counts.encoder_runs += 1

    def whole_images_end(self, job: Job, start: int, end: int) -> int:
        """Where to end a chunk that could go on to `end`, if no image may be split. Like encoders, they run whole."""
        for image in job.images:
            if image.offset < end < image.end and start < end:
                return image.end if start >= image.offset and not self.counts.prompt_tokens else image.offset
        return end

    def add_images(self, job: Job, start: int, count: int) -> int:
        """Provide the images for the next row's positions. Returns how many of those positions can be computed."""
        end = start + count
        for image in job.images:
            if image.offset < end and start < image.end and (splices := self._splices(image, start, end)):
                if image not in self._images:
                    if not (self.fits_encoder(image.tokens) and self._images.has_room(image, self.step)):
                        self.budget = 0  # nobody starts behind it, to compute the same prefix again
                        return splices[0].position - start
                    self.add_encoder(Encode(image.digest, [], image.pixels, [], image.grid), image.tokens)
                self._images.use(image, self.step)
                self.step.splices += splices
        return count

    def _splices(self, image: Image, start: int, end: int) -> list[Splice]:
        splices = []
        for index, run in enumerate(image.runs):
            if part := range(max(start, run), min(end, run + image.run_length)):
                first = index * image.run_length + part.start - run
                splices.append(Splice(len(self.rows), part.start, image.digest, first, len(part)))
        return splices

    def add_sequence(self, job: Job, sequence: Sequence, seq_id: int) -> None:
        """Tell the workers what they do not know of this sequence yet."""
        tokens, step = sequence.tokens, self.step
        if sequence.sent == 0:
            repeats = self._joined is job  # the prompt and the settings may be megabytes
            join = Join(
                seq_id=seq_id,
                token_ids=tokens[job.prompt_length if repeats else 0 :],
                prompt_length=job.prompt_length,
                params=None if repeats else job.params,
                index=sequence.index,
                sampler_state=sequence.sampler_state,
                score_from=job.scored,
                blocks=list(sequence.blocks),
                cross_blocks=job.cross_blocks,
                cross_length=job.cross_length,
                images=[(image.end, *image.grid) for image in job.images],
                pooling=job.request.pooling,
                adapter_slot=job.adapter_slot,
            )
            step.joins.append(join)
            self._joined = job
        else:
            if sequence.parent_seq_id is not None:
                step.forks.append((seq_id, sequence.parent_seq_id))
            step.token_edits += [(seq_id, position, tokens[position]) for position in range(sequence.sent, len(tokens))]
        sequence.sent, sequence.parent_seq_id = len(tokens), None
        self.jobs.add(job)

    def add_row(self, job: Job, sequence: Sequence, seq_id: int, count: int) -> None:
        """Compute `count` more of the sequence's tokens."""
        start, known, step = sequence.computed, len(sequence.tokens) + sequence.pending, self.step
        samples = 1 if start + count == known else 0
        if start < job.prompt_length or start < known - 1:
            self.counts.prompt_tokens += count
        if sequence.reserved:
            step.max_drafts[len(self.rows)] = 0
        step.seq_ids.append(seq_id)
        step.starts.append(start)
        step.counts.append(count)
        step.samples.append(samples)
        if sequence.state:
            step.state_rows.append(sequence.state)
        self.rows.append(PlannedRow(job, sequence, start, count, samples))
        self.budget -= count
        sequence.computed += count
        if samples and not job.params.use_beam_search:  # a beam's token is the core's choice
            sequence.pending += 1
