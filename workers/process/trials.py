"""Steps that belong to no request, for start-up to measure and to compile with. They lie wholly in the null block."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import NO_ADAPTER, NULL_BLOCK, Encode, Join, Step, StepResult
from tercet.workers.step.runner import Runner

TRIAL_IMAGE = b""  # its digest


class TrialRow(NamedTuple):
    """The last `length` tokens of a prompt, of which the last `samples` are sampled."""

    prompt: list[int]
    length: int
    samples: int
    params: TokenParams


class Trials:
    def __init__(self, runner: Runner, *, adapted: bool) -> None:
        """If `adapted`, all tokens have an empty adapter, which takes the same work as any other."""
        self._runner = runner
        self._spec = runner.model.spec
        self._adapter_index = NO_ADAPTER + 1 if adapted else NO_ADAPTER

    def step(self, rows: Sequence[TrialRow], encodes: Sequence[Encode] = ()) -> Step:
        step = Step(encodes=list(encodes))
        for seq_id, row in enumerate(rows):
            step.joins.append(self.join(seq_id, row.prompt, row.params))
            step.seq_ids.append(seq_id)
            step.starts.append(len(row.prompt) - row.length)
            step.counts.append(row.length)
            step.samples.append(row.samples)
        return step

    def join(self, seq_id: int, prompt: list[int], params: TokenParams) -> Join:
        """With the longest input that an encoder takes."""
        return Join(
            seq_id=seq_id,
            token_ids=prompt,
            prompt_length=len(prompt),
            params=params,
            index=0,
            sampler_state=None,
            score_from=0,
            blocks=self._blocks(len(prompt)),
            cross_blocks=self._blocks(self._spec.max_cross_length),
            cross_length=self._spec.max_cross_length,
            adapter_index=self._adapter_index,
        )

    def text(self, length: int) -> Encode:
        return Encode(b"", [0] * length, None, self._blocks(length), adapter_index=self._adapter_index)

    def image(self, rows: int, columns: int) -> Encode:
        """Of so many cells. Unless it is for cross-attention, its embeddings are kept until `drop_image`."""
        assert self._spec.image_shape is not None
        pixels = bytes(4 * rows * columns * math.prod(self._spec.image_shape))
        return Encode(TRIAL_IMAGE, [], pixels, self._blocks(self._spec.max_cross_length), (rows, columns))

    def drop_image(self) -> int:
        """Returns the bytes that it took for a token."""
        image = self._runner.model_runner.encoders.embeddings.pop(TRIAL_IMAGE, None)
        if image is None:
            return 0
        return image.states[0].nbytes

    def run(self, step: Step) -> StepResult:
        return self._runner.sample(self._runner.forward(step)).finish()

    def _blocks(self, tokens: int) -> list[int]:
        count = math.ceil(tokens / self._runner.config.block_size) * len(self._runner.plan.groups)
        return [NULL_BLOCK] * count
