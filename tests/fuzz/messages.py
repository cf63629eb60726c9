"""Whatever a direct client sends to a core is answered or passed over, and changes nothing for another client."""

import functools
from collections import defaultdict, deque

import msgspec
from msgspec import Raw, msgpack

from tercet.core.gateway import Gateway
from tercet.core.protocol import controls
from tercet.core.protocol import messages as wire
from tercet.core.protocol.params import Constraint, TokenParams
from tercet.core.protocol.steps import ToWorker
from tests.core import scripted
from tests.core.protocol.test_golden_bytes import TO_CLIENT
from tests.core.simulation import Simulation, request
from tests.fuzz.mutations import BOUNDARIES, any_value, damaged, mutated, overwritten

STATS = TO_CLIENT[-1]
PIXEL = bytes(4)
PICTURE = [1, *[scripted.IMAGE_TOKEN] * scripted.IMAGE_TOKENS, 2]
# Each kind of model, with a request that it takes.
MODELS = [
    ({}, request(0, [1, 2, 3, 4, 5], max_tokens=6, seed=1)),
    (scripted.HYBRID, request(0, [1, 2, 3, 4, 5], max_tokens=6, seed=1)),
    (scripted.WINDOWS, request(0, [1, 2, 3] * 4, max_tokens=6, seed=1)),
    (scripted.TEXT_ENCODER, request(0, [], source=[3, 4], max_tokens=6, seed=1)),
    (scripted.IMAGE_ENCODER, request(0, [], images=[PIXEL], max_tokens=6, seed=1)),
    (scripted.WHOLE_IMAGES, request(0, PICTURE, images=[PIXEL], max_tokens=6, seed=1)),
    (scripted.ANY_SIZE, request(0, PICTURE, images=[PIXEL * 5], sizes=[(1, 5)], max_tokens=6, seed=1)),
    ({"pooling": wire.PoolingInfo(task="embed", size=2)}, wire.Request(0, [1, 2, 3], pooling=wire.Pooling("embed"))),
]
PARAMS = [
    {"n": 2, "best_of": 3, "logprobs": 2, "prompt_logprobs": 1},
    {"use_beam_search": True, "best_of": 2, "length_penalty": 2.0, "early_stopping": "never"},
    {"min_tokens": 2, "stop_token_ids": [3], "bad_token_ids": [[1, 2]], "logit_bias": {1: 2.0}},
    {"mirostat_mode": 2, "allowed_token_ids": [1, 2]},
    {"structured_outputs": {"json": {"type": "object", "properties": {"a": {"enum": [1, None]}}}}},
    {"structured_outputs": {"json": '{"enum": [1]}', "prefix": "start: /a/"}, "thinking_token_budget": 2},
    {"structured_outputs": {"choice": ["a", "b"]}},
    {"logits_processors": ["a:b", b"a pickle"]},
]
FIELDS = [
    {"resume": {"samples": [[0, [1, 2], 0.5]], "num_prompt_logprobs": 0}},
    {"adapter": {"name": "a", "path": "a", "digest": "0"}},
    {"pooling": {"task": "embed", "dimensions": 1, "skipped_tokens": 1, "pair_start": 1}},
    {"priority": -1, "cache_salt": "a"},
]
WEIGHTS = controls.WeightVersion("1", "1", [[controls.WeightFile("a", 1, 1)]])
ACTIONS = [controls.ResetPrefixCache(), controls.Pause("keep"), controls.Sleep(2), controls.LoadWeights(WEIGHTS)]
OTHERS = [wire.Hello(1), wire.Abort(0), wire.Abort(0, 1), wire.GetStats(), wire.Subscribe()]
OTHERS += [wire.Control(0, action) for action in ACTIONS]
# What MessagePack has and JSON lacks: odd keys, extensions, times, broken text and a code that is never used.
ODD_VALUES = ["818001", "819001", "81918001", "81c001", "81c4010001", "81d4010001", "d40100", "c70005", "c1", "c0"]
ODD_VALUES += ["d6ff00000000", "d7ffffffffffffffffff", "c70cff000000007fffffffffffffff", "a1ff", "a3eda080", "81a1ff01"]
ODD_VALUES += ["c70cff3b9ac9ff0000003afff4417f", "c70cff00000000fffffff1886e0900"]
COUNTED = [b"\xc6", b"\xc9", b"\xdb", b"\xdd", b"\xdf"]  # bytes, an extension, text, a list and a map


