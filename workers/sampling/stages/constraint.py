"""The stage that applies constraints. Their masks come from other processes: see `workers.constraints`."""

import copy
import itertools
import math
from collections import defaultdict
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.params import TokenParams
from tercet.workers.constraints.messages import CursorMove, mask_bytes
from tercet.workers.constraints.processes import ConstraintProcess, ConstraintProcesses
from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.sequence import WorkerSequence
from tercet.workers.transfer import Array, upload

_cursor_ids = itertools.count()


class Cursor:
    """Where one sequence stands in its constraint. It catches up with the tokens before each mask."""

    def __init__(self, processes: ConstraintProcesses, params: TokenParams) -> None:
        self.id = next(_cursor_ids)
        self.process = processes.find(params.structured_outputs or {})
        self._end_ids = frozenset(params.end_token_ids)
        is_end = np.zeros(max(self._end_ids, default=0) + 1, np.bool_)
        is_end[list(self._end_ids)] = True
        self._end_bits = np.packbits(is_end, bitorder="little")  # the first bytes of a mask
        self._position = 2 if params.forced_bos_token_id not in (None, -1) else 0  # a forced token is not text

    def fork(self) -> "Cursor":
        twin = copy.copy(self)
        twin.id = next(_cursor_ids)
        self.process.request.forks.append((twin.id, self.id))
        return twin

    def __del__(self) -> None:
        self.process.request.dropped.append(self.id)

    def move(self, sequence: WorkerSequence, length: int) -> None:
        first = max(self._position, sequence.prompt_length)
        self._position = max(first, min(length, len(sequence.token_ids) - sequence.num_drafts))
        # A step may be planned before its sequence is known to have ended.
        tokens, drafts = (
            [token for token in sequence.token_ids[start:end] if token not in self._end_ids]
            for start, end in ((first, self._position), (self._position, length))
        )
        self.process.request.moves.append(CursorMove(self.id, tokens, sequence.prompt_length > 1, drafts))

    def allow_ends(self, mask: Array, *, complete: bool, too_short: bool) -> None:
        """Allow the request's end ids if the text is complete, and ban them if it is not."""
        head = mask[: len(self._end_bits)]
        head &= ~self._end_bits
        if complete and not (too_short and mask.any()):  # min_tokens holds only while there is more to say
            head |= self._end_bits


@cache
def _byte_biases(device: torch.device) -> Tensor:
    """[256, 8]: what each byte of a mask adds to its eight logits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -math.inf).astype(np.float32), device)


def constrain(logits: Tensor, rows: SamplingRows) -> None:
    count, vocab = logits.shape
    cursors: list[Cursor] = rows.prepared.tolist()
    by_process: defaultdict[ConstraintProcess, list[int]] = defaultdict(list)
    for row, (cursor, sequence, length) in enumerate(zip(cursors, rows.sequences, rows.lengths.tolist(), strict=True)):
        if cursor.process.compiled.done():
            cursor.move(sequence, length)
            by_process[cursor.process].append(row)
        else:
            rows.fail(row, "structured_outputs failed: the constraint's process ended. Try again.")
    for process in by_process:  # so that all work at once
        process.send_request()

    masks = np.zeros((count, mask_bytes(max(vocab, rows.num_tokens))), np.uint8)  # a row that fails allows nothing
    too_short = (rows.generated < rows["min_tokens"]).tolist()
    for process, own_rows in by_process.items():
        reply = process.receive_reply()
        for move, row in enumerate(own_rows):
            if reply is None or move in reply.errors:
                rows.fail(row, f"structured_outputs failed: {process.error if reply is None else reply.errors[move]}")
            else:
                masks[row] = np.frombuffer(reply.masks, np.uint8, masks.shape[1], offset=move * masks.shape[1])
                cursors[row].allow_ends(masks[row], complete=reply.complete[move], too_short=too_short[row])
    biases = _byte_biases(logits.device).index_select(0, rows.upload(masks, np.uint8).view(-1).int())
    logits += biases.view(count, -1)[:, :vocab]
