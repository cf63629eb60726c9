"""A worker without a model. Each KV slot holds a hash of all that it depends on, and every read is checked."""

import math
import random
import threading

import msgspec
import zmq

from tercet.core.protocol import steps
from tercet.core.protocol.capacity import image_cache_capacity
from tercet.core.protocol.messages import TEXT_DECODER, EngineInfo, TokenLogprobs
from tercet.core.protocol.params import TokenParams
from tercet.core.transport.sockets import open_dealer

VOCAB = 12
EOS = 0
IMAGE_TOKEN = VOCAB - 1
IMAGE_TOKENS = 5
FAILING_SEED = 13  # such a request's third token fails


def make_info(**changes):
    fields = {
        "model": "scripted",
        "model_type": "scripted",
        "tokenizer": "scripted",
        "revision": None,
        "vocab_size": VOCAB,
        "max_model_len": 96,
        "defaults": TokenParams(eos_token_ids=[EOS]),
        "logits_processors": [],
        "max_logprobs": 5,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 32,
        "max_queued_requests": 1000,
        "block_size": 4,
        "num_kv_blocks": 200,
        "device": "cpu",
        "dtype": "float32",
        "ops_backend": "scripted",
        "weight_bytes": 1,
        "kv_bytes": 2,
    }
    return EngineInfo(**TEXT_DECODER | fields | changes)


TEXT_ENCODER = {"encoder": "text", "max_encoder_len": 60, "decoder_prompt": [1]}
IMAGE_CHAT = {"image_shape": (1, 1, 1), "image_tokens": IMAGE_TOKENS, "image_token_id": IMAGE_TOKEN}
IMAGE_ENCODER = {"encoder": "image", "image_shape": (1, 1, 1), "image_tokens": 10, "decoder_prompt": [1]}
ANY_SIZE = IMAGE_CHAT | {"image_tokens": 1, "max_image_tokens": 9}
WHOLE_IMAGES = IMAGE_CHAT | {"bidirectional_images": True}
WINDOWS = {"kv_windows": [6, 0, 6, 13]}
ONLY_WINDOWS = {"kv_windows": [8]}
HYBRID = {"num_states": 12}


class ScriptedSequence(msgspec.Struct):
    join: steps.Join
    tokens: list
    blocks: dict


