"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. A layer is one branch: Mamba 2, attention, an MLP or experts."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from tercet.core.config import Count
from tercet.ops import Values
from tercet.workers.layers import Branch, Builder, Matrix, Norm
from tercet.workers.layers.builder import activation_named
from tercet.workers.layers.experts import Experts, StoredExperts, routed_experts
from tercet.workers.layers.linear import Linear
from tercet.workers.layers.modules import Context, FeedForward
from tercet.workers.layers.recurrent import ScanShape, check_step_limit, mamba2
from tercet.workers.models.text.deepseek import Glm4MoeConfig
from tercet.workers.models.text.llama import PREFIXES, Llama

# The signs of a hybrid_override_pattern, by the names that a list of layers has for them.
SIGNS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
OLD_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


class NemotronHConfig(Glm4MoeConfig, kw_only=True):
    hybrid_override_pattern: str = ""
    layers_block_type: list[str] | None = None  # in place of the pattern
    head_dim: Count | None = 128
    layer_norm_epsilon: float = 1e-5
    mlp_hidden_act: str = "relu2"
    mamba_hidden_act: str = "silu"
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: Count = 128
    conv_kernel: Count = 4
    use_bias: bool = False  # this and the next are Mamba's
    use_conv_bias: bool = True
    time_step_limit: list[Any] | None = None
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None

    def __post_init__(self) -> None:
        if self.layers_block_type:
            self.hybrid_override_pattern = "".join(SIGNS.get(kind, "?") for kind in self.layers_block_type)
        if not self.hybrid_override_pattern or not set(self.hybrid_override_pattern) <= set(SIGNS.values()):
            raise ValueError(
                "hybrid_override_pattern or layers_block_type must make each layer Mamba, attention, MLP or MoE"
            )
        self.num_hidden_layers = len(self.hybrid_override_pattern)
        self.rms_norm_eps = self.layer_norm_epsilon


@dataclass(kw_only=True)
class LatentExperts(Branch):
    """Experts that work on a narrow projection of the stream. The router and the shared expert read all of it."""

    narrow: Linear
    experts: Experts
    widen: Linear
    shared: FeedForward

    def __call__(self, x: Values, context: Context) -> Tensor:
        ops, x = self.ops, self.ops.apply_scales(x)
        routed = self.experts(self.narrow(x, context.adapters), context, routed_by=x)
        common = self.shared.finish(self.shared(x, context), context)
        return ops.add(self.widen(routed, context.adapters), ops.apply_scales(common))


class NemotronH(Llama):
    config: NemotronHConfig
    config_class = NemotronHConfig
    defaults: ClassVar = {"num_key_value_heads": 8, "max_position_embeddings": 4096}
    prefixes = ("backbone.", *PREFIXES)
    embedding_name = "embeddings"
    final_norm_name = "norm_f"

    def __init__(self, build: Builder, settings: dict[str, Any] | None = None) -> None:
        given = settings or build.checkpoint.config
        super().__init__(build, given | {new: given[old] for old, new in OLD_NAMES.items() if old in given})
        check_step_limit(self.config.time_step_limit)

    def set_positions(self, build: Builder, settings: dict[str, Any]) -> int:
        """It has none, though its configs have a rope_theta."""
        return build.max_model_len(self.config.max_position_embeddings)

    def layer(self, build: Builder, name: str, index: int) -> list[Branch]:
        if index == self.config.num_hidden_layers:  # an MTP head's, which is stored as two
            return [self._branch(build, f"{name}.0", "*"), self._branch(build, f"{name}.1", "E")]
        return [self._branch(build, name, self.config.hybrid_override_pattern[index])]

    def _branch(self, build: Builder, layer: str, sign: str) -> Branch:
        config, norm, name = self.config, self.norm(build, f"{layer}.norm"), f"{layer}.mixer"
        if sign == "*":
            return self.self_attention(build, norm, name, bias=False, out_bias=False)
        if sign == "-":
            return self._ungated(build, norm, name, config.intermediate_size)
        if sign == "E":
            return self._experts(build, norm, name)
        shape = ScanShape(
            config.mamba_num_heads, config.n_groups, config.ssm_state_size, config.mamba_head_dim, config.conv_kernel
        )
        activation = activation_named(config.mamba_hidden_act)
        return mamba2(build, norm, name, shape, activation, bias=config.use_bias, kernel_bias=config.use_conv_bias)

    def _ungated(self, build: Builder, norm: Norm | None, name: str, inner: int) -> FeedForward:
        up = build.matrix(f"{name}.up_proj", inner, self.hidden_size, bias=self.config.mlp_bias)
        down = build.matrix(f"{name}.down_proj", self.hidden_size, inner, bias=self.config.mlp_bias)
        return build.feed_forward(norm, [up], down, self.config.mlp_hidden_act)

    def _experts(self, build: Builder, norm: Norm, name: str) -> Branch:
        config, hidden, latent = self.config, self.hidden_size, self.config.moe_latent_size
        shared = self._ungated(build, None, f"{name}.shared_experts", config.moe_shared_expert_intermediate_size)
        scores = build.matrix(f"{name}.gate", config.n_routed_experts, hidden)
        stored = self._stored_experts(build, f"{name}.experts", latent or hidden)
        experts = routed_experts(build, norm, scores, config.router(build, f"{name}.gate"), stored, shared.activation)
        if latent is None:
            experts.shared = shared
            return experts
        return LatentExperts(
            ops=build.ops,
            parallel=build.parallel,
            norm=norm,
            out=None,
            narrow=build.linear(build.matrix(f"{name}.fc1_latent_proj", latent, hidden, bias=config.mlp_bias)),
            experts=experts,
            widen=build.linear(build.matrix(f"{name}.fc2_latent_proj", hidden, latent, bias=config.mlp_bias)),
            shared=shared,
        )

    def _stored_experts(self, build: Builder, name: str, width: int) -> StoredExperts:
        """They have no gates."""
        count, inner = self.config.n_routed_experts, self.config.moe_intermediate_size
        if f"{name}.up_proj" not in build.tensors.names:
            return StoredExperts(
                lambda index: [build.matrix(f"{name}.{index}.up_proj", inner, width)],
                lambda index: build.matrix(f"{name}.{index}.down_proj", width, inner),
            )
        up = build.tensors.stacked(f"{name}.up_proj", count, inner, width)
        down = build.tensors.stacked(f"{name}.down_proj", count, width, inner)
        return StoredExperts(lambda index: [Matrix(up(index))], lambda index: Matrix(down(index)))
