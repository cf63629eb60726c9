"""Runs a model on the engine's own pools, batches and graphs, without a scheduler or a sampler."""

import math
import random

import numpy as np
import torch
import transformers

from tercet.core.config import EngineConfig
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import NULL_BLOCK, Encode, Join, Splice, Step
from tercet.ops import attach_host, load_ops
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.models.load import load_model
from tercet.workers.parallel import Parallel
from tercet.workers.step.batch import Shape
from tercet.workers.step.model_runner import ModelRunner
from tercet.workers.step.pools import PoolPlan, Pools
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable

BLOCK = 16
CPU = torch.device("cpu")
PROMPTS = [random.Random(length).choices(range(6, 380), k=length) for length in (71, 9, 34)]
SOURCES = [random.Random(length).choices(range(6, 380), k=length) for length in (5, 90, 64)]


def load(folder, backend="reference", dtype=torch.float32, parallel=None, kv_dtype=None, **options):
    config = EngineConfig(model=str(folder), **options)
    ops = load_ops(backend, CPU, dtype, kv_dtype=kv_dtype)
    if config.has_host_experts:
        attach_host(ops)
    return load_model(open_checkpoint(config), ops, config, parallel or Parallel()), ops


def assert_close(ours, theirs, tolerance=1e-4):
    for got, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


@torch.no_grad()
def causal_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return [model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]


@torch.no_grad()
def seq2seq_logits(folder):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    return [
        model(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([prompt])).logits[0]
        for source, prompt in zip(SOURCES, PROMPTS, strict=True)
    ]


class Driver:
    """Holds the prompts, and the results of their encoders. What has not been written to the pool is NaN."""

    def __init__(self, model, ops, prompts, sources=None, images=None):
        spec, count = model.spec, len(prompts)
        plan = PoolPlan(spec, spec)
        groups, length = len(plan.groups), max(map(len, prompts))
        encodes, cross_lengths = self._encodes(spec, count, sources, images)
        width, cross_width = math.ceil(length / BLOCK), math.ceil(max(cross_lengths) / BLOCK)
        pools = Pools(plan, ops, count * (width + cross_width), BLOCK, count)
        pools.kv[:, NULL_BLOCK + 1 :].fill_(torch.nan)
        free = list(range(1, 1 + count * (width + cross_width) * groups))

        self._state_rows = list(range(count, 0, -1)) if plan.is_recurrent else []
        step = Step(encodes=encodes, state_copies=[(row, NULL_BLOCK) for row in self._state_rows])
        for seq_id, (prompt, cross_length) in enumerate(zip(prompts, cross_lengths, strict=True)):
            blocks = [free.pop() for _ in range(width * groups)]
            cross = [free.pop() for _ in range(cross_width)]
            step.joins.append(Join(seq_id, prompt, len(prompt), TokenParams(), 0, None, 0, blocks, cross, cross_length))
            if spec.encoder:
                encodes[seq_id].blocks = cross
        table = SequenceTable(count, length, spec, groups, BLOCK, ops.device)
        self.runner = ModelRunner(model, ops, table, pools, [Shape(count, count, decoding=True)])
        table.update(step)
        self.runner.prepare(step)

        # The tokens of the images, one after another, go where the prompts have marks for them.
        marks = [(row, at) for row, ids in enumerate(prompts) for at, id in enumerate(ids) if id == spec.image_token_id]
        embeddings = self.runner.encoders.embeddings
        tokens = [(digest, first) for digest, image in embeddings.items() for first in range(len(image.states))]
        self._splices = [Splice(*mark, *token, length=1) for mark, token in zip(marks, tokens, strict=False)]

    def states(self, spans, wanted=None):
        """Computes these positions of each prompt."""
        counts = [len(span) for span in spans]
        step = Step(
            seq_ids=list(range(len(spans))),
            starts=[span.start for span in spans],
            counts=counts,
            samples=counts,
            state_rows=self._state_rows,
        )
        rows = StepRows(step)
        splices = [splice for splice in self._splices if splice.position in spans[splice.row]]
        return self.runner.run(rows, rows.sampled if wanted is None else np.array(wanted), splices)

    @staticmethod
    def _encodes(spec, count, sources, images):
        if spec.encoder == "text":
            return [Encode(b"", source, None, []) for source in sources], [len(source) for source in sources]
        pixels = [] if images is None else [image.float().numpy().tobytes() for image in images]
        encodes = [Encode(bytes([number]), [], image, []) for number, image in enumerate(pixels)]
        return encodes, [spec.max_cross_length] * count


@torch.inference_mode()
def run(model, ops, prompts=PROMPTS, sources=None, images=None):
    """Each prompt's logits at every position, from two chunks and then three steps of decoding, which are replayed."""
    driver = Driver(model, ops, prompts, sources, images)
    ends = [[0, len(prompt) // 3, *range(len(prompt) - 3, len(prompt) + 1)] for prompt in prompts]
    steps = []
    for step in range(5):
        spans = [range(end[step], end[step + 1]) for end in ends]
        states = driver.states(spans)
        if len(states):  # on the last stage
            steps.append(model.logits(states).split(list(map(len, spans))))
    return [torch.cat(parts) for parts in zip(*steps, strict=True)]
