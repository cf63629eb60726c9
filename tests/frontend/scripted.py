"""An `Engine` whose core is the test: it feeds the listeners chosen tokens."""

from concurrent.futures import Future
from functools import cache
from unittest import mock

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tercet.core.client.launchers import RunningCores
from tercet.core.protocol import messages as wire
from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.params import SamplingParams, TokenParams
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.replicas import Replicas
from tests.checkpoints import CHAT_TEMPLATE, tiny_tokenizer


@cache
def tokenizer_named(name):
    if name == "tiny":
        return tiny_tokenizer(chat_template=CHAT_TEMPLATE)
    if name == "tiny-encoder":
        return tiny_tokenizer("<s> $A </s>")
    if name == "llama2":
        return byte_fallback_tokenizer()
    return transformers.AutoTokenizer.from_pretrained(name)


def byte_fallback_tokenizer():
    """As Llama 2's: a space is ▁ and joins the next word, and whatever has no token is spelled in bytes."""
    merges = [("▁", "a"), ("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o"), ("▁", "hello"), ("a", "b"), ("c", "d")]
    merges.append(("ab", "cd"))
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehlo.é", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


class ScriptedCore:
    """Stands where a `Connection` does."""

    def __init__(self, info, after_outputs, on_end):
        self.info, self.after_outputs, self.on_end, self.error = info, after_outputs, on_end, None
        self.requests, self.open, self.aborts, self.subscribers = [], {}, [], []
        self.controls = []
        self.on_submit = lambda request: None
        self.recovering, self.silent, self.started = False, False, set()

    def submit(self, request, listener):
        self.requests.append(request)
        self.open[request.id] = listener
        self.on_submit(request)

    def abort(self, request_id, index=None):
        self.aborts.append((request_id, index))

    def emit(self, tokens, index=0, logprob=-1.0, request=0):
        """One step that brings these tokens."""
        listener = self.open[request]
        if request not in self.started:
            self.started.add(request)
            listener.on_start(0)
        for token in tokens:
            listener.on_token(index, token, logprob, wire.TokenLogprobs(logprob, 2, [7, token], [-0.5, logprob]))
        self.after_outputs()

    def end(self, reason="length", index=0, request=0, **fields):
        self.open[request].on_end(wire.Ended(request, index, reason, **fields))
        self.after_outputs()

    def finish(self, error=None, request=0):
        self.open.pop(request).on_finish(error)
        self.after_outputs()

    def stats(self):
        counts = dict.fromkeys(wire.Stats.__struct_fields__, len(self.open))
        total = wire.Counts(generated_tokens=len(self.requests))
        reply = Future()
        reply.set_result(wire.Stats(**counts | {"state": "ready", "step": total, "total": total, "replicas": []}))
        return reply

    def control(self, action):
        self.controls.append(reply := Future())
        return reply

    def subscribe(self, callback):
        self.subscribers.append(callback)
        return lambda: self.subscribers.remove(callback)

    def close(self):
        pass

    def die(self):
        self.error = EngineError("It has died.")
        for request in list(self.open):
            self.finish(self.error, request)
        self.on_end()


def engine_info(tokenizer, **fields):
    eos = [] if tokenizer is None else [tokenizer.eos_token_id]
    numbers = ("max_num_batched_tokens", "max_queued_requests", "num_kv_blocks", "weight_bytes", "kv_bytes")
    usual = dict.fromkeys(numbers, 100_000) | dict.fromkeys(("model", "model_type", "tokenizer"), "scripted")
    usual |= {"revision": None, "vocab_size": 400 if tokenizer is None else len(tokenizer) + 8, "max_model_len": 512}
    usual |= {"defaults": TokenParams(eos_token_ids=eos), "max_logprobs": 20, "max_num_seqs": 16, "block_size": 16}
    usual |= {"device": "cpu", "dtype": "float32", "ops_backend": "reference", "max_image_pixels": 80_000_000}
    return wire.EngineInfo(**wire.TEXT_DECODER | usual | {"model_digest": "scripted", "logits_processors": []} | fields)


def scripted_engine(tokenizer="tiny", replicas=1, **fields):
    """The engine, and then each of its cores."""
    tokenizer = tokenizer_named(tokenizer) if isinstance(tokenizer, str) else tokenizer
    info, cores = engine_info(tokenizer, **fields), [None] * replicas

    def connect(endpoint, after_outputs, on_end, **_):
        cores[int(endpoint)] = ScriptedCore(info, after_outputs, on_end)
        return cores[int(endpoint)]

    with mock.patch("tercet.frontend.engine.replicas.Connection", connect):
        return Engine(Replicas(RunningCores(list(map(str, range(replicas))))), tokenizer, None, False), *cores


def play(tokens, tokenizer="tiny", prompt="a", reason="length", info=None, **params):
    """Emit a token a step. Returns the text of each delta and the whole output, which must agree."""
    engine, core = scripted_engine(tokenizer, **info or {})
    stream = engine.submit(engine.prepare(prompt, SamplingParams(**params)))
    reader, deltas = iter(stream), []
    for token in tokens:
        core.emit([token])
        if not core.aborts:
            deltas.append(next(reader).outputs[0])
    core.end("abort" if core.aborts else reason)
    core.finish()
    deltas += [delta.outputs[0] for delta in reader]
    whole = stream.result().outputs[0]
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [whole.finish_reason]
    return [delta.text for delta in deltas], whole
