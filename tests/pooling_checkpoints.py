"""Tiny random checkpoints that embed or classify, some with the files of sentence-transformers."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

from tests.checkpoints import BOS, CHAT_TEMPLATE, EOS, IDS, TEXT_MODELS, VOCAB, _root, randomize, tiny_tokenizer

LIMIT = 96  # the tokenizer's
ENCODER = IDS | {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER |= {"intermediate_size": 96, "max_position_embeddings": 200}
ENCODERS = {
    "bert": ENCODER,
    "roberta": ENCODER | {"type_vocab_size": 1},
    "xlm-roberta": ENCODER | {"type_vocab_size": 1, "hidden_act": "relu"},
    "camembert": ENCODER | {"type_vocab_size": 1},
    "mpnet": ENCODER,
    "nomic_bert": ENCODER,
    "distilbert": IDS | {"vocab_size": VOCAB, "dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 96},
}
ALL_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"prompts": {"query": "Question: ", "passage": "Text: "}}
NORMALIZE = ("Normalize", {})


def pooling(**settings):
    return "Pooling", {"word_embedding_dimension": 64} | settings


def dense(inputs, outputs, activation="torch.nn.modules.activation.Tanh", **settings):
    return "Dense", {"in_features": inputs, "out_features": outputs, "activation_function": activation} | settings


def pooling_checkpoint(family, auto="AutoModel", modules=(), transformer=None, model=None, **settings):
    """`modules` follow the Transformer. `transformer` and `model` are the contents of the two files of settings."""
    folder = Path(tempfile.mkdtemp(prefix=family, dir=_root()))
    model_type, defaults = (family, ENCODERS[family]) if family in ENCODERS else TEXT_MODELS[family]
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **defaults | settings)
        randomize(getattr(transformers, auto).from_config(config)).save_pretrained(folder)
        _tokenizer(family).save_pretrained(folder)
        if modules:
            _save_modules(folder, modules)
            (folder / "sentence_bert_config.json").write_text(json.dumps(transformer or {"max_seq_length": LIMIT}))
            (folder / "config_sentence_transformers.json").write_text(json.dumps(model or {}))
    return str(folder)


def classifier(family, labels=3, **settings):
    names = {index: f"class {index}" for index in range(labels)}
    return pooling_checkpoint(family, "AutoModelForSequenceClassification", id2label=names, **settings)


def _tokenizer(family):
    types = ["token_type_ids"] * (family in ("bert", "nomic_bert"))
    tokenizer = tiny_tokenizer(model_input_names=["input_ids", *types, "attention_mask"])
    single, pair = "<s> $A </s>", "<s> $A </s> $B:1 </s>:1" if types else "<s> $A </s> </s> $B </s>"
    if family not in ENCODERS:
        single, pair, tokenizer.chat_template = "$A </s>", "$A $B </s>", CHAT_TEMPLATE
    special = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, pair, special)
    tokenizer.model_max_length = LIMIT
    return tokenizer


def _save_modules(folder, modules):
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings) in enumerate(modules, 1):
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        path, name = f"{index}_{kind}", f"sentence_transformers.{package}.{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": name})
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(settings))
        if kind == "Dense":
            outputs, inputs = settings["out_features"], settings["in_features"]
            tensors = {"linear.weight": torch.randn(outputs, inputs) / inputs**0.5}
            tensors |= {"linear.bias": torch.randn(outputs)} if settings.get("bias", True) else {}
            if settings.get("use_residual") and inputs != outputs:
                tensors["residual.weight"] = torch.randn(outputs, inputs) / inputs**0.5
            save_file(tensors, folder / path / "model.safetensors")
        elif kind == "LayerNorm":  # as releases before safetensors saved it
            tensors = {f"norm.{part}": torch.randn(settings["dimension"]) for part in ("weight", "bias")}
            torch.save(tensors, folder / path / "pytorch_model.bin")
    (folder / "modules.json").write_text(json.dumps(listed))


FLAT_MESSAGES = {name: {"method": "forward", "method_output_name": "logits"} for name in ("text", "message")}
FLAT_MESSAGES["message"]["format"] = "flat"
CHECKPOINTS = {
    **{f"{name} embeds": lambda name=name: pooling_checkpoint(name, "AutoModelForMaskedLM") for name in ENCODERS},
    **{f"{name} classifies": lambda name=name: classifier(name) for name in ("bert", "roberta", "mpnet", "distilbert")},
    "every module": lambda: pooling_checkpoint(
        "bert",
        modules=[
            pooling(pooling_mode=ALL_MODES, include_prompt=False),
            dense(384, 48, use_residual=True),
            NORMALIZE,
            dense(48, 48, "torch.nn.modules.linear.Identity", bias=False, use_residual=True),
            ("LayerNorm", {"dimension": 48}),
            NORMALIZE,
        ],
        transformer={"max_seq_length": 80, "do_lower_case": True},
        model=PROMPTS | {"default_prompt_name": "passage", "truncate_dim": 40},
    ),
    "older flags": lambda: pooling_checkpoint(
        "mpnet", modules=[pooling(pooling_mode_mean_tokens=True, pooling_mode_cls_token=True)]
    ),
    "qwen3 embeds": lambda: pooling_checkpoint(
        "qwen3", modules=[pooling(pooling_mode_lasttoken=True), NORMALIZE], model=PROMPTS
    ),
    "mistral averages": lambda: pooling_checkpoint("mistral", modules=[pooling(pooling_mode="weightedmean")]),
    "a hybrid embeds": lambda: pooling_checkpoint("qwen3_next", modules=[pooling(pooling_mode="lasttoken")]),
    "granite scales no state": lambda: pooling_checkpoint("granite", modules=[pooling(pooling_mode="mean")]),
    "llama classifies": lambda: classifier("llama", pad_token_id=EOS),
    "gpt2 scores": lambda: classifier("gpt2", labels=1),
    "qwen3 answers yes or no": lambda: pooling_checkpoint(
        "qwen3",
        "AutoModelForCausalLM",
        [("LogitScore", {"true_token_id": 20, "false_token_id": 30})],
        {
            "transformer_task": "text-generation",
            "modality_config": FLAT_MESSAGES,
            "module_output_name": "causal_logits",
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        },
        {"model_type": "CrossEncoder", "prompts": {"task": "Judge."}, "default_prompt_name": "task"},
    ),
}
