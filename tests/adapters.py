"""Adapters that peft makes and saves for the tiny checkpoints, and peft's own results with them."""

import itertools
import warnings
from functools import cache

import peft
import torch
import transformers

from tests.checkpoints import VOCAB, _root

_numbers = itertools.count()


def base_of(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    kind = transformers.AutoModelForImageTextToText if hasattr(config, "vision_config") else kind
    kind = transformers.AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else kind
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def save_adapter(base, seed=0, folder=None, vocab_size=None, **settings):
    """Every trained tensor is moved at random, so that none can be left out unnoticed."""
    folder, model = folder or _root() / f"adapter-{next(_numbers)}", base_of(base)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        model = peft.get_peft_model(model, config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return str(folder)


@cache
def with_adapter(base, adapter, vocab_size=None):
    model = base_of(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        return (model if adapter is None else peft.PeftModel.from_pretrained(model, adapter)).eval()


@torch.no_grad()
def logits_of(model, ids, source=None):
    inputs = {"input_ids": ids} if source is None else {"input_ids": source, "decoder_input_ids": ids}
    return model(**{name: torch.tensor([value]) for name, value in inputs.items()}).logits[0]


def assert_greedy_as_peft(model, prompt, tokens, logprobs, start=None):
    """`start` is an encoder-decoder's. The prompt is then the encoder's."""
    logits = logits_of(model, [*start, *tokens], prompt) if start else logits_of(model, [*prompt, *tokens])
    expected = logits.log_softmax(-1)[-len(tokens) - 1 : -1]
    chosen = expected[range(len(tokens)), list(tokens)]
    torch.testing.assert_close(torch.tensor(logprobs), chosen, atol=1e-3, rtol=0)
    # Ids that the tokenizer lacks are never chosen, and BART forces its last token.
    assert (expected[:, :VOCAB].max(-1).values - chosen)[:-1].max() <= 1e-4
