"""The type that dtype="auto" takes, on a card and on a CPU."""

from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import torch

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.core.config import EngineConfig
from tercet.ops.cpu import _kernels
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.offload.setup import identity
from tercet.workers.parallel import Parallel
from tercet.workers.process.dtypes import choose_dtype
from tercet.workers.process.startup import start_runner
from tests.checkpoints import tiny_checkpoint
from tests.gguf_files import FAMILIES, write

IN_BFLOAT16 = {"hf_overrides": {"dtype": "bfloat16"}}
SAMPLES = Path(__file__).parent / "formats" / "samples"


def chosen(monkeypatch, model, **options):
    """On a card with bfloat16, and on one without."""
    config = EngineConfig(model=model, skip_tokenizer_init=True, **options)
    checkpoint = open_checkpoint(config)
    found = []
    for answer in (True, False):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda answer=answer, **_: answer)
        found.append(choose_dtype(config, torch.device("cuda"), checkpoint, Parallel()))
    return found


@pytest.mark.parametrize(("family", "without_bfloat16"), [("gemma3", torch.float32), ("mixtral", torch.float16)])
def test_a_gguf_files_float16_embedding_does_not_decide(monkeypatch, tmp_path, family, without_bfloat16):
    stored = GGUFFile([FAMILIES / f"{family}.gguf"])
    tensors = {name: tensor.floats() for name, tensor in stored.tensors.items()}
    tensors["token_embd.weight"] = gguf.quantize(tensors["token_embd.weight"], gguf.GGMLQuantizationType.F16)
    path = write(tmp_path / "tiny.gguf", stored.metadata, tensors)
    assert chosen(monkeypatch, path) == [torch.bfloat16, without_bfloat16]


@pytest.mark.parametrize(
    ("family", "stored", "expected"),
    [
        ("gemma3", "float16", [torch.bfloat16, torch.float32]),
        ("gemma2", "bfloat16", [torch.bfloat16, torch.float32]),
        ("llama", "float16", [torch.float16, torch.float16]),
        ("llama", "bfloat16", [torch.bfloat16, torch.float16]),
    ],
)
def test_a_family_that_overflows_never_takes_float16(monkeypatch, family, stored, expected):
    assert chosen(monkeypatch, tiny_checkpoint(family), hf_overrides={"dtype": stored}) == expected


@pytest.fixture
def processor(monkeypatch):
    """Stands in for the processor's flags. The products in bfloat16 are then the plainest ones that it really has."""

    def set_flags(has_bfloat16):
        def variants(bfloat16=False):
            return ["baseline"] if has_bfloat16 and bfloat16 else [best]

        monkeypatch.setattr(_kernels, "variants", variants)

    best = _kernels.variants()[0]
    if best == "baseline":
        pytest.skip("This processor has only one variant of the kernels.")
    return set_flags


def on_cpu(model, parallel=None, **options):
    config = EngineConfig(model=str(model), skip_tokenizer_init=True, **options)
    return choose_dtype(config, torch.device("cpu"), open_checkpoint(config), parallel or Parallel())


def test_a_cpu_takes_bfloat16_only_if_it_multiplies_that_type_and_the_checkpoint_has_it(processor):
    llama = tiny_checkpoint("llama")
    processor(has_bfloat16=False)
    assert on_cpu(llama, **IN_BFLOAT16) == torch.float32
    processor(has_bfloat16=True)
    assert on_cpu(llama, **IN_BFLOAT16) == torch.bfloat16
    assert on_cpu(llama) == on_cpu(llama, hf_overrides={"dtype": "float16"}) == torch.float32


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"convert": "embed"}, {"ops_backend": "reference"}])
def test_these_options_keep_float32(processor, options):
    processor(has_bfloat16=True)
    assert on_cpu(tiny_checkpoint("llama"), **IN_BFLOAT16, **options) == torch.float32


@pytest.mark.parametrize("model", [FAMILIES / "mixtral.gguf", SAMPLES / "ct-int", SAMPLES / "gptq-v2"])
def test_quantised_checkpoints_go_by_the_type_of_their_other_tensors(processor, model):
    processor(has_bfloat16=True)
    assert on_cpu(model, **IN_BFLOAT16) == torch.bfloat16
    assert on_cpu(model, hf_overrides={"dtype": "float16"}) == torch.float32


def test_workers_on_unlike_machines_all_take_float32(processor):
    def choose(has_bfloat16, least):
        processor(has_bfloat16)
        return on_cpu(tiny_checkpoint("llama"), SimpleNamespace(least=least), **IN_BFLOAT16)

    offers = []
    for flags in (True, False):
        choose(flags, lambda count, _: offers.append(count) or count)
    assert [choose(flags, lambda *_: min(offers)) for flags in (True, False)] == [torch.float32] * 2


def test_offloaded_blocks_go_by_the_type_that_auto_came_to(processor):
    def started(has_bfloat16, dtype):
        processor(has_bfloat16)
        options = {"device": "cpu", "num_kv_blocks": 8, "max_num_seqs": 1, "kv_cache_dtype": "bfloat16"}
        config = EngineConfig(
            model=tiny_checkpoint("llama"), dtype=dtype, skip_tokenizer_init=True, **options, **IN_BFLOAT16
        )
        runner, info = start_runner(config)
        runner.ops.variant = "the same"
        return info.dtype, identity(runner, 0)

    with torch.no_grad():  # which a worker sets for good
        rounded, exact, restarted = started(True, "auto"), started(False, "auto"), started(True, "float32")
    assert (rounded[0], exact[0]) == ("bfloat16", "float32")
    assert rounded[1] != exact[1] == restarted[1]
