"""Users' Python logits processors."""

import inspect
import math
import pickle
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.sequence import WorkerSequence

CERTAIN = 1e30  # a logit from here up counts as +inf, so no later stage overflows


class Processor:
    """`f(output_ids, logits)` or `f(prompt_ids, output_ids, logits)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        self.function = function
        self.takes_prompt = not _accepts(signature, 2)
        if self.takes_prompt and not _accepts(signature, 3):
            raise TypeError(f"it takes {signature}, not (output_ids, logits) or (prompt_ids, output_ids, logits)")

    def __call__(self, sequence: WorkerSequence, length: int, logits: Tensor) -> None:
        prompt = [sequence.token_ids[: sequence.prompt_length]] if self.takes_prompt else []
        result = self.function(*prompt, sequence.token_ids[sequence.prompt_length : length], logits)
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise TypeError(f"it must return a tensor of {len(logits)} logits, not {found}")
        logits.copy_(result.detach())


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def import_processor(name: str) -> Processor:
    try:
        return Processor(pkgutil.resolve_name(name))
    except Exception as error:  # importing runs the module's own code
        raise ValueError(f"The logits processor {name!r} cannot be loaded as module:name. {_describe(error)}") from None


class Chain:
    """One sequence's processors. They are loaded at its first token, where a fault can fail the request."""

    def __init__(self, given: list[str | bytes], named: dict[str, Processor]) -> None:
        self._given, self._named = given, named
        self._loaded: list[Processor] = []

    def fork(self) -> "Chain":
        """The same processors for another sequence, which gets copies of its own."""
        return Chain(self._given, self._named)

    def __call__(self, sequence: WorkerSequence, length: int, logits: Tensor) -> None:
        # The core lets pickles through only from the process that started it.
        self._loaded = self._loaded or [
            self._named[given] if isinstance(given, str) else Processor(pickle.loads(given)) for given in self._given
        ]
        for processor in self._loaded:
            processor(sequence, length, logits)
        best = logits.max().item()
        if math.isnan(best):
            raise ValueError("it returned NaN")
        if best >= CERTAIN:
            logits.copy_(torch.where(logits >= CERTAIN, 0.0, -math.inf))


def run_processors(logits: Tensor, rows: SamplingRows) -> None:
    for row, (chain, sequence, length) in enumerate(
        zip(rows.prepared, rows.sequences, rows.lengths.tolist(), strict=True)
    ):
        try:
            chain(sequence, length, logits[row])
        except (Exception, SystemExit) as error:  # a user's code; it harms no other request
            rows.fail(row, f"A logits processor failed: {_describe(error)}")
            logits[row] = -math.inf


def _describe(error: BaseException) -> str:
    """Short, and safe to encode."""
    return f"{type(error).__name__}: {error}"[:500].encode(errors="replace").decode()
