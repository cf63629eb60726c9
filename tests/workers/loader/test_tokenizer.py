"""Finding a checkpoint's tokenizer and chat template, and checking that they fit the model."""

import base64
import json
import shutil

import huggingface_hub
import pytest
import sentencepiece
import torch
import transformers

from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.config import EngineConfig
from tercet.testing import Reference
from tercet.workers.process.startup import start_runner
from tests.checkpoints import CHAT_TEMPLATE, CORPUS, EOS, tiny_checkpoint, tiny_sentencepiece, tiny_tokenizer
from tests.conftest import SMOLLM
from tests.gguf_files import LLAMA, convert, vocabulary_keys, write

TEXTS = [CORPUS, "In  1984, 12345 + 7", " two  spaces\n\n\tand a tab ", "I'LL say: naïve 日本語 🦙!\r\n", ""]


@pytest.fixture(autouse=True)
def restore_torch():
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def opened(name):
    return open_tokenizer(str(name), None, False)


def started(model, **options):
    return start_runner(EngineConfig(model=str(model), device="cpu", num_kv_blocks=64, **options))[1]


def without_tokenizer(family, tmp_path):
    left_out = shutil.ignore_patterns("tokenizer*", "chat_template*")
    return shutil.copytree(tiny_checkpoint(family), tmp_path / family, ignore=left_out)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "llama"}, "GPT2Tokenizer"),
        ({"model_type": "llama"}, "LlamaTokenizerFast"),  # which cannot be, since the vocabulary is of bytes
        ({"model_type": "qwen2"}, "LlamaTokenizerFast"),  # as in DeepSeek's distilled models
        ({"model_type": "mistral"}, "GPT2Tokenizer"),
        ({"model_type": "phi3"}, "GPT2Tokenizer"),
        ({"model_type": "bart"}, "PreTrainedTokenizerFast"),
        ({"model_type": "novel"}, "GPT2TokenizerFast"),
        ({}, "Qwen2Tokenizer"),
    ],
)
def test_a_tokenizer_is_the_one_of_transformers_without_the_import_of_its_model(tmp_path, monkeypatch, config, named):
    tiny_tokenizer().save_pretrained(tmp_path)
    own = tmp_path / "tokenizer_config.json"
    own.write_text(json.dumps(json.loads(own.read_text()) | {"tokenizer_class": named}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    monkeypatch.delattr(transformers.AutoConfig, "from_pretrained")
    tokenizer = opened(tmp_path)
    assert type(tokenizer) is type(expected)
    assert tokenizer.backend_tokenizer.to_str() == expected.backend_tokenizer.to_str()


def test_a_byte_level_vocabulary_in_gguf_equals_the_original(tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    exact = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM)  # tokenizer.json as it is
    tokenizer = opened(write(tmp_path / "v.gguf", vocabulary_keys(original, "smollm"), {}))
    for text in [*TEXTS, "<|im_start|>user\n2+2<|im_end|>"]:
        assert tokenizer.encode(text) == exact.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<|im_end|>", original.chat_template)


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", ["I", "'", "LL", " pay", " ", " 12345", " forIt", "!", "\n"]),
        ("smollm", ["I", "'", "LL", " pay", "  ", *"12345", " forIt", "!", "\n"]),
        ("llama-bpe", ["I", "'LL", " pay", " ", " ", "123", "45", " forIt", "!\n"]),
        ("qwen2", ["I", "'LL", " pay", " ", " ", *"12345", " forIt", "!\n"]),
        ("tekken", ["I", "'LL", " pay", " ", " ", *"12345", " for", "It", "!\n"]),
        ("seed-coder", ["I", "'LL", " pay", " ", " ", *"12345", " forIt", "!", "\n"]),
        ("glm5", ["I", "'LL", " pay", " ", " ", "123", "45", " forIt", "!\n"]),
        ("llama4", ["I'LL", " pay", " ", " ", "123", "45", " for", "It", "!\n"]),
        ("minimax-m2", ["I'LL", " pay", " ", " ", "123", "45", " for", "It", "!\n"]),
    ],
)
def test_each_pre_tokenizer_splits_text_in_its_own_way(tmp_path, pre, pieces):
    text = "I'LL pay  12345 forIt!\n"
    tokenizer = opened(write(tmp_path / "v.gguf", vocabulary_keys(tiny_tokenizer(), pre), {}))
    spans = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in spans] == pieces


