"""What checkpoints call the parts of a head for multi-token prediction (MTP)."""

from collections.abc import Collection
from typing import NamedTuple


class MtpNames(NamedTuple):
    embedding_norm: str
    state_norm: str
    projection: str
    layer: str
    final_norm: str

    def are_among(self, stored: Collection[str]) -> bool:
        return f"{self.state_norm}.weight" in stored


QWEN_NAMES = MtpNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm")
NEMOTRON_NAMES = MtpNames(
    "mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj", "mtp.layers", "mtp.layers.1.final_layernorm"
)


def deepseek_names(num_layers: int) -> MtpNames:
    layer = f"model.layers.{num_layers}"
    return MtpNames(f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", layer, f"{layer}.shared_head.norm")
