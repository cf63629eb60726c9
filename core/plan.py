"""One step as it is put together: the message for the workers, and what the core must remember of it."""

from collections import OrderedDict
from typing import NamedTuple

from tercet.core.jobs import Image, Job, Sequence
from tercet.core.protocol.messages import Counts
from tercet.core.protocol.steps import Encode, Join, Step, image_cache_capacity


class Row(NamedTuple):
    job: Job
    sequence: Sequence
    start: int
    length: int
    samples: int
    drafts: list[int]


class ImageCache:
    """Mirrors the image embeddings that the workers keep between the chunks of a prompt, and between requests."""

    def __init__(self, image_tokens: int, budget: int, max_rows: int) -> None:
        self.image_tokens = image_tokens
        self._capacity = image_cache_capacity(image_tokens, budget, max_rows)
        self.digests: OrderedDict[bytes, None] = OrderedDict()

    def use(self, image: Image, step: Step) -> None:
        self.digests[image.digest] = None
        self.digests.move_to_end(image.digest)
        if len(self.digests) > self._capacity:
            step.dropped_images.append(self.digests.popitem(last=False)[0])


class Plan:
    def __init__(self, budget: int, images: ImageCache) -> None:
        self.budget = budget  # the tokens left to spend
        self.step = Step()
        self.rows: list[Row] = []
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

    def add_images(self, job: Job, start: int, count: int) -> int:
        """Provide the images for the next row's positions. Returns how many of those positions can be computed."""
        size = self._images.image_tokens
        for image in job.images:
            if start - size < image.offset < start + count:
                if image.digest not in self._images.digests:
                    if not self.fits_encoder(size):
                        self.budget = 0  # nobody starts behind it, to compute the same prefix again
                        return max(0, image.offset - start)
                    self.add_encoder(Encode(image.digest, [], image.pixels, []), size)
                self._images.use(image, self.step)
                self.step.splices.append((len(self.rows), image.offset, image.digest))
        return count

    def add_sequence(self, job: Job, sequence: Sequence, slot: int) -> None:
        """Tell the workers what they do not know of this sequence yet."""
        tokens, step = sequence.tokens, self.step
        if sequence.sent == 0:
            step.joins.append(
                Join(
                    slot,
                    list(tokens),
                    job.prompt_length,
                    None if self._joined is job else job.params,  # they may be megabytes
                    sequence.index,
                    sequence.mirostat_mu,
                    job.scored,
                    list(sequence.blocks),
                    job.cross_blocks,
                    job.cross_length,
                )
            )
            self._joined = job
        else:
            if sequence.parent_slot is not None:
                step.forks.append((slot, sequence.parent_slot))
            step.token_edits += [(slot, position, tokens[position]) for position in range(sequence.sent, len(tokens))]
        sequence.sent, sequence.parent_slot = len(tokens), None
        self.jobs.add(job)

    def add_row(self, job: Job, sequence: Sequence, slot: int, count: int, drafts: list[int]) -> None:
        """Compute `count` more of the sequence's own tokens, and then its drafts."""
        start, known, step = sequence.computed, len(sequence.tokens) + sequence.pending, self.step
        samples = 1 + len(drafts) if start + count == known else 0
        if start < max(job.prompt_length, known - 1):
            self.counts.prompt_tokens += count
        self.counts.draft_tokens += len(drafts)
        count += len(drafts)
        step.token_edits += [(slot, position, token) for position, token in enumerate(drafts, known)]
        step.slots.append(slot)
        step.starts.append(start)
        step.counts.append(count)
        step.samples.append(samples)
        self.rows.append(Row(job, sequence, start, count, samples, drafts))
        self.budget -= count
        sequence.computed += count
        if samples and not job.params.use_beam_search:  # a beam's token is the core's choice
            sequence.pending += 1