class MemoryRouter:
    """Stands in for a public `RouterSocket`."""

    private = False

    def __init__(self):
        self.arrived = deque()
        self.sent = defaultdict(list)

    def receive(self):
        return self.arrived.popleft() if self.arrived else None

    def send(self, identity, frame):
        self.sent[identity].append(msgpack.decode(frame, type=wire.CoreMessage))
        return True


class Core(Simulation):
    """A simulation whose requests and outputs pass through a gateway."""

    def __init__(self, info):
        super().__init__(info)
        self.router = MemoryRouter()
        self.gateway = Gateway(self.scheduler, info, lambda _: STATS, allow_pickles=True, allow_controls=False)

    def receive(self, identity, *frames):
        self.router.arrived.append([identity, *frames])
        while self.router.arrived:
            self.gateway.receive(self.router)
        self.listen()

    def listen(self):
        self.gateway.deliver()
        self._check_books()

    def _take_commands(self):
        commands = self.scheduler.commands
        taken = commands.take()
        for command in taken:
            msgpack.decode(msgpack.encode(command), type=ToWorker)
        commands.take = lambda: taken
        super()._take_commands()
        del commands.take

    def outputs(self, identity):
        return [message for message in self.router.sent[identity] if isinstance(message, wire.Outputs)]

    def results(self, identity):
        outputs = self.outputs(identity)
        fields = ("token_ids", "vectors", "finished")
        return [[item for message in outputs for item in getattr(message, field)] for field in fields]


def odd_value(rng):
    """Mostly one that only raw bytes can spell."""
    match rng.randrange(8):
        case 0 | 1:
            return Raw(bytes.fromhex(rng.choice(ODD_VALUES)))
        case 2:
            return Raw(rng.choice([b"\x91", b"\x81\xa1a"]) * rng.choice([50, 101, 400, 990, 1490, 100_000]) + b"\x01")
        case 3:  # counts that promise too much, in one another
            count = rng.choice([it for it in BOUNDARIES if it < 2**32])
            head = rng.choice(COUNTED) + count.to_bytes(4, "big")
            return Raw(head * rng.choice([1, 900]) + bytes(min(count, rng.choice([0, 2**20]))))
    return any_value(rng)


def draw_frames(rng, usual):
    message = msgpack.decode(msgpack.encode(usual if rng.random() < 0.8 else rng.choice(OTHERS)))
    if message["type"] == "request":
        message |= {"id": rng.randrange(3)} | rng.choice([{}, {}, {}, {}, *FIELDS])
    if "params" in message:
        params = message["params"] = message["params"] | rng.choice(PARAMS)
        if rng.random() < 0.4:
            params[rng.choice(TokenParams.__struct_fields__)] = rng.choice([odd_value(rng), rng.randrange(4)])
        if "structured_outputs" in params and rng.random() < 0.5:
            field, value = rng.choice(["json", *Constraint.__struct_fields__]), odd_value(rng)
            params["structured_outputs"] = {field: rng.choice([value, {"const": value}])}
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        message = mutated(rng, message, odd_value)
    frame = msgpack.encode(message)
    if rng.random() < 0.15:
        frame = rng.choice([damaged, overwritten])(rng, frame)
    return [frame] if rng.random() < 0.98 else rng.choice([[b"", frame], [frame, frame]])


def needs_answer(frames):
    try:
        msgpack.decode(frames[0], type=wire.Abort | wire.Subscribe)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return True
    return len(frames) > 1


def started(index):
    """A core at work for an innocent client."""
    changes, usual = MODELS[index]
    core = Core(scripted.make_info(max_model_len=24, **changes))
    core.receive(b"innocent", msgpack.encode(usual))
    return core


@functools.cache
def undisturbed(index):
    core = started(index)
    core.run()
    *_, (finished,) = results = core.results(b"innocent")
    assert finished.error is None
    return results


def attempt(rng, folder):
    index = rng.randrange(len(MODELS))
    core = started(index)
    num_due = 0
    for _ in range(4):
        frames = draw_frames(rng, MODELS[index][1])
        core.receive(b"stranger", *frames)
        num_due += needs_answer(frames)
        core.advance(rng.randrange(2))
    core.run()
    core.advance(len(core.sent))  # controls are no jobs, so `run` may leave some
    assert core.results(b"innocent") == undisturbed(index), "another client was harmed"
    *_, finished = core.results(b"stranger")
    others = [message for message in core.router.sent[b"stranger"] if not isinstance(message, wire.Outputs)]
    assert len(finished) + len(others) == num_due, "a message was not answered exactly once"
    return "with a request that ran" if any(it.error is None for it in finished) else "without one"
