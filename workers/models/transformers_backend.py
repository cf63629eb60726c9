"""A decoder-only architecture with no file here: transformers' own model, with paged attention plugged in.

The model sees a step's tokens as one long sequence. That is right only if tokens meet nowhere but in attention, and
the attention is of a kind that `ops` has. The config is searched for what is not, and a trial run checks the rest.
"""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tercet.ops import Layout, Ops
from tercet.workers.layers import Builder
from tercet.workers.layers.rope import check_rope_type
from tercet.workers.layers.transformers_modules import load_module, torch_threads
from tercet.workers.models.base import Batch, Model, ModelSpec

IMPLEMENTATION = "tercet"
TRIAL_TOKENS = 12
BLOCK_SIZE = 16
# Arguments of transformers' attention interface that `ops` has nothing for.
FEATURES = {
    "softcap": "soft-capped attention scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a bias on attention scores",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


class UnsupportedError(ValueError):
    def __init__(self, model_type: str, feature: str) -> None:
        super().__init__(f"The architecture {model_type!r} is not supported: it has {feature}.")


class TransformersModel(Model):
    capturable = False

    def __init__(self, build: Builder) -> None:
        self.ops, self.model_type = build.ops, build.checkpoint.model_type
        skeleton = _skeleton(build)
        text = skeleton.config.get_text_config()
        _check_config(build, skeleton, text)
        length = build.max_model_len(
            getattr(text, "max_position_embeddings", None) or build.config.max_model_len or 2048
        )
        self.spec = ModelSpec(vocab_size=0, max_model_len=length, kv_layers=0, kv_heads=0, head_size=0)
        self.model = load_module(build, skeleton)
        if build.dry_run:
            return
        self._has_experts = any(parameter.ndim == 3 for parameter in self.model.parameters())
        try:
            self._plug_in()
        except UnsupportedError:
            raise
        except Exception as error:  # the code is not ours, and may raise anything
            cause = f"code that fails on paged attention ({type(error).__name__}: {error!s:.200})"
            raise UnsupportedError(self.model_type, cause) from error

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        states = self._run(batch, _Attention(self.ops, self.model_type, batch, kv))
        return states if batch.output_rows is None else states[batch.output_rows]

    def logits(self, states: Tensor) -> Tensor:
        """Through the model's own forward, which may scale or cap them. Its body now hands these states back."""
        self._states = states[None]
        logits: Tensor = self.model(inputs_embeds=self._states, use_cache=False).logits[0]
        return logits.float().contiguous()

    def _run(self, batch: Batch, attention: "_Attention") -> Tensor:
        ids, positions = batch.token_ids[None].long(), batch.positions[None].long()
        # Without a mask, transformers would look for packed sequences in the positions, and wait for a GPU to do so.
        mask = torch.ones_like(ids, dtype=torch.bool)
        _Attention.current = attention
        with torch_threads(self.ops, self._has_experts):  # their matrices are the only ones that torch multiplies
            output = self._body(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False)
        _Attention.current = None
        self._output_type = type(output)
        states: Tensor = output.last_hidden_state[0]
        return states

    def _plug_in(self) -> None:
        """Switch the model to paged attention, learn the pool's shape, and compare a sequence fed in two parts."""
        ids = torch.arange(10, 10 + TRIAL_TOKENS, device=self.ops.device)
        self.model.set_attn_implementation("eager")
        expected = self.model(input_ids=ids[None], use_cache=False).logits[0].float()

        self.model.set_attn_implementation(IMPLEMENTATION)
        body = getattr(self.model.base_model, "decoder", self.model.base_model)
        self._body = body.forward
        body.forward = lambda *_, **__: self._output_type(last_hidden_state=self._states)
        first, second = (_trial_batch(ids, span) for span in (range(4), range(4, TRIAL_TOKENS)))
        self._run(first, survey := _Attention(self.ops, self.model_type, first, None))
        if len(set(survey.shapes)) != 1:
            raise UnsupportedError(self.model_type, "layers whose keys and values are not all of one shape")
        spec = self.spec
        spec.vocab_size, spec.kv_layers = expected.shape[1], len(survey.shapes)
        spec.kv_heads, spec.head_size = survey.shapes[0]

        kv = self.ops.allocate_kv(spec.kv_layers, 1, spec.kv_heads, BLOCK_SIZE, spec.head_size)
        got = torch.cat([self.logits(self.forward(batch, kv)) for batch in (first, second)])
        errors = (got - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)
        exact = self.ops.kv_dtype == torch.float32
        if not (errors.max() < 1e-3 if exact else errors.median() < 0.2):  # rounding may pick other experts for a few
            raise UnsupportedError(self.model_type, "results that change under paged attention")


class _Attention:
    """One forward pass. Layers take the pool's layers in the order in which they call."""

    current: "_Attention | None" = None  # not every model passes keyword arguments down to its attention

    def __init__(self, ops: Ops, model_type: str, batch: Batch, kv: Tensor | None) -> None:
        self.ops, self.model_type, self.batch, self.kv = ops, model_type, batch, kv
        self.shapes: list[tuple[int, int]] = []  # of each call's keys: heads, head size

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, window: Any, options: dict[str, Any]) -> Tensor:
        """[1, heads, tokens, head_size] each -> [1, tokens, heads, head_size]."""
        q, k, v = (x[0].transpose(0, 1).to(self.ops.dtype).contiguous() for x in (q, k, v))
        self.shapes.append((k.shape[1], k.shape[2]))
        if self.kv is None:
            self._survey(module, k, v, window, options)
            return q[None]
        cache, scale = self.kv[len(self.shapes) - 1], options.get("scaling") or q.shape[2] ** -0.5
        self.ops.write_kv(cache, self.batch.slots, k, v)
        return self.ops.attention(q, cache, self.batch.layout, scale, causal=True, window=window).view(1, *q.shape)

    def _survey(self, module: Any, k: Tensor, v: Tensor, window: Any, options: dict[str, Any]) -> None:
        found = {feature: options.get(name) is not None for name, feature in FEATURES.items() if name in options}
        found["keys and values of different sizes"] = k.shape != v.shape
        found["attention that is not causal"] = not getattr(module, "is_causal", True)
        found["an attention mask of its own"] = not isinstance(window, int | None)
        for feature in filter(found.get, found):
            raise UnsupportedError(self.model_type, feature)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    assert _Attention.current is not None
    return _Attention.current(module, query, key, value, attention_mask, options), None


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> int | str | None:
    """What reaches attention in place of a mask: the size of its sliding window. Only overlays need vmap."""
    return "overlaid" if use_vmap else local_size


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def _trial_batch(ids: Tensor, span: range) -> Batch:
    def ints(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=ids.device)

    layout = Layout(ints([0, len(span)]), ints([span.stop]), ints([[0]]), len(span))
    return Batch(token_ids=ids[span.start : span.stop], positions=ints(span), slots=ints(span), layout=layout)


