"""Tiny random draft heads, and what each should guess: by transformers where it has the head, and else in plain torch.

Each reference takes a sequence's known tokens and the draft that follows them, and returns the logits of each guess.
"""

import copy
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayer

from tests.checkpoints import VOCAB, _root, randomize, tiny_checkpoint
from tests.published import CONFIGS, published_checkpoint

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, INNER = 64, 4, 2, 16, 96
LAYER = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": 32,  # which a head may outrun
    "rope_theta": 500.0,
}
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}


def new_folder():
    return Path(tempfile.mkdtemp(prefix="head", dir=_root()))


@cache
def model_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def streams(model, ids):
    """After 0, 1 and so on to all layers, each [tokens, hidden]."""
    found = []
    layers = model.model.layers
    hooks = [layer.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0][0])) for layer in layers]
    hooks.append(model.model.norm.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0][0])))
    model.model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return found


# MTP


def mtp_layer(model):
    """transformers' own, with a layer of the model's kind that has full attention."""
    config, index = copy.deepcopy(model.config), model.config.num_hidden_layers
    if getattr(config, "layer_types", None):
        kind = "indexed_attention" if hasattr(config, "index_topk") else "full_attention"
        config.layer_types = [*config.layer_types, kind]
    if getattr(config, "mlp_layer_types", None):
        config.mlp_layer_types = [*config.mlp_layer_types, "sparse"]
    if getattr(config, "indexer_types", None):
        config.indexer_types = [*config.indexer_types, "full"]
    layer = MtpLayer(config, type(model.model.layers[-1]), type(model.model.norm), index)
    if config.model_type == "glm_moe_dsa":  # whose layers also return their choice of tokens
        layer.mtp_block.register_forward_hook(lambda _, inputs, output: output[0])
    return layer


def run_mtp(model, layer, next_ids, states):
    """[batch, tokens] and [batch, tokens, hidden] -> the head's states."""
    positions = torch.arange(1, 1 + next_ids.shape[1]).expand(next_ids.shape)
    by_axis = positions.expand(3, -1, -1) if "qwen3_5" in model.config.model_type else positions
    mask = torch.full((next_ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    if hasattr(model.config, "index_topk"):
        mask = create_compression_mask(model.config, states, None, None)
    return layer(
        model.model.embed_tokens(next_ids), states, model.model.rotary_emb(states, by_axis), mask, positions, None
    )


def add_mtp(folder, model, layer):
    """Under the names that the family's makers use."""
    tensors = load_file(Path(folder) / "model.safetensors")
    last = f"model.layers.{model.config.num_hidden_layers}"
    for name, tensor in layer.state_dict().items():
        owner, _, rest = name.partition(".")
        if model.config.model_type.startswith("qwen"):
            name = f"mtp.{(QWEN_NAMES | {'mtp_block': 'layers.0'})[owner]}.{rest}"
        elif owner == "mtp_block":
            name = f"{last}.{rest}"
        else:
            name = f"{last}.{owner.replace('post_norm', 'shared_head.norm')}.{rest}"
        tensors[name] = tensor.contiguous()
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})


def random_mtp(model):
    torch.manual_seed(1)
    return randomize(mtp_layer(model))


def copy_with_mtp(source, model, layer):
    folder = shutil.copytree(source, new_folder(), dirs_exist_ok=True)
    add_mtp(folder, model, layer)
    return str(folder)


@cache
def with_mtp(family):
    """A checkpoint with its head, and the reference."""
    source = published_checkpoint(family) if family in CONFIGS else tiny_checkpoint(family)
    model = model_in(source)
    layer = random_mtp(model)
    return copy_with_mtp(source, model, layer), mtp_reference(model, layer)


def mtp_reference(model, layer):
    def reference(known, draft):
        states = model.model(torch.tensor([known[:-1]])).last_hidden_state
        logits = []
        for count in range(len(draft)):
            last = run_mtp(model, layer, torch.tensor([known[1:] + draft[:count]]), states)[:, -1:]
            states = torch.cat([states, last], dim=1)
            logits.append(model.lm_head(last[0, 0]))
        return logits

    return reference


