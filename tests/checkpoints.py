"""Tiny random checkpoints that transformers builds and saves, each with a real byte-level tokenizer."""

import atexit
import copy
import io
import json
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CONTEXT = 512
VOCAB = 384  # the tokenizer's size, without the tokens that image families add
BOS, PAD, EOS, UNK = range(4)
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}<|im_start|>system\nTools:\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    'Call one as <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>\n{% endif %}'
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% elif message.content %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = (
    "Once upon a time there was a little house at the end of the road, and in the house there lived a cat. "
    "Hello, world! hello again. The quick brown fox jumps over the lazy dog. What is the capital of France? "
    'The user asks and the assistant answers: {"name": "weather", "arguments": {"city": "Paris"}, "ok": true}\n\n'
    "Translate this sentence to German, then tell me a story about the weather in one or two words."
)

IDS = {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS}
DECODER = IDS | {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
T5 = {
    "vocab_size": VOCAB + 8,
    "d_model": 48,
    "d_kv": 16,
    "d_ff": 96,
    "num_layers": 2,
    "num_heads": 4,
    "relative_attention_max_distance": 40,
    "pad_token_id": PAD,
    "eos_token_id": EOS,
    "decoder_start_token_id": PAD,
}
BART_DECODER = IDS | {
    "vocab_size": VOCAB,
    "d_model": 64,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 128,
    "max_position_embeddings": CONTEXT,
    "decoder_start_token_id": EOS,
}
BART = BART_DECODER | {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 96}

# A family's model type and settings. Llama, Qwen2 and T5 have more embedding rows than the tokenizer has tokens.
DECODER_ONLY = {
    "llama": ("llama", DECODER | {"vocab_size": VOCAB + 8, "tie_word_embeddings": True}),
    "mistral": ("mistral", DECODER | {"sliding_window": 24}),
    "qwen2": ("qwen2", DECODER | {"vocab_size": VOCAB + 3}),
    "qwen3": ("qwen3", DECODER | {"head_dim": 32}),
    "gpt2": ("gpt2", IDS | {"vocab_size": VOCAB, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}),
}
TEXT_TO_TEXT = {
    "t5": ("t5", T5),
    "flan-t5": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", T5),
    "bart": ("bart", BART),
    "mbart": ("mbart", BART | {"scale_embedding": True}),
}
WINDOWS = {"head_dim": 32, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
GROUPED = EXPERTS | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24}
DELTA_NET = DECODER | {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
SHARED_EXPERT = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 48}
GEMMA4 = DECODER | WINDOWS | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 8.0}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 1.5}
GRANITE |= {"mamba_n_heads": 8, "mamba_d_state": 16, "shared_intermediate_size": 48, "intermediate_size": 40}
# The native families with experts, recurrent state, or attention that is not Llama's.
BEYOND_LLAMA = {
    "phi3": ("phi3", DECODER | {"sliding_window": 24, "partial_rotary_factor": 0.5}),
    "mixtral": ("mixtral", DECODER | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", DECODER | EXPERTS | {"num_experts": 8, "norm_topk_prob": True, "head_dim": 32}),
    "glm4_moe": ("glm4_moe", DECODER | GROUPED | {"attention_bias": True, "use_qk_norm": True, "head_dim": 32}),
    "deepseek_v3": ("deepseek_v3", DECODER | GROUPED | LATENT | {"num_key_value_heads": 4}),
    "gpt_oss": ("gpt_oss", DECODER | WINDOWS | {"num_local_experts": 8, "intermediate_size": 64}),
    "gemma2": ("gemma2", DECODER | WINDOWS | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", DECODER | WINDOWS | {"query_pre_attn_scalar": 64, "final_logit_softcapping": 8.0}),
    "gemma4": (  # as the small sizes are
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 40},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | SHARED_EXPERT),
    "qwen3_next": ("qwen3_next", DELTA_NET | SHARED_EXPERT),
    "granite": ("granitemoehybrid", DECODER | GRANITE | {"layer_types": ["linear_attention", "full_attention"]}),
    "lfm2": ("lfm2", DECODER | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
}
# Sparse attention, whose budget is far below the tests' prompts. With so many heads, no two scores tie at 0.
INDEXED = DECODER | GROUPED | LATENT | {"num_key_value_heads": 4}
INDEXED |= {"index_topk": 12, "index_n_heads": 24, "index_head_dim": 16}
QWEN4 = {"hc_count": 3, "hc_lowrank": 16, "indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16}
QWEN4 |= {"indexer_budget": 12, "indexer_compress_ratio": 4, "partial_rotary_factor": 0.25}
NGRAMS = {"ple_layer_ids": [1, 3], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 7}
SPARSE = {
    "deepseek_v32": ("deepseek_v32", INDEXED),
    "glm5": ("glm_moe_dsa", INDEXED | {"num_hidden_layers": 4, "index_topk_pattern": "FFSS"}),
    "qwen4": ("qwen4_text", DELTA_NET | QWEN4),
    "qwen4_exp": ("qwen4_exp_text", DELTA_NET | QWEN4 | SHARED_EXPERT | NGRAMS | {"output_gate_type": "sigmoid"}),
}
TRANSLATORS = {
    "marian": ("marian", BART | {"scale_embedding": True, "activation_function": "swish"}),
    "m2m_100": ("m2m_100", BART),
    "pegasus": ("pegasus", BART | {"scale_embedding": True, "activation_function": "relu"}),
}
# These have no native file, and run on transformers' code.
ON_TRANSFORMERS = {
    "gpt_neox": ("gpt_neox", {name: value for name, value in DECODER.items() if name != "num_key_value_heads"}),
    "helium": ("helium", DECODER | {"head_dim": 16}),
    "olmoe": ("olmoe", DECODER | {"num_experts": 6, "num_experts_per_tok": 2}),
}
TEXT_MODELS = DECODER_ONLY | BEYOND_LLAMA | SPARSE | TEXT_TO_TEXT | TRANSLATORS | ON_TRANSFORMERS
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_TO_TEXT = ["trocr", "donut", "nemotron_parse"]
FAMILIES = [*TEXT_MODELS, *IMAGE_TO_TEXT, "idefics3", "whisper"]


def tiny_checkpoint(family, **settings):
    """The folder of a family's checkpoint, with `settings` changed in its decoder's config.

    Copy it before changing it. Any other decoder-only model type of transformers may be named too.
    """
    folder = _root() / family
    if settings:
        folder = Path(tempfile.mkdtemp(prefix=family, dir=_root()))
    if settings or not folder.exists():
        transformers.logging.disable_progress_bar()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            savers = {"trocr": _save_trocr, "donut": _save_donut, "idefics3": _save_idefics3}
            savers |= {"nemotron_parse": _save_nemotron_parse, "gpt_oss_mxfp4": _save_gpt_oss_mxfp4}
            savers["whisper"] = _save_whisper
            savers.get(family, partial(_save_text_model, family))(folder, settings)
    return str(folder)


def tiny_tokenizer(template="<s> $A", **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    names = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], SPECIAL_TOKENS, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=CONTEXT, **names, **options
    )


def tiny_sentencepiece(model_type="bpe", vocab_size=VOCAB, **options):
    """The bytes of a SentencePiece model. By default it is of Llama's kind."""
    import sentencepiece

    options = {
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    } | options
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.split(". ")),
        model_writer=model,
        model_type=model_type,
        vocab_size=vocab_size,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@torch.no_grad()
def randomize(model):
    """Weights large enough that the output depends on the context, with no norm at 1 and no bias at 0."""
    for name, parameter in model.named_parameters():
        if name.endswith("positions.weight") and not parameter.requires_grad:  # sinusoids, which may not be saved
            continue
        if name.endswith(("A_log", "dt_bias")):  # some heads forget within a token, and some hardly at all
            parameter.uniform_(-3, 1)
        elif parameter.ndim > 1:
            inputs = parameter.shape[-1] if parameter.ndim == 3 and "conv" not in name else parameter[0].numel()
            is_table = any(word in name for word in ("embed_tokens", "shared.", "wte", "wpe", "embed_in", "positions"))
            deviation = 0.25 if is_table else 1.0 if "relative" in name else 1.3 * inputs**-0.5
            parameter.normal_(0, deviation / 3 if name.endswith(".q.weight") else deviation)  # T5 has no score scale
        else:
            is_added_to_one = "norm" in name and not parameter.any()
            parameter.normal_(0 if "bias" in name or is_added_to_one else 1, 0.1)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.normal_(0 if "bias" in name else 1, 0.2)
    for name, parameter in model.named_parameters():
        if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's clamps matter
            parameter[:, :16] *= 60
    if (
        isinstance(model, transformers.GPT2LMHeadModel)
        or hasattr(model, "decoder")
        or hasattr(model, "final_logits_bias")
    ):
        _keep_from_repeating(model)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0, 0.1)
    return model.eval()


