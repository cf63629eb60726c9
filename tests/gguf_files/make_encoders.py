"""Makes the files in encoders/ from tiny random models with llama.cpp's converter, and records transformers' results.

python -m tests.gguf_files.make_encoders PATH/TO/llama.cpp
"""

import json
import sys
from pathlib import Path

import transformers as hf

from tercet.core.config import EngineConfig
from tercet.frontend.tools.verify.pooling import PoolingReference
from tests.checkpoints import CORPUS, VOCAB, tiny_sentencepiece
from tests.gguf_files import HERE
from tests.gguf_files.make_families import round_weights, use_converter
from tests.pooling_checkpoints import classifier, pooling, pooling_checkpoint

ENCODERS = HERE / "encoders"
TEXTS = ["The Café's  ①st cat,\n猫 [x]", CORPUS[:60]]
PAIRS = [("Who is it?", CORPUS[:40])]
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
FIRST_TOKEN = [pooling(pooling_mode="cls")]
NOMIC = {  # its own keys, which the converter reads
    "n_positions": 8192,
    "activation_function": "swiglu",
    "causal": False,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved"], False),
}
CHECKPOINTS = {
    "bert": lambda: pooling_checkpoint("bert", modules=FIRST_TOKEN, **SMALL),
    "bert_reranker": lambda: classifier("bert", labels=1, **SMALL),
    "distilbert": lambda: classifier("distilbert", dim=32, hidden_dim=32),
    "nomic": lambda: pooling_checkpoint("nomic_bert", modules=[pooling(pooling_mode="mean")], **SMALL | NOMIC),
    "xlm_roberta_reranker": lambda: classifier("xlm-roberta", labels=1, hidden_act="gelu", vocab_size=96, **SMALL),
}


def _save_tokenizer(name, folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    if name.startswith("xlm"):
        (folder / "rules.tsv").write_text("2460\t31\nA\t20\n")  # a circled digit becomes a digit, and a newline a space
        rules = {"normalization_rule_name": "user_defined", "normalization_rule_tsv": str(folder / "rules.tsv")}
        options = rules | {"byte_fallback": False, "remove_extra_whitespaces": True, "hard_vocab_limit": False}
        (folder / "sentencepiece.bpe.model").write_bytes(tiny_sentencepiece("unigram", 100, **options))
        tokenizer = hf.XLMRobertaTokenizer.from_pretrained(folder)
    else:
        untrained = hf.BertTokenizer(do_lower_case=name != "distilbert")
        tokenizer = untrained.train_new_from_iterator([CORPUS, TEXTS[0]], VOCAB, show_progress=False)
    tokenizer.save_pretrained(folder)


def make(name):
    import gguf
    from conversion import get_model_class

    folder = Path(CHECKPOINTS[name]())
    _save_tokenizer(name, folder)
    round_weights(folder)
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    converter = get_model_class(architecture)
    converter.get_vocab_base_pre = lambda *_: "bert-bge"  # it knows published tokenizers by a hash
    converter(folder, gguf.LlamaFileType.MOSTLY_BF16, ENCODERS / f"{name}.gguf").write()
    reference = PoolingReference(EngineConfig(model=str(folder)), 96)
    results = map(reference.run, TEXTS + PAIRS * ("reranker" in name))
    return [(ids, [round(value, 6) for value in vector.tolist()]) for ids, vector in results]


if __name__ == "__main__":
    use_converter(sys.argv[1])
    ENCODERS.mkdir(exist_ok=True)
    (ENCODERS / "results.json").write_text(json.dumps({name: make(name) for name in CHECKPOINTS}) + "\n")