@cache
@torch.no_grad()
def nemotron_with_mtp():
    """transformers has no such head, so the reference joins two of its layers."""
    source = published_checkpoint("Nemotron-3-Nano")
    folder, model = shutil.copytree(source, new_folder(), dirs_exist_ok=True), model_in(source)
    attention, experts = copy.deepcopy(model.model.layers[1:3])
    attention.enorm, attention.hnorm, experts.final_layernorm = (copy.deepcopy(attention.norm) for _ in range(3))
    attention.eh_proj = torch.nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
    torch.manual_seed(1)
    head = randomize(torch.nn.ModuleList([attention, experts])).state_dict(prefix="mtp.layers.")
    for part in ("up_proj", "down_proj"):  # as NVIDIA stores them
        for index, matrix in enumerate(head.pop(f"mtp.layers.1.mixer.experts.{part}")):
            head[f"mtp.layers.1.mixer.experts.{index}.{part}.weight"] = matrix.clone()
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")

    @torch.no_grad()
    def reference(known, draft):
        states, logits = model.model(torch.tensor([known[:-1]])).last_hidden_state, []
        for count in range(len(draft)):
            embedded = model.model.embeddings(torch.tensor([known[1:] + draft[:count]]))
            joined = attention.eh_proj(torch.cat([attention.enorm(embedded), attention.hnorm(states)], dim=2))
            mask = torch.full((joined.shape[1],) * 2, -torch.inf).triu(1)[None, None]
            last = experts.final_layernorm(experts(attention(joined, attention_mask=mask)))[:, -1:]
            states = torch.cat([states, last], dim=1)
            logits.append(model.lm_head(last[0, 0]))
        return logits

    return str(folder), reference


# Gemma 4's assistant


@cache
def assistant(family, *, ordered):
    folder, model = new_folder(), model_in(tiny_checkpoint(family))
    text = model.config.to_dict() | {"hidden_size": 32, "intermediate_size": 48, "enable_moe_block": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    text["num_kv_shared_layers"] = text["num_hidden_layers"]
    clusters = {"use_ordered_embeddings": ordered, "num_centroids": 24, "centroid_intermediate_top_k": 5}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=HIDDEN, **clusters)
    torch.manual_seed(1)
    head = randomize(transformers.Gemma4AssistantForCausalLM(config))
    if ordered:
        head.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB))
    head.save_pretrained(folder)

    def reference(known, draft):
        output = model.model(torch.tensor([known[:-1]]), return_shared_kv_states=True, use_cache=False)
        kv = dict(output.shared_kv_states)
        kv["sliding_attention"] = [part[:, :, 1 - model.config.sliding_window :] for part in kv["sliding_attention"]]
        state, logits = output.last_hidden_state[:, -1:], []
        for token in [known[-1], *draft[:-1]]:
            joined = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), state], dim=2)
            output = head(inputs_embeds=joined, position_ids=torch.tensor([[len(known) - 1]]), shared_kv_states=kv)
            state, scores = output.last_hidden_state, output.logits[0, 0]
            logits.append(scores.masked_fill(scores == scores.min(), -torch.inf) if ordered else scores)
        return logits

    return str(folder), reference


# EAGLE-3 and DFlash