def _keep_from_repeating(model):
    """Left alone, these give one token over and over: their tied head favours the token that came in, and the
    average over many keys, which is the same at every step, drowns it."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and "bias" not in name:
            parameter *= torch.randn_like(parameter).sign()
        elif name.endswith((".o.weight", "out_proj.weight", "attn.c_proj.weight")):
            parameter *= 0.3
        elif name.endswith((".q.weight", "q_proj.weight")):
            parameter *= 1.5


@cache
def _root():
    folder = tempfile.mkdtemp(prefix="tercet-checkpoints-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _save_text_model(family, folder, settings):
    model_type, defaults = TEXT_MODELS.get(family, (family, DECODER))
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(defaults | settings))
    if config.is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
        tokenizer = tiny_tokenizer("$A </s>" if "t5" in family else "<s> $A </s>")
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
        tokenizer = tiny_tokenizer(chat_template=CHAT_TEMPLATE)
    randomize(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _save_gpt_oss_mxfp4(folder, settings):
    """As OpenAI publishes it. The experts are random codes, under random exponents."""
    _save_text_model("gpt_oss", folder, settings)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, (count, rows, columns // 32), dtype=torch.uint8)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))


def _save_vision_encoder_decoder(folder, encoder, decoder, processor):
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = randomize(transformers.VisionEncoderDecoderModel(config))
    model.generation_config = transformers.GenerationConfig(**IDS, decoder_start_token_id=EOS)
    for part in (model, processor, tiny_tokenizer("<s> $A </s>")):
        part.save_pretrained(folder)


def _save_trocr(folder, settings):
    _save_vision_encoder_decoder(
        folder,
        transformers.ViTConfig(**TOWER, image_size=32, patch_size=8, qkv_bias=False),
        transformers.TrOCRConfig(**BART_DECODER | {"cross_attention_hidden_size": 32} | settings),
        transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}),
    )


def _save_donut(folder, settings):
    _save_vision_encoder_decoder(
        folder,
        transformers.DonutSwinConfig(image_size=[64, 48], embed_dim=16, depths=[2, 2], num_heads=[1, 2], window_size=4),
        transformers.MBartConfig(**BART | {"scale_embedding": True} | settings),
        transformers.DonutImageProcessorPil(size={"height": 64, "width": 48}),
    )


def _save_idefics3(folder, settings):
    """A tile is 48 pixels a side and 9 tokens, and a picture is cut into at most two by two."""
    tokenizer = tiny_tokenizer()
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *places], special_tokens=True)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 48})
    transformers.Idefics3Processor(images, tokenizer, 9, CHAT_TEMPLATE).save_pretrained(folder)
    config = transformers.Idefics3Config(
        text_config=DECODER | {"model_type": "llama", "vocab_size": VOCAB + 8} | settings,
        vision_config=TOWER | {"image_size": 48, "patch_size": 8},
        image_token_id=VOCAB,
        pad_token_id=PAD,
    )
    randomize(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)


def _save_whisper(folder, settings):
    """A window is two seconds. The special tokens are in Whisper's order."""
    tokenizer = tiny_tokenizer("$A")
    names = "endoftext startoftranscript en de fr translate transcribe startoflm startofprev nospeech notimestamps"
    ids = {name: VOCAB + place for place, name in enumerate(names.split())}
    tokenizer.add_tokens([f"<|{name}|>" for name in ids], special_tokens=True)
    tokenizer.eos_token = "<|endoftext|>"  # and like older fine-tunes it lacks the timestamps
    ends = dict.fromkeys(IDS, VOCAB) | {"decoder_start_token_id": VOCAB + 1, "begin_suppress_tokens": [7, VOCAB]}
    sizes = {"vocab_size": len(tokenizer) + 101, "max_source_positions": 100, "max_target_positions": 128}
    layers = {name: value for name, value in BART.items() if name != "max_position_embeddings"}
    config = transformers.WhisperConfig(**layers | ends | sizes | settings)
    model = randomize(transformers.WhisperForConditionalGeneration(config))
    _keep_from_repeating(model.requires_grad_(False))
    model.generation_config = transformers.GenerationConfig(
        **ends,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "de", "fr")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        prev_sot_token_id=ids["startofprev"],
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=list(range(VOCAB + 1, ids["notimestamps"])),
        max_initial_timestamp_index=10,
        max_new_tokens=16,
    )
    for part in (model, transformers.WhisperFeatureExtractor(chunk_length=2), tokenizer):
        part.save_pretrained(folder)


def _save_nemotron_parse(folder, settings):
    from tests.nemotron_parse import save_tiny

    save_tiny(folder, settings)
