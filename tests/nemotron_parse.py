"""A reference for Nemotron Parse, assembled from transformers' RADIO and mBART layers, and a tiny checkpoint of it."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import nn
from transformers.models.mbart.modeling_mbart import MBartDecoderLayer

from tests.checkpoints import BART_DECODER, IDS, VOCAB, randomize, tiny_tokenizer

RADIO = "encoder.model_encoder.radio_model"
# The checkpoint's names, and patterns for those of transformers' RADIO, which differ between its releases.
RENAMED = {
    "model.patch_generator.embedder": "embeddings.patch_projection",
    "model.patch_generator.pos_embed": "embeddings.position_embedding",
    "model.patch_generator.cls_token.token": "embeddings.cls_register_token",
    "model.blocks": "encoder.layer",
    "attn.proj": "attention.(o_proj|output.dense)",
    "attn.qkv": "attention.([qkv]_proj|attention.(query|key|value))",
}
CONTROLS = "output_plain output_markdown output_no_text output_ocr predict_bbox no_bbox bbox no_classes predict_classes"
TEACHERS = [{"name": name, "use_summary": name != "sam"} for name in ("clip", "siglip", "dino_v2", "sam")]
CONFIG = IDS | {
    "model_type": "nemotron_parse",
    "auto_map": {"AutoConfig": "absent.Config", "AutoModel": "absent.Model"},  # the real one has remote code too
    "is_encoder_decoder": True,
    "image_size": [128, 112],  # 8 by 7 patches, so that the neck drops three columns, as the real one does
    "max_sequence_length": 512,
    "tie_word_embeddings": False,
    "decoder_start_token_id": 2,
    "vocab_size": 50009,
    "encoder": {
        "patch_size": 16,
        "args": {"model": "vit_tiny_patch16_224", "cpe_max_size": 160, "register_multiple": 8, "teachers": TEACHERS},
    },
    "decoder": BART_DECODER
    | {"vocab_size": 50016, "scale_embedding": True, "decoder_start_token_id": None, "num_hidden_layers": 12},
}


class Reference(nn.Module):
    """Apart from RADIO's, its tensors have the checkpoint's names."""

    def __init__(self, config):
        super().__init__()
        self.rows, self.columns = (side // 16 for side in config["image_size"])
        self.radio = transformers.RadioModel(
            transformers.RadioConfig(
                hidden_size=192,
                num_attention_heads=3,
                num_hidden_layers=12,
                max_img_size=config["encoder"]["args"]["cpe_max_size"],
                num_cls_tokens=4,
                num_registers=4,
                summary_idxs=[0, 1, 2],
            )
        )
        text = transformers.MBartConfig(**config["decoder"], attn_implementation="eager")
        width = text.d_model
        self.encoder = nn.ModuleDict({f"layer_norm{number}": nn.LayerNorm(width, 1e-6) for number in (1, 2, 3)})
        self.encoder.conv1 = nn.Conv1d(192, width, 1)
        self.encoder.conv2 = nn.Conv2d(width, width, (1, 4), (1, 4), bias=False)
        self.encoder.sum_proj = nn.Linear(3 * 192, width)
        self.decoder = nn.ModuleDict({name: nn.LayerNorm(width) for name in ("layernorm_embedding", "layer_norm")})
        self.decoder.embed_tokens = nn.Embedding(text.vocab_size, width)
        self.decoder.layers = nn.ModuleList(MBartDecoderLayer(text, index) for index in range(text.decoder_layers))
        self.lm_head = nn.Linear(width, text.vocab_size, bias=False)

    @classmethod
    def load(cls, folder):
        model = cls(json.loads(Path(folder, "config.json").read_text())).eval()
        stored = load_file(Path(folder, "model.safetensors"))
        for name, tensors in model.stored_tensors().items():
            for tensor, part in zip(tensors, stored[name].chunk(len(tensors)), strict=True):
                tensor.copy_(part)
        return model

    def stored_tensors(self):
        """By a name in the checkpoint, the tensors that it holds one after another."""
        found = {}
        for name, tensor in self.state_dict().items():
            if name.startswith("radio."):
                for stored, pattern in RENAMED.items():
                    name = re.sub(pattern, stored, name)
                name = RADIO + name.removeprefix("radio")
            if "layer_scale" not in name:  # the real model has none; they stay at 1
                found.setdefault(name, []).append(tensor)
        return found

    @torch.no_grad()
    def encode(self, pixels):
        """[3, height, width] from 0 to 1, not yet normalised -> [1, positions, width]."""
        neck, output = self.encoder, self.radio(pixels[None])
        features = neck.layer_norm1(neck.conv1(output.features.mT).mT)
        features = neck.conv2(features.mT.unflatten(2, (self.rows, self.columns))).flatten(2).mT
        return torch.cat([neck.layer_norm2(features), neck.layer_norm3(neck.sum_proj(output.summary))[:, None]], dim=1)

    @torch.no_grad()
    def forward(self, encoded, ids):
        """[len(ids), vocab] logits."""
        decoder = self.decoder
        states = decoder.embed_tokens(torch.tensor([ids])) * decoder.embed_tokens.embedding_dim**0.5
        states = decoder.layernorm_embedding(states)
        mask = torch.full((1, 1, len(ids), len(ids)), -torch.inf).triu(1)
        for layer in decoder.layers:
            states = layer(states, mask, encoded)
        return self.lm_head(decoder.layer_norm(states))[0]


def save_tiny(folder, settings):
    config = CONFIG | {"decoder": CONFIG["decoder"] | settings}
    tokenizer = json.loads(tiny_tokenizer("<s> $A </s>").backend_tokenizer.to_str())
    tokenizer["model"]["vocab"] |= {f"Ġw{token}": token for token in range(VOCAB, 50000)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(tokenizer)), bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    tokenizer.add_tokens([f"<{name}>" for name in CONTROLS.split()], special_tokens=True)
    tokenizer.save_pretrained(folder)

    tensors = {name: torch.cat(parts) for name, parts in randomize(Reference(config)).stored_tensors().items()}
    save_file(tensors | {"decoder.embed_positions.weight": torch.randn(514, 64)}, folder / "model.safetensors")
    defaults = IDS | {"decoder_start_token_id": 2, "forced_eos_token_id": 2, "repetition_penalty": 1.1}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"max_new_tokens": 9000}))
    (folder / "config.json").write_text(json.dumps(config))
