"""A decoder-only architecture with no file here: transformers' own model, with paged attention plugged in.

The model sees a step's tokens as one long sequence. That is right only if tokens meet nowhere but in attention, and
the attention is of a kind that `ops` has. The config is searched for what is not, and a trial run checks the rest.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tercet.checkpoints.files import hub_options
from tercet.ops import UNSCALED, KVScales, Layout, Ops
from tercet.workers.layers import Builder
from tercet.workers.layers.rope import check_rope_type
from tercet.workers.layers.transformers_modules import has_plain_experts, load_module, torch_threads
from tercet.workers.models.base import Batch, KVSpec, LayerKV, Model, ModelSpec

IMPLEMENTATION = "tercet"
TRIAL_TOKENS = 12
BLOCK_SIZE = 16
# Arguments of transformers' attention interface that `ops` has nothing for.
FEATURES = {
    "sinks": "attention sinks of its own kind",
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
        self.spec = ModelSpec(vocab_size=0, max_model_len=build.max_model_len(_longest(build, text)))
        self.model = load_module(build, skeleton)
        self._kv_scales: dict[Any, KVScales] = {}  # by module. The trial's cache is not rounded, and has none.
        if build.dry_run:
            self._survey_without_weights()
            return
        self._has_experts = any(parameter.ndim == 3 for parameter in self.model.parameters())
        try:
            self._plug_in()
        except UnsupportedError:
            raise
        except Exception as error:  # the code is not ours, and may raise anything
            cause = f"code that fails on paged attention ({type(error).__name__}: {error!s:.200})"
            raise UnsupportedError(self.model_type, cause) from error
        self._kv_scales = {module: build.kv_scales(name) for name, module in self.model.named_modules()}

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        states = self._run(batch, _PagedPass(self.ops, self.model_type, batch.layer_kv, self._kv_scales))
        return states if batch.output_rows is None else states[batch.output_rows]

    def logits(self, states: Tensor) -> Tensor:
        """Through the model's own forward, which may scale or cap them. Its body now hands these states back."""
        self._states = states[None]
        logits: Tensor = self.model(inputs_embeds=self._states, use_cache=False).logits[0]
        return logits.float().contiguous()

    def _run(self, batch: Batch, attention: "_PagedPass") -> Tensor:
        ids, positions = batch.token_ids[None].long(), batch.positions[None].long()
        # Without a mask, transformers would look for packed sequences in the positions, and wait for a GPU to do so.
        mask = torch.ones_like(ids, dtype=torch.bool)
        _PagedPass.current = attention
        with torch_threads(self.ops, self._has_experts):  # their matrices are the only ones that torch multiplies
            output = self._body(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False)
        _PagedPass.current = None
        self._output_type = type(output)
        states: Tensor = output.last_hidden_state[0]
        return states

    def _survey(self, ids: Tensor) -> list[KVSpec]:
        """Switch the model to paged attention, and learn what its layers ask of that."""
        self.model.set_attn_implementation(IMPLEMENTATION)
        body = getattr(self.model.base_model, "decoder", self.model.base_model)
        self._body = body.forward
        body.forward = lambda *_, **__: self._output_type(last_hidden_state=self._states)
        self._run(_trial_batch(ids, range(4)), survey := _PagedPass(self.ops, self.model_type, None, {}))
        return survey.specs

    def _survey_without_weights(self) -> None:
        """Code that looks at its tensors' values fails on the meta device, and is surveyed only once it is loaded."""
        self._has_experts = False
        with suppress(ValueError):  # if it has no experts
            self.model.set_experts_implementation("batched_mm")  # the one whose shapes depend on no values
        try:
            self._survey(torch.zeros(TRIAL_TOKENS, dtype=torch.int32, device="meta"))
        except UnsupportedError:
            raise
        except Exception:
            return

    def _plug_in(self) -> None:
        """Compare a sequence that is fed in two parts with the model's own result."""
        ids = torch.arange(10, 10 + TRIAL_TOKENS, device=self.ops.device)
        self.model.set_attn_implementation("eager")
        expected = self.model(input_ids=ids[None], use_cache=False).logits[0].float()

        spec = self.spec
        spec.vocab_size = expected.shape[1]
        spec.layer_kv = [layer.within(spec.max_model_len) for layer in self._survey(ids)]
        if not spec.layer_kv:
            raise UnsupportedError(self.model_type, "no attention")
        dtype = self.ops.model_dtype
        caches = [
            self.ops.allocate_kv(1, 1, layer.heads, BLOCK_SIZE, layer.head_size, dtype)[0] for layer in spec.layer_kv
        ]
        batches = [_trial_batch(ids, span, caches) for span in (range(4), range(4, TRIAL_TOKENS))]
        got = torch.cat([self.logits(self.forward(batch, caches[0])) for batch in batches])
        errors = (got - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)
        exact = dtype == torch.float32
        if not (errors.max() < 1e-3 if exact else errors.median() < 0.2):  # rounding may pick other experts for a few
            raise UnsupportedError(self.model_type, "results that change under paged attention")