def _skeleton(build: Builder) -> Any:
    checkpoint, trusted = build.checkpoint, build.config.trust_remote_code
    remote = checkpoint.config.get("auto_map", {}).get("AutoModelForCausalLM")
    if checkpoint.model_type not in transformers.CONFIG_MAPPING and not (remote and trusted):
        way_out = "It comes with code of its own, which trust_remote_code runs." if remote else "Try a newer one."
        raise ValueError(
            f"Neither Tercet nor this transformers has the architecture {checkpoint.model_type!r}. {way_out}"
        )
    source = build.config.model if checkpoint.commit else str(checkpoint.folder)
    hub = {"revision": checkpoint.commit, "trust_remote_code": trusted}
    stored, _ = transformers.PreTrainedConfig.get_config_dict(checkpoint.folder)
    overrides = {key: checkpoint.config[key] for key in build.config.hf_overrides} | {"name_or_path": source}
    config = type(transformers.AutoConfig.from_pretrained(source, **hub)).from_dict(stored | overrides)
    own = get_class_from_dynamic_module(remote, source, revision=checkpoint.commit) if remote and trusted else None
    if config.is_encoder_decoder or not (own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise UnsupportedError(checkpoint.model_type, "no native code here, and is not a decoder-only language model")
    with torch.device("meta"):
        return (
            own._from_config(config)
            if own
            else transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        )


def _check_config(build: Builder, skeleton: Any, config: Any) -> None:
    """What can be refused before the weights are downloaded."""
    model_type = build.checkpoint.model_type
    if not build.parallel.is_alone:
        raise ValueError(
            f"{model_type!r} runs on transformers' code, which has no tensor or pipeline parallelism here."
        )
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    names = skeleton.state_dict().keys()
    found = {
        "state-space or recurrent layers": any(name.endswith(".A_log") for name in names)
        or "linear_attention" in kinds,
        f"layers of the kind {', '.join(sorted(kinds))}": kinds,
        "chunked attention": getattr(config, "attention_chunk_size", None),
        FEATURES["softcap"]: getattr(config, "attn_logit_softcapping", None),
        FEATURES["sinks"]: any(name.endswith(".sinks") for name in names),
        "both experts and quantised weights": build.checkpoint.is_quantized
        and any(".experts." in name for name in names),
        "attention that does not go through transformers' attention interface": not skeleton.is_backend_compatible(),
    }
    for feature in filter(found.get, found):
        raise UnsupportedError(model_type, feature)
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:  # one a kind of layer
        check_rope_type(parameters.get("rope_type", "default"))
