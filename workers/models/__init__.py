"""The model families, by the `model_type` of a config."""

from collections.abc import Callable
from importlib.metadata import entry_points
from pkgutil import resolve_name

from tercet.workers.layers import Builder
from tercet.workers.models.base import Model

ENTRY_POINT_GROUP = "tercet.models"
NATIVE = {
    "bart": "seq2seq.bart:Bart",
    "deepseek_v3": "text.deepseek:Deepseek",
    "deepseek_v32": "text.deepseek_v32:DeepseekV32",
    "gemma2": "text.gemma:Gemma2",
    "gemma3": "vision.llava:Gemma3VL",
    "gemma3_text": "text.gemma:Gemma3",
    "gemma4": "vision.gemma4:Gemma4VL",
    "gemma4_text": "text.gemma4:Gemma4",
    "gemma4_unified": "vision.gemma4:Gemma4UnifiedVL",
    "gemma4_unified_text": "text.gemma4:Gemma4Unified",
    "glm4_moe": "text.deepseek:Glm4Moe",
    "glm4_moe_lite": "text.deepseek:Glm4MoeLite",
    "glm_moe_dsa": "text.deepseek_v32:Glm5",
    "gpt2": "text.gpt2:GPT2",
    "gpt_oss": "text.gpt_oss:GptOss",
    "granite": "text.granite:Granite",
    "granitemoe": "text.granite:GraniteMoe",
    "granitemoehybrid": "text.granite:GraniteHybrid",
    "idefics3": "vision.idefics3:Idefics3",
    "kimi_k2": "text.deepseek:Deepseek",
    "kimi_k25": "text.deepseek:Deepseek",
    "lfm2": "text.lfm2:Lfm2",
    "lfm2_moe": "text.lfm2:Lfm2Moe",
    "llama": "text.llama:Llama",
    "llama4": "text.llama4:Llama4",
    "llama4_text": "text.llama4:Llama4",
    "llava": "vision.llava:Llava",
    "m2m_100": "seq2seq.bart:Bart",
    "marian": "seq2seq.bart:Bart",
    "mbart": "seq2seq.bart:Bart",
    "minimax_m2": "text.minimax:MiniMaxM2",
    "ministral3": "text.llama:Llama",
    "mistral": "text.llama:Llama",
    "mistral3": "vision.llava:Mistral3",
    "mistral4": "text.mistral4:Mistral4",
    "mixtral": "text.mixtral:Mixtral",
    "mt5": "seq2seq.t5:T5",
    "nemotron_h": "text.nemotron_h:NemotronH",
    "nemotron_parse": "vision.nemotron_parse:NemotronParse",
    "olmo2": "text.olmo:Olmo2",
    "olmo3": "text.olmo:Olmo3",
    "pegasus": "seq2seq.bart:Bart",
    "phi3": "text.phi3:Phi3",
    "qwen2": "text.llama:Llama",
    "qwen2_5_vl": "vision.qwen_vl:Qwen2_5VL",
    "qwen3": "text.llama:Llama",
    "qwen3_5": "vision.qwen_vl:Qwen3_5VL",
    "qwen3_5_moe": "vision.qwen_vl:Qwen3_5VL",
    "qwen3_5_moe_text": "text.qwen3_next:Qwen3_5Moe",
    "qwen3_5_text": "text.qwen3_next:Qwen3_5",
    "qwen3_moe": "text.qwen3_moe:Qwen3Moe",
    "qwen3_next": "text.qwen3_next:Qwen3Next",
    "qwen3_vl": "vision.qwen_vl:Qwen3VL",
    "qwen3_vl_moe": "vision.qwen_vl:Qwen3VLMoe",
    "qwen4": "vision.qwen_vl:Qwen3_5VL",
    "qwen4_exp": "vision.qwen_vl:Qwen3_5VL",
    "qwen4_exp_text": "text.qwen4:Qwen4Moe",
    "qwen4_moe": "vision.qwen_vl:Qwen3_5VL",
    "qwen4_moe_text": "text.qwen4:Qwen4Moe",
    "qwen4_text": "text.qwen4:Qwen4",
    "seed_oss": "text.seed:SeedOss",
    "smollm3": "text.smollm3:SmolLM3",
    "smolvlm": "vision.idefics3:Idefics3",
    "t5": "seq2seq.t5:T5",
    "vision-encoder-decoder": "vision.vision_encoder_decoder:VisionEncoderDecoder",
    "whisper": "seq2seq.whisper:Whisper",
}


def find_family(model_type: str) -> tuple[Callable[[Builder], Model], str]:
    """The family's constructor, and whose code it is. An installed package's comes first."""
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=model_type):
        return entry.load(), f"the code of {entry.value}"
    origin = "Tercet's native code" if model_type in NATIVE else "transformers' code, with paged attention"
    return resolve_name(f"{__name__}.{NATIVE.get(model_type, 'transformers_backend:TransformersModel')}"), origin