def test_a_gguf_file_without_a_vocabulary_is_told_once_what_to_do(tmp_path):
    with pytest.raises(ValueError, match="has no vocabulary") as refusal:
        opened(write(tmp_path / "v.gguf", {}, {}))
    assert str(refusal.value).count("tokenizer=NAME") == 1


def test_a_wrong_merge_is_not_quoted_at_any_length(tmp_path):
    keys = vocabulary_keys(tiny_tokenizer(), "gpt-2") | {"tokenizer.ggml.merges": ["a" * 5000]}
    with pytest.raises(ValueError, match="cannot be loaded") as refusal:
        opened(write(tmp_path / "v.gguf", keys, {}))
    assert len(str(refusal.value)) < 2000


def test_a_token_so_long_that_its_merges_would_take_minutes_is_refused(tmp_path):
    keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a", "a" * 5000]}
    with pytest.raises(ValueError, match=r"tokenizer\.ggml\.tokens .* length <= 4096"):
        opened(write(tmp_path / "v.gguf", keys, {}))


def test_a_sentencepiece_vocabulary_in_gguf_equals_the_original():
    original = sentencepiece.SentencePieceProcessor(
        model_proto=tiny_sentencepiece(control_symbols=["<|im_start|>", "<|im_end|>"])
    )
    tokenizer = opened(LLAMA)
    for text in TEXTS:
        assert tokenizer.encode(text) == original.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert tokenizer.encode("<|im_end|></s>", add_special_tokens=False) == [4, 2]
    assert tokenizer.chat_template == CHAT_TEMPLATE


def test_padding_added_tokens_and_named_templates_in_gguf(tmp_path):
    keys = vocabulary_keys(tiny_tokenizer(chat_template="plain"), "qwen2")
    keys["tokenizer.ggml.tokens"] += ["<think>", "[PAD385]"]
    keys["tokenizer.ggml.token_type"] += [4, 5]
    keys |= {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "with tools"}
    tokenizer = opened(write(tmp_path / "v.gguf", keys, {}))
    assert len(tokenizer) == 385 and tokenizer.encode("<think>") == [0, 384]
    assert tokenizer.decode([0, 384], skip_special_tokens=True) == "<think>"
    assert tokenizer.chat_template == {"default": "plain", "tool_use": "with tools"}


@pytest.mark.parametrize(("family", "name"), [("t5", "spiece.model"), ("llama", "tokenizer.model")])
def test_a_sentencepiece_model_alone(tmp_path, family, name):
    t5 = {"model_type": "unigram", "vocab_size": 70, "byte_fallback": False, "normalization_rule_name": "nmt_nfkc"}
    model = (
        tiny_sentencepiece(**t5, pad_id=0, eos_id=1, unk_id=2, bos_id=-1) if family == "t5" else tiny_sentencepiece()
    )
    folder = without_tokenizer(family, tmp_path)
    (folder / name).write_bytes(model)
    text = "What is the weather in Paris?"
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(text)
    assert opened(folder).encode(text, add_special_tokens=False) == expected


def test_a_vocabulary_with_merges_and_a_list_of_word_pieces(tmp_path):
    folder = without_tokenizer("gpt2", tmp_path)
    tiny_tokenizer().backend_tokenizer.model.save(str(folder))
    assert opened(folder).encode(CORPUS) == tiny_tokenizer().encode(CORPUS, add_special_tokens=False)

    folder = without_tokenizer("bart", tmp_path)
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *"abcdefgh"]))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    assert opened(folder).encode("a bs") == [2, 6, 7, 5, 3]


