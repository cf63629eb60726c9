"""A checkpoint's generation config, as the defaults of a request."""

import logging
import math
import re
from typing import Any

import msgspec

from tercet.core.protocol.params import TokenParams
from tercet.workers.loader.checkpoint import Checkpoint

log = logging.getLogger(__name__)

SAME_NAME = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "renormalize_logits",
    "repeat_last_n",  # this and the next two are in GGUF files
    "xtc_probability",
    "xtc_threshold",
)
# Settings of transformers that have no counterpart, with the values at which they do nothing.
UNSUPPORTED: dict[str, Any] = {
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1,
    "max_time": None,
    "mirostat": 0,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "top_h": None,
    "watermarking_config": None,
}


def generation_defaults(checkpoint: Checkpoint, tokenizer_eos: int | None = None) -> TokenParams:
    """A model that was tuned for chat often keeps its base model's configs, and only its tokenizer has the new EOS."""
    given = {key: value for key, value in checkpoint.generation_config.items() if value is not None}
    if isinstance(biases := given.get("sequence_bias"), dict):  # its keys were tuples, saved as text
        given["sequence_bias"] = [(list(map(int, re.findall(r"\d+", run))), bias) for run, bias in biases.items()]
    listed = [*_ids(given.get("eos_token_id")), *_ids(checkpoint.config.get("eos_token_id"))]
    listed = (listed or _ids(checkpoint.text_config.get("eos_token_id"))) + _ids(tokenizer_eos)
    vocabulary = range(checkpoint.text_config.get("vocab_size") or 2**31)
    eos = [token for token in dict.fromkeys(listed) if token in vocabulary]

    fields: dict[str, Any] = {"eos_token_ids": eos}
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        ids = _ids(given.get(name))
        fields[name] = ids[0] if len(ids) == 1 else ids or None
    ignored: list[str] = []
    if checkpoint.options.generation_config == "auto":
        # T5's configs often leave it to their class to say that they have an encoder.
        has_encoder = checkpoint.config.get(
            "is_encoder_decoder", checkpoint.model_type in ("t5", "mt5", "bart", "mbart")
        )
        fields |= _search(given, has_encoder) | _lengths(given, has_encoder)
        fields |= _bans(given, eos, vocabulary)
        if any(len(run) > 1 and bias != -math.inf for run, bias in given.get("sequence_bias", ())):
            ignored.append("sequence_bias for several tokens")
        ignored += [name for name, neutral in UNSUPPORTED.items() if given.get(name, neutral) != neutral]
        if checkpoint.model_type == "whisper":  # its own rules and prompts take their place
            ignored = [name for name in ignored if name != "forced_decoder_ids"]
            del fields["begin_suppress_token_ids"]
        if fields.get("use_beam_search") and given.get("do_sample"):
            ignored.append("do_sample with num_beams")
        if given.get("min_length") and fields["min_tokens"] is None:
            ignored.append("min_length")

    if (overrides := checkpoint.options.override_generation_config) is not None:
        fields |= {name: value for name, value in msgspec.structs.asdict(overrides).items() if value is not None}
        fields.pop("stop_strings", None)  # which are text
        if overrides.temperature:  # which asks for sampling
            fields |= {"use_beam_search": None, "best_of": None}

    refused = [name for name, value in fields.items() if not _is_valid(name, value)]
    if ignored or refused:
        names = ", ".join([*ignored, *(f"{name}={fields[name]!r:.40}" for name in refused)])
        log.warning("These generation defaults of %s are not honoured: %s.", checkpoint.options.model, names)
    return msgspec.convert({name: value for name, value in fields.items() if name not in refused}, TokenParams)


def stop_strings(checkpoint: Checkpoint) -> list[str]:
    """The defaults' one setting for text, which the frontend applies."""
    given = checkpoint.generation_config.get("stop_strings") if checkpoint.options.generation_config == "auto" else None
    overrides = checkpoint.options.override_generation_config
    if overrides is not None and overrides.stop_strings is not None:
        given = overrides.stop_strings
    try:
        stops = msgspec.convert(given or [], str | list[str])
    except msgspec.ValidationError:
        raise ValueError(
            f"The stop_strings in the generation config of {checkpoint.options.model} are not texts."
        ) from None
    return [stops] if isinstance(stops, str) else list(filter(None, stops))


def _search(given: dict[str, Any], has_encoder: bool) -> dict[str, Any]:
    fields = {name: given[name] for name in SAME_NAME if name in given}
    if (samples := given.get("do_sample", False if has_encoder else None)) is not None:
        fields["temperature"] = given.get("temperature", 1.0) if samples else 0.0
    if given.get("num_beams", 1) > 1:
        fields |= {"use_beam_search": True, "best_of": given["num_beams"]}
    return fields | {name: given.get(name) for name in ("length_penalty", "early_stopping")}


def _bans(given: dict[str, Any], eos: list[int], vocabulary: range) -> dict[str, Any]:
    # transformers never bans an end-of-sequence id through bad_words_ids.
    banned = [run for run in given.get("bad_words_ids", ()) if len(run) > 1 or run[0] not in eos]
    banned += [[token] for token in given.get("suppress_tokens", ())]
    biases = {}
    for run, bias in given.get("sequence_bias", ()):
        if bias == -math.inf:
            banned.append(run)
        elif len(run) == 1 and run[0] in vocabulary:
            biases[run[0]] = bias
    first = [token for token in given.get("begin_suppress_tokens", ()) if token in vocabulary]
    return {
        "bad_token_ids": [run for run in banned if all(token in vocabulary for token in run)] or None,
        "logit_bias": biases or None,
        "begin_suppress_token_ids": first or None,
    }


def _lengths(given: dict[str, Any], has_encoder: bool) -> dict[str, Any]:
    """`max_length` and `min_length` count the prompt, which is known only where it is a decoder's start token."""
    fields = {}
    for bound in ("min", "max"):
        total = given.get(f"{bound}_length") if has_encoder else None
        fields[f"{bound}_tokens"] = given.get(f"{bound}_new_tokens", total - 1 if total else None)
    return fields


def _ids(value: int | list[int] | None) -> list[int]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _is_valid(name: str, value: Any) -> bool:
    try:
        msgspec.convert({name: value}, TokenParams)
    except msgspec.ValidationError:
        return False
    return True
