"""A GGUF file gives a config, a tokenizer and a model, or an error that says what is wrong with it."""

import contextlib
import functools
import math
import struct

from gguf import GGML_QUANT_SIZES, GGUFValueType

from tercet.checkpoints.gguf import file as headers
from tercet.checkpoints.gguf.families import ARCHITECTURES
from tercet.checkpoints.gguf.model import GGUFModel
from tercet.checkpoints.tokenizer import open_tokenizer
from tests.fuzz.mutations import BOUNDARIES, any_value, damaged, mutated, overwritten
from tests.gguf_files import HERE
from tests.workers.model_driver import load

SEEDS = sorted(path for path in HERE.rglob("*.gguf") if "-of-" not in path.name)
LARGE_FILE_BYTES = 8 << 30  # of which the disk holds only the start. In a small file, a wrong count soon runs out.
LOADED_FILE_BYTES = 2 << 20  # of larger files, only the header is read
CODES = {GGUFValueType(kind): code for kind, code in headers.SCALARS.items()}
TEXT = "Tides, at 6:30 é ﬁ 潮 \U0001f600\n"


@functools.cache
def read(path):
    """Its keys, the type and the shape of each tensor, and their data."""
    keys, tensors = headers._read_header(path)
    start = min(tensor.offset for tensor in tensors.values())
    return keys, {name: (int(it.type), [*it.shape]) for name, it in tensors.items()}, path.read_bytes()[start:]


@functools.cache
def known_keys():
    """The keys of all the seeds, so that one family is given another's."""
    return [item for path in SEEDS for item in read(path)[0].items()]


def type_of(values):
    """The type that holds the first of some values."""
    if values and type(values[0]) is int:
        return GGUFValueType.INT64 if any(type(it) is int and it < 0 for it in values) else GGUFValueType.UINT64
    return GGUFValueType.get_type(values[0]) if values else GGUFValueType.UINT8


def number(value, size):
    return (value % 256**size).to_bytes(size, "little")


def fields_of(value, kind):
    """A value as the file has it. A list is one field after its type and count, so that it is mutated no more often."""
    if kind == GGUFValueType.STRING:
        return [number(len(value.encode()), 8), value.encode()]
    if kind == GGUFValueType.ARRAY:
        kind = type_of(value)
        items = [item for item in value if type(item) is type(value[0])]
        return [number(kind, 4), number(len(items), 8), b"".join(b"".join(fields_of(item, kind)) for item in items)]
    return [number(value, 8) if type(value) is int else struct.pack(f"<{CODES[kind]}", value)]


def header_fields(keys, tensors):
    """Also returns the bytes of data that the tensors need."""
    fields = [b"GGUF", number(3, 4), number(len(tensors), 8), number(len(keys), 8)]
    for key, value in keys.items():
        kind = type_of([value])
        fields += [*fields_of(key, GGUFValueType.STRING), number(kind, 4), *fields_of(value, kind)]
    offset = 0
    for name, (kind, shape) in tensors.items():
        fields += [*fields_of(name, GGUFValueType.STRING), number(len(shape), 4)]
        fields += [*(number(side, 8) for side in reversed(shape)), number(kind, 4), number(offset, 8)]
        weights, size = GGML_QUANT_SIZES.get(kind, (1, 1))
        offset += math.prod(shape) // weights * size
        offset += -offset % headers.DEFAULT_ALIGNMENT
    return fields, offset


def change_key(rng, keys, tensors):
    architecture = str(keys.get("general.architecture"))
    key, value = rng.choice(rng.choice([known_keys(), [*keys.items()], [*keys.items()]]))
    if (owner := key.partition(".")[0]) in ARCHITECTURES:
        key = architecture + key.removeprefix(owner)
    if rng.random() < 0.03:
        key, value = rng.choice(["general.alignment", "split.no", "split.count", "split.tensors.count"]), any_value(rng)
    if rng.random() < 0.1:
        keys.pop(key, None)
    else:
        keys[key] = mutated(rng, value) if keys.get(key) == value else value


