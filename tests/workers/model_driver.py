"""Runs a model without the runner."""

import random
from itertools import accumulate

import torch
import transformers

from tercet.core.config import EngineConfig
from tercet.ops import Layout, load_ops
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.models.base import Batch, LayerKV
from tercet.workers.models.load import load_model
from tercet.workers.parallel import Parallel

BLOCK = 16
CPU = torch.device("cpu")
PROMPTS = [random.Random(length).choices(range(6, 380), k=length) for length in (71, 9, 34)]
SOURCES = [random.Random(length).choices(range(6, 380), k=length) for length in (5, 90, 64)]


def load(folder, backend="reference", dtype=torch.float32, parallel=None, **options):
    config = EngineConfig(model=str(folder), **options)
    ops = load_ops(backend, CPU, dtype)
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


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


class Pool:
    """Each sequence has a row of blocks for itself, and another for its encoder's states."""

    def __init__(self, spec, ops, sequences, length):
        width = -(-length // BLOCK)
        self.own, self.cross = ints(range(2 * sequences * width, 0, -1)).view(2, sequences, width)
        blocks, layers = 1 + 2 * sequences * width, spec.kv_specs
        shapes = [(blocks, layer.parts, layer.heads, BLOCK, layer.head_size) for layer in layers]
        self.caches = [torch.full(shape, torch.nan, dtype=ops.kv_dtype) for shape in shapes]
        self.kv = torch.empty(0)
        if len(set(shapes)) == 1:
            self.kv = torch.stack(self.caches)
            self.caches = self.kv.unbind()
        self.states = [torch.zeros(1 + sequences, *shape) for shape in spec.states]
        self.source_lengths = None

    def write_cross(self, model, states, lengths):
        self.source_lengths = ints(lengths)
        model.write_cross(states, self.slots(self.cross, map(range, lengths)), self.kv)

    def slots(self, tables, spans):
        return ints(tables[row, at // BLOCK] * BLOCK + at % BLOCK for row, span in enumerate(spans) for at in span)

    def batch(self, prompts, spans):
        starts, longest = ints(accumulate(map(len, spans), initial=0)), max(map(len, spans))
        slots, layout = (
            self.slots(self.own, spans),
            Layout(starts, ints(span.stop for span in spans), self.own, longest),
        )
        return Batch(
            token_ids=ints(prompt[at] for prompt, span in zip(prompts, spans, strict=True) for at in span),
            positions=ints(at for span in spans for at in span),
            slots=slots,
            layout=layout,
            layer_kv=[LayerKV(cache, slots, layout) for cache in self.caches],
            states=self.states,
            state_rows=ints(range(len(spans), 0, -1)),
            cross=None if self.source_lengths is None else Layout(starts, self.source_lengths, self.cross, longest),
        )


@torch.inference_mode()
def run(model, ops, prompts=PROMPTS, sources=None, images=None):
    """Each prompt's logits at every position, from two chunks and then three steps of decoding, which are replayed."""
    spec = model.spec
    pool = Pool(spec, ops, len(prompts), max(*map(len, prompts), *map(len, sources or ()), spec.image_tokens, 1))
    embeddings = torch.cat([model.encode_image(image) for image in images]) if images is not None else None
    if spec.encoder == "text":
        pool.write_cross(model, model.encode_text(sources), list(map(len, sources)))
    elif spec.encoder == "image":
        pool.write_cross(model, embeddings, [spec.image_tokens] * len(prompts))

    ends = [[0, len(prompt) // 3, *range(len(prompt) - 3, len(prompt) + 1)] for prompt in prompts]
    marks = [(row, at) for row, ids in enumerate(prompts) for at, id in enumerate(ids) if id == spec.image_token_id]
    steps, captured, replay = [], None, None
    for step in range(5):
        spans = [range(end[step], end[step + 1]) for end in ends]
        batch = pool.batch(prompts, spans)
        places = [(row, at) for row, span in enumerate(spans) for at in span]
        if shown := [place for place in places if place in marks]:
            batch.images = torch.tensor([*map(places.index, shown)]), embeddings[[*map(marks.index, shown)]]
        if step < 2 or not model.capturable:
            states = model.forward(batch, pool.kv)
        else:
            if captured is None:
                captured = batch
                replay = ops.capture(lambda batch=batch: model.forward(batch, pool.kv))
            for name in ("token_ids", "positions", "slots"):
                getattr(captured, name).copy_(getattr(batch, name))
            captured.layout.kv_lengths.copy_(batch.layout.kv_lengths)
            states = replay()
        if len(states):  # on the last stage
            steps.append(model.logits(states).split(list(map(len, spans))))
    return [torch.cat(parts) for parts in zip(*steps, strict=True)]
