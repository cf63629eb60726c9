"""Operations on logits."""

import math

import torch
from torch import Tensor

from tercet.ops.reference.base import BaseOps


class SamplingOps(BaseOps):
    def log_normalizer(self, logits: Tensor) -> Tensor:
        """Contiguous [rows, vocab] float32 -> [rows]: logsumexp, or NaN for a row with any value that is not finite."""
        return logits.logsumexp(-1).masked_fill(~logits.isfinite().all(-1), math.nan)

    def penalize(self, logits: Tensor, history: Tensor, spans: Tensor, amounts: Tensor, longest: int) -> None:
        """Apply the repetition penalty, and then the frequency and presence penalties, in place.

        `spans` is [rows, 4] int32: a row of `history`, an end in it, a count of 1 to `longest` tokens before that end,
        and how many of the last are output. Only those count for frequency and presence. `amounts` is [rows, 3]
        float32, in the order above. The logit of a token that stands there is divided by the first, or multiplied if
        it is negative.
        """
        seq_ids, ends, counts, generated = spans.long().split(1, dim=1)
        scale, frequency, presence = amounts.split(1, dim=1)
        back = torch.arange(longest, device=logits.device)
        # Past its count a row repeats its furthest token, and a token named twice is given the same value twice.
        tokens = history[seq_ids, ends - 1 - torch.minimum(back, counts - 1)].long()
        in_output = back < torch.minimum(generated, counts)
        values = logits.gather(1, tokens)
        # Counted where these logits lie, which are about to be rewritten, so nothing as wide as the vocabulary is made.
        times = logits.scatter_(1, tokens, 0.0).scatter_add_(1, tokens, in_output.float()).gather(1, tokens)
        values = torch.where(values < 0, values * scale, values / scale)
        values -= times * frequency + times.clamp(max=1) * presence
        logits.scatter_(1, tokens, values)

    def truncate(self, logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        """Set to -inf, in place, what top-k and then top-p drop. `top_k` is [rows] int32, `top_p` [rows] float32.

        A token stays if fewer than `top_k` tokens are strictly likelier (0: no limit), and if those hold less
        than `top_p` of the mass that top-k left (1: no limit). So equal logits share their fate, and the best stay.
        Logits may be -inf; what is left of a row that holds +inf or NaN is unspecified, but for those values.
        """
        vocab = logits.shape[1]
        ordered = logits.sort(-1, descending=True).values
        floor = ordered.gather(1, torch.where(top_k > 0, top_k, vocab).clamp(max=vocab).long()[:, None] - 1)
        shares = ordered.masked_fill(ordered < floor, -math.inf).double().softmax(-1)
        kept = ((shares.cumsum(-1) - shares < top_p[:, None]) | (top_p[:, None] >= 1)).sum(-1, keepdim=True)
        floor = torch.maximum(floor, ordered.gather(1, kept.clamp(min=1) - 1))
        logits.masked_fill_(logits < floor, -math.inf)

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        """[rows] int32: the argmax of each row plus the Gumbel noise of its int64 key; a key of 0 adds none.

        The lowest id wins a tie. A row that holds NaN, or nothing above -inf, gives -1.
        """
        noise = gumbel_noise(keys, logits.shape[1]).masked_fill(keys[:, None] == 0, 0)
        best, ids = (logits + noise).max(-1)
        return ids.masked_fill(~(best > -math.inf), -1).int()

    def top(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The `count` best of each row, best first, and their int64 ids. The order of equals is the back end's own."""
        best, ids = logits.topk(count)
        return best, ids


def gumbel_noise(keys: Tensor, vocab: int) -> Tensor:
    """[rows, vocab] float32, a function of the key and the token id alone, in 32-bit integer arithmetic."""
    low, high = keys[:, None] & 0xFFFFFFFF, (keys[:, None] >> 32) & 0xFFFFFFFF
    bits = _mix(_mix(torch.arange(vocab, device=keys.device) ^ low) ^ high)
    # The winners come from the tail where `small` is near 0, which is where float32 resolves it best.
    small = ((bits >> 1).float() + 0.5).mul(2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-small))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return x ^ (x >> 16)