class Plain:
    """Random tensors, each made when it is first used, and the parts of a layer."""

    def __init__(self):
        self.tensors = {}
        self._random = torch.Generator().manual_seed(1)

    def tensor(self, name, *shape, mean=0.0, deviation=0.3):
        if name not in self.tensors:
            self.tensors[name] = torch.normal(mean, deviation, shape, generator=self._random)
        return self.tensors[name]

    def linear(self, name, x, outputs):
        return x @ self.tensor(f"{name}.weight", outputs, x.shape[-1], deviation=x.shape[-1] ** -0.5).T

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensor(f"{name}.weight", x.shape[-1], mean=1.0), 1e-6)

    def mlp(self, name, x):
        gate, up = (self.linear(f"{name}.mlp.{part}_proj", x, INNER) for part in ("gate", "up"))
        return self.linear(f"{name}.mlp.down_proj", F.silu(gate) * up, HIDDEN)

    def attention(self, name, x, sees, *, normed=False):
        """`sees` is [queries, keys], and the queries are the last tokens of `x`."""
        angles = torch.arange(len(x))[:, None] / LAYER["rope_theta"] ** (torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        parts = {}
        for part, count in {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}.items():
            heads = self.linear(f"{name}.self_attn.{part}_proj", x, count * HEAD_SIZE).unflatten(1, (count, -1))
            heads = heads.transpose(0, 1).repeat_interleave(HEADS // count, 0)
            if part != "v":
                a, b = (self.norm(f"{name}.self_attn.{part}_norm", heads) if normed else heads).chunk(2, dim=2)
                heads = torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=2)
            parts[part] = heads
        mixed = F.scaled_dot_product_attention(parts["q"][:, -len(sees) :], parts["k"], parts["v"], sees)
        return self.linear(f"{name}.self_attn.o_proj", mixed.transpose(0, 1).flatten(1), HIDDEN)

    def own_logits(self, x, size):
        """Over every third token of the model's."""
        self.tensors["d2t"] = 2 * torch.arange(size)
        logits = torch.full((*x.shape[:-1], VOCAB), -torch.inf)
        logits[..., ::3] = self.linear("lm_head", x, size)
        return logits

    def save(self, config, reference):
        folder = new_folder()
        reference([7, 8, 9], [10, 11])
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder), reference