class ScriptedWorker:
    def __init__(self, info):
        self.info = info
        self.kv = {}  # (block, offset) -> (group, (state, what stood before it, its token, its position))
        self.states = {}  # row -> {tokens summed up: state}, with more than one after drafts
        self.sequences = {}
        self.images = {}
        self.encoder_runs = 0
        self.accuracy = 0.7  # of its drafts

    def restarted(self):
        return ScriptedWorker(self.info)

    def hold(self, key, constraint):
        """Its tokens follow no constraint."""

    def forget_images(self):
        self.images.clear()

    def run(self, step):
        self._update(step)
        self.written = {}
        for encode in step.encodes:
            self._encode(encode)
        drafts = {row: self._propose(step, row, limit) for row, limit in step.max_drafts.items()}
        rows = list(zip(step.seq_ids, step.starts, step.counts, step.samples, strict=True))
        assert len(set(step.seq_ids)) == len(rows)
        for row, (seq_id, start, count, _) in enumerate(rows):
            splices = [splice for splice in step.splices if splice.row == row]
            for group in range(len(self.info.windows)):
                self._write(seq_id, group, start, count, splices)
        assert len(set(step.state_rows)) == (len(rows) if self.info.num_states else 0)
        result = steps.StepResult()
        for row, (seq_id, start, count, samples) in enumerate(rows):
            sequence = self.sequences[seq_id]
            states, *others = (self._read(sequence, g, start, start + count) for g in range(len(self.info.windows)))
            assert all(other[start:] == states[start:] for other in others)
            if self.info.num_states:
                self._recur(step.state_rows[row], start, states, max(0, samples - 1))
            self._score(result, row, sequence.join, states, start)
            for length in range(start + count - samples + 1, start + count + 1):
                self._sample(result, sequence, states[length - 1], length)
            if step.max_drafts.get(row):
                rights = [
                    guess == token for guess, token in zip(drafts[row], result.token_ids[-samples:], strict=False)
                ]
                result.drafts[row] = len(rights), (accepted := [*rights, False].index(False))
                del sequence.tokens[start + accepted + 2 :]
                result.draft_passes += [(1, 0)] * len(rights)
        return result

    def _propose(self, step, row, limit):
        """Each token is the one that will be sampled, or else by chance a wrong one."""
        sequence = self.sequences[step.seq_ids[row]]
        start = len(sequence.tokens) - 1
        assert step.starts[row] <= start and step.counts[row] == step.samples[row] == 1
        state = self._load(sequence.blocks, start - 1)[0]
        for _ in range(limit):
            state = hash((state, sequence.tokens[-1]))
            token = self._draw(sequence.join, state)[0]
            is_right = random.Random(state + 1).random() < self.accuracy
            sequence.tokens.append(token if is_right else (token + 1) % (VOCAB - 1))
        step.starts[row], step.counts[row], step.samples[row] = start, 1 + limit, 1 + limit
        return sequence.tokens[start + 1 :]

    def _update(self, step):
        for index, join in enumerate(step.joins):
            if join.params is None:
                before = step.joins[index - 1]
                join.params, join.token_ids = before.params, before.token_ids[: join.prompt_length] + join.token_ids
            self.sequences[join.seq_id] = ScriptedSequence(join, list(join.token_ids), dict(enumerate(join.blocks)))
        for seq_id, parent in step.forks:
            original = self.sequences[parent]
            self.sequences[seq_id] = ScriptedSequence(original.join, list(original.tokens), dict(original.blocks))
        for seq_id, position, token in step.token_edits:
            assert position <= len(self.sequences[seq_id].tokens)
            self.sequences[seq_id].tokens[position:] = [token]
        for seq_id, index, block in step.block_edits:
            self.sequences[seq_id].blocks[index] = block
        offsets = range(self.info.block_size)
        for index, (to, source) in enumerate(step.block_copies):
            assert source not in dict(step.block_copies[:index])
            self.kv |= {(to, at): self.kv.get((source, at)) for at in offsets}
        for to, source in step.state_copies:
            assert 1 <= to <= self.info.num_states
            self.states[to] = self.states[source] if source else {0: 0}
        for digest in step.dropped_images:
            del self.images[digest]

    def _slot(self, blocks, position, group):
        index, offset = divmod(position, self.info.block_size)
        block = blocks[index * len(self.info.windows) + group]
        assert 1 <= block <= self.info.num_kv_blocks * len(self.info.windows)
        return block, offset

    def _store(self, writer, blocks, position, value, group=0):
        block, offset = self._slot(blocks, position, group)
        assert self.written.setdefault(block, (writer, group)) == (writer, group), "two writers"
        self.kv[block, offset] = group, value

    def _load(self, blocks, position, group=0):
        stored_group, value = self.kv[self._slot(blocks, position, group)]
        assert stored_group == group
        return value

    def _encode(self, encode):
        self.encoder_runs += 1
        contents = hash((*encode.token_ids, *(encode.image or b"")))
        if not encode.blocks:
            self.images[encode.digest] = hash((contents, encode.grid)), math.prod(encode.grid) * self.info.image_tokens
            assert sum(tokens for _, tokens in self.images.values()) <= image_cache_capacity(self.info)
            return
        for position in range(len(encode.token_ids) or self.info.image_tokens):
            self._store(id(encode), encode.blocks, position, (contents, position))

    def _root(self, join):
        cross = [self._load(join.cross_blocks, position) for position in range(join.cross_length)]
        assert cross == [(cross[0][0], position) for position in range(join.cross_length)]
        return cross[0][0] if cross else 0

    def _write(self, seq_id, group, start, count, splices):
        sequence = self.sequences[seq_id]
        state = self._load(sequence.blocks, start - 1, group)[0] if start else self._root(sequence.join)
        if self.info.bidirectional_images:
            assert all(splice.first + splice.length == self.info.image_tokens for splice in splices), "a split image"
        for position in range(start, start + count):
            token = sequence.tokens[position]
            pixels = [
                (self.images[splice.digest], splice.first + position - splice.position)
                for splice in splices
                if splice.position <= position < splice.position + splice.length
            ]
            assert len(pixels) == (token == self.info.image_token_id)
            before, state = state, hash((state, token, *pixels))
            self._store(seq_id, sequence.blocks, position, (state, before, token, position), group)

    def _read(self, sequence, group, start, length):
        """The state at each position, or None where that is behind the window."""
        window = self.info.windows[group]
        first = max(0, start + 1 - window) if window else 0
        last = self._load(sequence.blocks, first, group)[1] if first else self._root(sequence.join)
        states = [None] * first
        size = self.info.block_size
        for position in range(first, length):
            offset = position % size
            if offset == 0 or position == first:
                block, _ = self._slot(sequence.blocks, position, group)
            stored = self.kv[block, offset]
            state = stored[1][0]
            if stored != (group, (state, last, sequence.tokens[position], position)):
                raise AssertionError(f"a slot holds another prefix: {stored}, at {position} of group {group}")
            states.append(last := state)
        return states

    def _recur(self, row, start, states, drafts):
        assert self.states[row].get(start) == (states[start - 1] if start else 0), "a state sums up another prefix"
        self.states[row] = {length: states[length - 1] for length in range(len(states) - drafts, len(states) + 1)}

    def _score(self, result, row, join, states, start):
        needed = states[max(start, join.score_from) : join.prompt_length - 1]
        if join.params.prompt_logprobs is not None and needed:
            result.prompt_logprobs[row] = [TokenLogprobs(-(state % 1000), 1, [], []) for state in needed]

    def _draw(self, join, state):
        draw = random.Random(hash((state, join.params.seed, join.index)) if join.params.temperature else state)
        return draw.choice(join.params.allowed_token_ids or range(VOCAB - 1)), draw

    def _sample(self, result, sequence, state, length):
        if self.info.pooling:
            result.vectors.append(state.to_bytes(4 * self.info.pooling.size, signed=True))
            return
        join, entry = sequence.join, len(result.token_ids)
        params, (token, draw) = join.params, self._draw(join, state)
        options = params.allowed_token_ids or range(VOCAB - 1)
        if wanted := steps.beam_candidates(params):
            scored = sorted(((-3 * draw.random(), option) for option in options), reverse=True)[:wanted]
            result.candidates[entry] = [steps.Candidate(option, score, score, None) for score, option in scored]
        if params.seed == FAILING_SEED and length == join.prompt_length + 2:
            result.failures[entry] = "scripted failure"
        if params.mirostat_mode:  # the running value must survive preemption
            join.sampler_state = result.sampler_states[entry] = math.sin((join.sampler_state or 0) + token)
        sequence.tokens[length:] = [token]
        result.token_ids.append(token)
        result.logprobs.append(result.sampler_states.get(entry, -draw.random()))


class RemoteWorker:
    """Joins a real core from a thread, as a worker on another machine would."""

    def __init__(self, endpoint, info, keys=None):
        self.may_step = threading.Event()
        self.may_step.set()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, args=(endpoint, info, keys), daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping = True
        self.may_step.set()
        self._thread.join()

    def _serve(self, endpoint, info, keys):
        worker = ScriptedWorker(info)
        with zmq.Context() as context, open_dealer(context, endpoint, keys) as socket:
            socket.connect(endpoint)
            socket.send(msgspec.msgpack.encode(steps.Register(0)))
            while not self._stopping:
                if socket.poll(20) and (frame := socket.recv()):
                    match msgspec.msgpack.decode(frame, type=steps.ToWorker):
                        case steps.Load():
                            reply = steps.Ready(info)
                        case steps.WorkerCommand(key):
                            reply = steps.CommandDone(key)
                        case steps.Release():
                            continue
                        case step:
                            self.may_step.wait()
                            reply = worker.run(step)
                    socket.send(msgspec.msgpack.encode(reply))