def change_tensor(rng, keys, tensors):
    outer = [name for name in tensors if "blk." not in name]  # those that a config is read from
    name = rng.choice(rng.choice([outer, list(tensors)]) or list(tensors))
    kind, shape = tensors[name]
    side = rng.choice(BOUNDARIES)
    match rng.randrange(5):
        case 0:
            del tensors[name]
        case 1:
            tensors[rng.choice([damaged(rng, name), *read(rng.choice(SEEDS))[1]])] = kind, shape
        case 2:
            tensors[name] = rng.randrange(45), shape
        case _:
            shapes = [damaged(rng, shape), shape[1:], [side, *shape], [side, *shape[1:]], [*shape[:-1], side]]
            tensors[name] = kind, rng.choice(shapes)


def change_field(rng, fields):
    """A wrong count, length, type or offset, or a value that nests deeply."""
    at = rng.choice([at for at, field in enumerate(fields) if len(field) in (4, 8)][: rng.choice([150, None])])
    nest = number(GGUFValueType.ARRAY, 4) + (number(GGUFValueType.ARRAY, 4) + number(1, 8)) * rng.choice([2, 5000])
    fields[at] = nest if rng.random() < 0.05 else number(rng.choice(BOUNDARIES), len(fields[at]))


def write_mutant(rng, seed, path):
    """Returns whether its tokenizer may differ from the seed's."""
    usual_keys, tensors, data = read(seed)
    keys, tensors = dict(usual_keys), dict(tensors)
    changes = rng.choices([change_key, change_tensor, change_field, damaged, overwritten], [12, 5, 3, 1, 1], k=2)
    changes = changes[: rng.randint(1, 2)]
    for change in changes:
        if change in (change_key, change_tensor):
            change(rng, keys, tensors)
    fields, needed = header_fields(keys, tensors)
    if change_field in changes:
        change_field(rng, fields)
    header = b"".join(fields)
    for change in changes:
        if change in (damaged, overwritten):
            header = change(rng, header)
    header += bytes(-len(header) % headers.DEFAULT_ALIGNMENT)
    with path.open("wb") as file:
        file.write(header + data)
        file.truncate(rng.choice([min(len(header) + needed, LARGE_FILE_BYTES), LARGE_FILE_BYTES]))
    changed = [key for key in keys.keys() | usual_keys.keys() if keys.get(key) is not usual_keys.get(key)]
    return overwritten in changes or any(key.startswith("tokenizer.") for key in changed)


@contextlib.contextmanager
def refusals(path, found):
    """Tercet refuses a checkpoint with a plain `ValueError` or `OSError`."""
    try:
        yield
    except (ValueError, OSError) as error:
        if type(error) not in (ValueError, OSError) or str(path) not in str(error) or "MemoryError" in str(error):
            raise
        assert len(str(error)) < 2000, "the message is too long to read"
        found.append(str(error))  # the error itself would keep the header in memory


def attempt(rng, folder):
    seed, path = rng.choice(SEEDS), folder / "mutant.gguf"
    has_new_tokenizer = write_mutant(rng, seed, path)
    errors = []
    with refusals(path, errors):
        if seed.name.startswith("mmproj-"):
            text = seed.with_name(seed.name.removeprefix("mmproj-"))
            model = GGUFModel([text])
            model.take_pictures(str(text), None, str(path))
        else:
            model = GGUFModel([path])
            if (projector := seed.with_name(f"mmproj-{seed.name}")).exists():
                with refusals(projector, errors):
                    model.take_pictures(str(path), None, str(projector))
        assert model.overridden({}) and model.generation_config and model.types
    if has_new_tokenizer:
        with refusals(path, errors):
            tokenizer = open_tokenizer(str(path), None, trust_remote_code=False)
            tokenizer.decode(tokenizer.encode(TEXT))
    if errors:
        return "refused"
    if seed.parent.name == "pictures" or path.stat().st_size > LOADED_FILE_BYTES or rng.random() < 0.5:
        return "read"
    try:
        load(path, skip_tokenizer_init=True, max_model_len=16)
    except ValueError as error:  # a model's own checks speak of its config, and not of the file
        if type(error) is not ValueError:
            raise
        return "refused by the model"
    return "loaded"