@pytest.mark.parametrize("alone", [False, True])
def test_mistrals_tekken_file(tmp_path, alone):
    """With mistral-common installed, transformers would give that library's tokenizer."""
    folder = without_tokenizer("mistral", tmp_path)
    pieces = [*(bytes([byte]) for byte in range(256)), b"hi"]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    sizes = {"num_vocab_tokens": 257, "default_vocab_size": 263, "default_num_special_tokens": 6}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v3"} | sizes,
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(p).decode(), "token_str": None} for n, p in enumerate(pieces)
        ],
        "special_tokens": [{"rank": n, "token_str": token, "is_control": True} for n, token in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "chat_template.jinja").write_text("[INST]")
    if not alone:
        tiny_tokenizer().save_pretrained(folder)
    tokenizer = opened(folder)
    assert tokenizer.encode("hi") == ([1, 262] if alone else tiny_tokenizer().encode("hi"))
    assert (tokenizer.eos_token_id, tokenizer.chat_template, tokenizer.is_fast) == (2, "[INST]", True)
    assert started(folder).defaults.eos_token_ids == [2]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"chat_template.jinja": "own"}, "own"),
        ({"chat_template.json": '{"chat_template": "own"}'}, "own"),
        ({"processor_config.json": '{"chat_template": "own"}'}, "own"),
        ({"processor_config.json": "{}", "chat_template.jinja": "own"}, "own"),
        ({"chat_template.json": '{"chat_template": "images"}', "chat_template.jinja": "text"}, "images"),
        ({"chat_template.jinja": "a", "additional_chat_templates/rag.jinja": "b"}, {"default": "a", "rag": "b"}),
    ],
)
def test_a_template_is_found_wherever_transformers_saves_one(tmp_path, files, expected):
    tiny_tokenizer().save_pretrained(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert opened(tmp_path).chat_template == expected


@pytest.mark.parametrize("family", ["flan-t5", "mt5", "bart", "mbart", "llama", "mistral", "qwen2", "gpt2"])
def test_a_checkpoint_without_tokenizer_files_is_refused(tmp_path, family):
    folder = without_tokenizer(family, tmp_path)
    with pytest.raises(ValueError, match=f"The tokenizer of {folder} cannot be loaded.*tokenizer=NAME"):
        started(folder)
    assert started(folder, tokenizer=tiny_checkpoint(family)).tokenizer == tiny_checkpoint(family)


@pytest.mark.parametrize("vocab_size", [300, 1000])
def test_another_models_tokenizer_is_refused(vocab_size):
    folder = tiny_checkpoint("llama", vocab_size=vocab_size)
    with pytest.raises(ValueError, match=f"has 384 tokens, and the model has {vocab_size:,}.*tokenizer=NAME"):
        started(folder)


def test_the_tokenizers_eos_ends_a_sequence_too(tmp_path):
    folder = without_tokenizer("llama", tmp_path)
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(folder)
    assert started(folder).defaults.eos_token_ids == [EOS, 5]
    assert Reference(str(folder)).model.generation_config.eos_token_id == [EOS, 5]


def test_a_folder_with_a_gguf_file_and_tokenizer_files_gives_the_latter(tmp_path):
    convert(tmp_path / "tiny.gguf", keys={"tokenizer.ggml.pre": "novel"})
    tiny_tokenizer(chat_template="beside").save_pretrained(tmp_path)
    assert opened(tmp_path).chat_template == "beside"
    assert started(tmp_path / "tiny.gguf", tokenizer=str(tmp_path)).model_type == "llama"


@pytest.mark.parametrize("lacking", ["chat_template.jinja", "additional_chat_templates/tools.jinja", "tokenizer.json"])
def test_the_hub_is_asked_for_a_tokenizer_only_while_the_cache_lacks_a_part_of_it(hub, tmp_path, lacking):
    hub.files = shutil.copytree(hub.files, tmp_path / "files")
    (hub.files / "additional_chat_templates").mkdir()
    (hub.files / "additional_chat_templates/tools.jinja").write_text("tools")
    for name in {"tokenizer.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"} - {lacking}:
        huggingface_hub.hf_hub_download("some/model", name)
    for is_whole in (False, True):
        hub.requests.clear()
        assert open_tokenizer("some/model", None, False).chat_template == {"default": CHAT_TEMPLATE, "tools": "tools"}
        assert any("/resolve/" in path for path in hub.requests) != is_whole
