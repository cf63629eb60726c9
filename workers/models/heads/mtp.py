"""The heads for multi-token prediction (MTP) that Qwen, DeepSeek, GLM and Nemotron keep in their checkpoints."""

import copy

from torch import Tensor

from tercet.checkpoints.mtp_names import NEMOTRON_NAMES, QWEN_NAMES, deepseek_names
from tercet.workers.layers import Builder
from tercet.workers.layers.modules import side_by_side
from tercet.workers.models.base import Batch
from tercet.workers.models.heads.head import ChainHead, first_attention
from tercet.workers.models.text.deepseek import Glm4Moe
from tercet.workers.models.text.llama import Llama
from tercet.workers.models.text.nemotron_h import NemotronH
from tercet.workers.models.text.qwen3_next import Qwen3Next


class MtpHead(ChainHead):
    """One more layer of the target's own kind. Of several heads in a checkpoint, the first makes all guesses."""

    def __init__(self, build: Builder, target: Llama) -> None:
        super().__init__(build, target)
        self.state_size = hidden = target.hidden_size
        index = target.config.num_hidden_layers
        if isinstance(target, Qwen3Next):
            names = QWEN_NAMES
        elif isinstance(target, Glm4Moe):
            names = deepseek_names(index)
        elif isinstance(target, NemotronH):
            names = NEMOTRON_NAMES
        else:
            raise ValueError("Only Qwen3.5, Qwen3-Next, DeepSeek, GLM and Nemotron 3 checkpoints bring one.")

        self._embedding_norm = target.norm(build, names.embedding_norm)
        self._state_norm = target.norm(build, names.state_norm)
        self._projection = build.linear(build.matrix(names.projection, hidden, 2 * hidden))
        self._layers = copy.copy(target)  # with its tables of positions
        self._layers.stack = build.stack(
            [target.layer(build, names.layer, index)], target.norm(build, names.final_norm)
        )
        self.place_caches(self._layers)
        self.shares_output = True

    def absorb(self, batch: Batch, kv: Tensor, next_ids: Tensor, tapped: Tensor) -> Tensor:
        stream = self._joined(next_ids, tapped)
        attention = first_attention(self._layers)
        assert attention.norm is not None
        attention.store(attention.norm(stream), self._layers.context(batch, kv, stream))
        return tapped

    def advance(self, batch: Batch, kv: Tensor, next_ids: Tensor, states: Tensor) -> Tensor:
        stream = self._joined(next_ids, states)
        return self._layers.stack(stream, self._layers.context(batch, kv, stream))

    def logits(self, states: Tensor) -> Tensor:
        return self.output.logits(states)

    def _joined(self, next_ids: Tensor, states: Tensor) -> Tensor:
        embedded = self._embedding_norm(self.target.tokens.embed(next_ids))
        return self._projection(side_by_side(self.ops, [embedded, self._state_norm(states)]), None)