@cache
def eagle3(family, *, speculators):
    """In the speculators format it has every option, and its own embeddings."""
    model, plain, size = model_in(tiny_checkpoint(family)), Plain(), VOCAB // 3
    name, taps = ("layers.0", [0, 1, 2]) if speculators else ("midlayer", [2, 1, 0])

    def reference(known, draft):
        tapped = [streams(model, known[:-1])[depth] for depth in taps]
        table = model.model.embed_tokens.weight
        if speculators:
            tapped = plain.norm("input_norm", torch.cat(tapped, dim=1)).chunk(3, dim=1)
            tapped = [plain.norm(f"fc_norm.{index}", part) for index, part in enumerate(tapped)]
            table = plain.tensor("embed_tokens.weight", VOCAB, HIDDEN)
        states, logits = plain.linear("fc", torch.cat(tapped, dim=1), HIDDEN), []
        for count in range(len(draft)):
            embedded = plain.norm(f"{name}.input_layernorm", table[known[1:] + draft[:count]])
            normed = plain.norm(f"{name}.hidden_norm", states)
            sees = torch.ones(1, len(states), dtype=torch.bool)
            stream = (normed if speculators else states)[-1:] + plain.attention(
                name, torch.cat([embedded, normed], 1), sees
            )
            stream = stream + plain.mlp(name, plain.norm(f"{name}.post_attention_layernorm", stream))
            final = plain.norm("norm", stream)
            states = torch.cat([states, final if speculators else stream])
            logits.append(plain.own_logits(final[0], size))
        return logits

    layer, own = LAYER | {"num_hidden_layers": 1}, {"eagle_aux_hidden_state_layer_ids": taps}
    config = layer | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": own}
    if speculators:
        config = own | {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
        config |= {"norm_before_fc": True, "fc_norm": True, "norm_output": True}
    return plain.save(config | {"draft_vocab_size": size}, reference)


@cache
def dflash(family, *, version, speculators=False):
    """Its first layer has a window, which is causal in version 1."""
    model, plain = model_in(tiny_checkpoint(family)), Plain()
    mask_id, window, rank, top_k, group = 5, 20, 8, 6, 16

    def convolved(name, x, branch):
        if version == 1:
            return branch(x)
        changes = plain.linear(f"{name}.kernel_projection", x, 2 * 2 * HIDDEN // group).view(len(x), 2, 2, -1)
        kernels = plain.tensor(f"{name}.base_kernel", 2, 2, HIDDEN, mean=0.5) + changes.repeat_interleave(group, 3)
        y = branch(kernels[:, 0, 0] * x + kernels[:, 0, 1] * F.pad(x[:-1], (0, 0, 1, 0)))
        return kernels[:, 1, 0] * y + kernels[:, 1, 1] * F.pad(y[:-1], (0, 0, 1, 0))

    def selected(logits, state, previous):
        books = [
            plain.tensor(f"candidate_selector.{side}_codebook", VOCAB, rank) for side in ("predecessor", "successor")
        ]
        link = books[0][previous] * plain.linear("candidate_selector.hidden_projection", state, rank)
        return (logits + books[1] @ link).masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)

    def reference(known, draft):
        tapped = torch.cat(streams(model, known[:-1])[1:3], dim=1)
        context = plain.norm("hidden_norm", plain.linear("fc", tapped, HIDDEN))
        stream = model.model.embed_tokens.weight[[known[-1]] + [mask_id] * len(draft)]
        positions = torch.arange(len(known) + len(draft))
        back = positions[len(context) :, None] - positions
        windowed = (back < window) & ((back >= 0) | (version == 2))
        for name, sees in {"layers.0": windowed, "layers.1": torch.ones_like(windowed)}.items():

            def attend(x, name=name, sees=sees):
                return plain.attention(name, torch.cat([context, x]), sees, normed=True)

            stream = stream + convolved(f"{name}.attention_conv", plain.norm(f"{name}.input_layernorm", stream), attend)
            normed = plain.norm(f"{name}.post_attention_layernorm", stream)
            stream = stream + convolved(f"{name}.mlp_conv", normed, lambda x, name=name: plain.mlp(name, x))
        states = plain.norm("norm", stream)[1:]
        logits = plain.own_logits(states, VOCAB // 3) if speculators else model.lm_head(states)
        if version == 1:
            return list(logits)
        return list(map(selected, logits, states, [known[-1], *draft]))

    layer = LAYER | {"num_hidden_layers": 2, "sliding_window": window}
    layer["layer_types"] = ["sliding_attention", "full_attention"]
    own = {"mask_token_id": mask_id}
    if version == 2:
        own |= {"conv_kernel_size": 2, "conv_group_size": group, "selector_rank": rank, "selector_top_k": top_k}
    if speculators:
        config = own | {"speculators_model_type": "dflash", "transformer_layer_config": layer}
        config |= {"aux_hidden_state_layer_ids": [1, 2], "draft_vocab_size": VOCAB // 3}
        config["sliding_window_non_causal"] = version == 2
    else:
        config = layer | {"model_type": "qwen3", "dflash_config": own | {"target_layer_ids": [0, 1]}}
        config |= {"architectures": ["DFlashDraftModel"]}
        if version == 2:
            config |= {"architectures": ["DFlash2DraftModel"], "is_causal": False}
    return plain.save(config | {"block_size": 8}, reference)


# The model's family, and what makes its head.
SEPARATE = {
    "eagle3": ("qwen3", lambda family: eagle3(family, speculators=False)),
    "eagle3, speculators": ("qwen3_5", lambda family: eagle3(family, speculators=True)),
    "dflash": ("qwen3", lambda family: dflash(family, version=1)),
    "dflash2": ("qwen3_5", lambda family: dflash(family, version=2)),
    "dflash2, speculators": ("qwen3", lambda family: dflash(family, version=2, speculators=True)),
    "assistant": ("gemma4", lambda family: assistant(family, ordered=True)),
    "assistant, every token": ("gemma4_moe", lambda family: assistant(family, ordered=False)),
}


def head_options(name):
    """For a family with an MTP head or one of the `SEPARATE`: the model's folder, the options, and the reference."""
    if name in SEPARATE:
        family, make = SEPARATE[name]
        folder, (head, reference) = tiny_checkpoint(family), make(family)
        drafts = {"model": head}
    elif name in ("nemotron_h", "Nemotron-3-Nano"):
        (folder, reference), drafts = nemotron_with_mtp(), {"method": "mtp"}
    else:
        (folder, reference), drafts = with_mtp(name), {"method": "mtp"}
    return folder, {"speculative_config": drafts | {"num_speculative_tokens": 4}}, reference
