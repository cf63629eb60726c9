"""BERT and its kin, which embed or rerank.

The files of RoBERTa and XLM-RoBERTa say `bert` too. The converter cuts the padding's rows off their table of positions,
which makes them BERTs, and their classifier has the form of BERT's. DistilBERT's have no table of token types.
"""

import numpy as np

from tercet.checkpoints.gguf.configs import rope_settings
from tercet.checkpoints.gguf.keys import Config, Keys
from tercet.checkpoints.gguf.names import Views, weights
from tercet.checkpoints.gguf.views import View

# By model type: what transformers calls each of the file's modules.
LAYERS = {"bert": "bert.encoder.layer", "distilbert": "distilbert.transformer.layer", "nomic_bert": "encoder.layers"}
LAYER_MODULES = {
    "bert": {
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
    },
    "distilbert": {
        "attention.q_lin": "attn_q",
        "attention.k_lin": "attn_k",
        "attention.v_lin": "attn_v",
        "attention.out_lin": "attn_output",
        "sa_layer_norm": "attn_output_norm",
        "ffn.lin1": "ffn_up",
        "ffn.lin2": "ffn_down",
        "output_layer_norm": "layer_output_norm",
    },
    "nomic_bert": {"norm1": "attn_output_norm", "norm2": "layer_output_norm"},
}
NOMIC_MATRICES = {
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
}
HEAD_LAYERS = {"bert": "bert.pooler.dense", "distilbert": "pre_classifier"}
CLASSIFIERS = {"bert": "BertForSequenceClassification", "distilbert": "DistilBertForSequenceClassification"}
DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
}


def bert_config(keys: Keys) -> Config:
    config = _encoder_config(keys, "bert")
    if not config["type_vocab_size"]:
        config = {DISTILBERT_KEYS.get(key, key): value for key, value in config.items()}
        config["model_type"] = "distilbert"
    if keys.file.tensors.keys() & {"cls.weight", "cls.output.weight"}:
        return config | _classifier(keys, config["model_type"])
    return config


def nomic_config(keys: Keys) -> Config:
    rope = rope_settings(keys)
    if rope["rope_type"] != "default":
        raise keys.unsupported("is an encoder with scaled positions")
    return _encoder_config(keys, "nomic_bert") | {"rope_parameters": rope, "hidden_act": "silu", "pad_token_id": 0}


def _encoder_config(keys: Keys, model_type: str) -> Config:
    if keys("attention.causal", bool, False):
        raise keys.unsupported("is a BERT with causal attention")
    hidden, types = keys("embedding_length"), keys.file.tensors.get("token_types.weight")
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": keys("feed_forward_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys("attention.head_count"),
        "max_position_embeddings": keys("context_length"),
        "layer_norm_eps": keys("attention.layer_norm_epsilon", float),
        "type_vocab_size": 0 if types is None else int(np.prod(types.shape)) // hidden,
        "gguf_pooling": {"mode": "mean"},  # where the file names none
    }


def _classifier(keys: Keys, model_type: str) -> Config:
    """The head's tensors make it one. The converter writes no pooling_type for it."""
    tensors = keys.file.tensors
    if not tensors.keys() >= {"cls.weight", "cls.output.weight"}:
        raise ValueError(
            f"{keys.file.path} has only one of the two layers of its classifier, so its scores would be wrong. "
            "llama.cpp's converter leaves out BERT's pooler. Load the model's checkpoint in transformers' format."
        )
    count = int(np.prod(tensors["cls.output.weight"].shape[:-1]))
    labels = keys("classifier.output_labels", list[str], [f"LABEL_{index}" for index in range(count)])
    return {
        "architectures": [CLASSIFIERS[model_type]],
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "gguf_pooling": {},
    }


def encoder_outer(config: Config) -> Views:
    kind = config["model_type"]
    if kind == "nomic_bert":
        embeddings, norm = "embeddings", "emb_ln"
    else:
        embeddings, norm = f"{kind}.embeddings", f"{kind}.embeddings.LayerNorm"
        yield from weights({f"{embeddings}.position_embeddings": "position_embd"})
        yield from weights({HEAD_LAYERS[kind]: "cls"}, bias=True)
        yield "classifier.weight", View(("cls.output.weight",), finish=np.atleast_2d)
        yield "classifier.bias", View(("cls.output.bias",))
    yield from weights({f"{embeddings}.word_embeddings": "token_embd"})
    yield from weights({f"{embeddings}.token_type_embeddings": "token_types"}, finish=np.atleast_2d)
    yield from weights({norm: "token_embd_norm"}, bias=True)


def encoder_layer(config: Config) -> Views:
    yield from weights(LAYER_MODULES[config["model_type"]], bias=True)
    if config["model_type"] == "nomic_bert":
        yield from weights(NOMIC_MATRICES)