class _PagedPass:
    """One forward pass. Layers take the caches in the order in which they call. Without any, it is a survey."""

    current: "_PagedPass | None" = None  # not every model passes keyword arguments down to its attention

    def __init__(
        self, ops: Ops, model_type: str, layer_kv: Sequence[LayerKV] | None, kv_scales: dict[Any, KVScales]
    ) -> None:
        self.ops, self.model_type = ops, model_type
        self.kv_scales = kv_scales
        self.layer_kv = None if layer_kv is None else iter(layer_kv)
        self.specs: list[KVSpec] = []  # what a survey found

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, window: Any, options: dict[str, Any]) -> Tensor:
        """[1, heads, tokens, size] each -> [1, tokens, heads, value_size]. Narrower keys or values are padded."""
        size, value_size, scale = max(k.shape[3], v.shape[3]), v.shape[3], options.get("scaling") or q.shape[3] ** -0.5
        q, k, v = (x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3])) for x in (q, k, v))
        q, k, v = (x[0].transpose(0, 1).to(self.ops.dtype).contiguous() for x in (q, k, v))
        if self.layer_kv is None:
            self._survey(module, q, k, v, window, options)
            return q[None, ..., :value_size].contiguous()
        cache, slots, layout = next(self.layer_kv)
        cap, sinks = options.get("softcap"), None if options.get("s_aux") is None else options["s_aux"].float()
        scales = self.kv_scales.get(module, UNSCALED)
        self.ops.write_kv(cache, slots, k, v, scales=scales)
        out = self.ops.attention(
            q, cache, layout, scale, causal=True, window=window, cap=cap, sinks=sinks, scales=scales
        )
        return out.view(1, *q.shape)[..., :value_size].contiguous()

    def _survey(self, module: Any, q: Tensor, k: Tensor, v: Tensor, window: Any, options: dict[str, Any]) -> None:
        found = {feature: options.get(name) is not None for name, feature in FEATURES.items() if name in options}
        found["keys and values with different heads"] = k.shape != v.shape
        found["attention that is not causal"] = not getattr(module, "is_causal", True)
        found["an attention mask of its own"] = not isinstance(window, int | None)
        for feature in filter(found.get, found):
            raise UnsupportedError(self.model_type, feature)
        self.specs.append(KVSpec(k.shape[1], k.shape[2], window, query_heads=q.shape[1]))


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    assert _PagedPass.current is not None
    return _PagedPass.current(module, query, key, value, attention_mask, options), None


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> int | str | None:
    """What reaches attention in place of a mask: the size of its sliding window. Only overlays need vmap."""
    return "overlaid" if use_vmap else local_size


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def _trial_batch(ids: Tensor, span: range, caches: Sequence[Tensor] = ()) -> Batch:
    def ints(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=ids.device)

    layout = Layout(ints([0, len(span)]), ints([span.stop]), ints([[0]]), len(span))
    slots, ids = ints(span), ids[span.start : span.stop]
    layer_kv = [LayerKV(cache, slots, layout) for cache in caches]
    return Batch(token_ids=ids, positions=slots, layout=layout, layer_kv=layer_kv)


def _skeleton(build: Builder) -> Any:
    checkpoint, trusted = build.checkpoint, build.config.trust_remote_code
    remote = checkpoint.config.get("auto_map", {}).get("AutoModelForCausalLM")
    if checkpoint.model_type not in transformers.CONFIG_MAPPING and not (remote and trusted):
        way_out = "It comes with code of its own, which trust_remote_code runs." if remote else "Try a newer one."
        raise ValueError(
            f"Neither Tercet nor this transformers has the architecture {checkpoint.model_type!r}. {way_out}"
        )
    source = build.config.model if checkpoint.commit else str(checkpoint.folder)
    hub = hub_options(source, checkpoint.commit)
    stored, _ = transformers.PreTrainedConfig.get_config_dict(checkpoint.folder)
    overrides = {key: checkpoint.config[key] for key in build.config.hf_overrides} | {"name_or_path": source}
    config_class = type(transformers.AutoConfig.from_pretrained(source, trust_remote_code=trusted, **hub))
    config = config_class.from_dict(stored | overrides)
    own = get_class_from_dynamic_module(remote, source, **hub) if remote and trusted else None
    if config.is_encoder_decoder or not (own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise UnsupportedError(checkpoint.model_type, "no native code here, and is not a decoder-only language model")
    try:
        with torch.device("meta"):
            if own:
                return own._from_config(config)
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # the code is not ours, and may raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(
            f"The code for {checkpoint.model_type!r} cannot build a model from the config.json of "
            f"{build.config.model}, which may lack a setting. {cause:.300}"
        ) from error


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
        "both quantised weights and experts of an unusual kind": build.checkpoint.is_quantized
        and any(".experts." in name for name in names)
        and not has_plain_experts(skeleton),
        "attention that does not go through transformers' attention interface": not skeleton.is_backend_compatible(),
    }
    for feature in filter(found.get, found):
        raise UnsupportedError(model_type, feature)


def _longest(build: Builder, config: Any) -> int:
    """Beyond longrope's original context, transformers' code would change the factors of a whole batch."""
    limit = getattr(config, "max_position_embeddings", None) or build.config.max_model_len or 2048
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:  # one a kind of layer
        check_rope_type(parameters.get("rope_type", "default"))
        if parameters.get("rope_type") == "longrope":
            limit = min(limit, parameters["original_max_position_embeddings"])
    return int(limit)
