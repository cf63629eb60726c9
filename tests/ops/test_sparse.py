"""The operations of sparse attention: the specification against dense attention, and the back ends against it."""

import math

import pytest
import torch

from tercet.ops import KVScales, Layout, Ops, load_ops
from tercet.ops.cpu import CpuOps, _kernels

CPU, BLOCK = torch.device("cpu"), 16
E4M3 = torch.float8_e4m3fn
LATENT = {"run": 1, "index_heads": 19, "index_size": 20, "parts": 1, "kv_heads": 1, "heads": 50, "size": 40}
GROUPED = {"run": 4, "index_heads": 2, "index_size": 16, "parts": 2, "kv_heads": 2, "heads": 6, "size": 12}
ROWS = [(300, 2), (0, 1), (5, 2), (2300, 1)]  # lengths and queries; the second is padding


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class Case:
    """The indexer's numbers are small integers, so scores are exact in every type and order, and many tie."""

    def __init__(self, ops, rows, run, index_heads, index_size, parts, kv_heads, heads, size):
        self.ops, seeded = ops, {"generator": torch.Generator().manual_seed(0)}
        width = math.ceil(max(rows)[0] / BLOCK)
        self.tables = torch.randperm(len(rows) * width, **seeded).int().view(len(rows), width)
        self.cache = torch.full((self.tables.numel(), parts, kv_heads, BLOCK, size), math.nan).to(ops.kv_dtype)
        self.index_cache = torch.full((len(self.cache), 1, 1, BLOCK, index_size // run), math.nan).to(ops.kv_dtype)
        self.options = {"value_size": size - 8 if parts == 1 else None}
        self.options["scales"] = KVScales(0.5, 0.5) if ops.kv_dtype == E4M3 else KVScales()
        for (length, _), table in zip(rows, self.tables, strict=True):
            positions = torch.arange(length)
            slots = (table[positions // BLOCK] * BLOCK + positions % BLOCK).int()
            k, v = torch.randn(2, length, kv_heads, size, **seeded)
            keys = torch.randint(-3, 4, (length, index_size), **seeded).float()
            if length:
                ops.write_kv(self.cache, slots, k, v, scales=self.options["scales"])
                ops.write_index_keys(self.index_cache, slots, keys)
        self.starts = ints([0] + [queries for _, queries in rows]).cumsum(0).int()
        self.layout = Layout(
            self.starts, ints([length for length, _ in rows]), self.tables, int(self.starts.diff().max())
        )
        tokens = int(self.starts[-1])
        self.q = torch.randn(tokens, heads + 1, size, **seeded)[:, 1:]
        self.index_q = torch.randint(-3, 4, (tokens, index_heads, index_size), **seeded).float()
        self.weights = torch.randint(-2, 3, (tokens, 2 * index_heads), **seeded).float()[:, index_heads:]
        if run > 1:
            self.weights = None

    def run(self, budget, tokens=slice(None), layout=None):
        layout = layout or self.layout
        weights = None if self.weights is None else self.weights[tokens]
        chosen = self.ops.choose_keys(self.index_q[tokens], weights, self.index_cache, layout, budget)
        return chosen, self.ops.sparse_attention(self.q[tokens], self.cache, layout, chosen, 0.3, **self.options)


def check(ops, form, budget, rows=ROWS):
    chosen, out = Case(ops, rows, **form).run(budget)
    expected_chosen, expected = Case(Ops(CPU, torch.float32, ops.kv_dtype), rows, **form).run(budget)
    assert torch.equal(chosen, expected_chosen)
    torch.testing.assert_close(out, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("form", [LATENT, GROUPED])
def test_within_the_budget_it_is_dense_attention(form):
    case = Case(Ops(CPU, torch.float32), [(0, 1), (70, 30)], **form)
    dense = case.ops.attention(case.q, case.cache, case.layout, 0.3, causal=True, **case.options)
    torch.testing.assert_close(case.run(72)[1], dense)
    assert not torch.allclose(case.run(40)[1], dense, atol=0.01)


@pytest.mark.parametrize("variant", _kernels.variants())
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.bfloat16, E4M3])
@pytest.mark.parametrize("form", [LATENT, GROUPED])
def test_the_c_kernels_follow_the_specification(form, kv_dtype, variant):
    check(CpuOps(CPU, torch.float32, kv_dtype=kv_dtype, variant=variant), form, 284)


@pytest.mark.parametrize(("form", "kv_dtype"), [(LATENT | {"heads": 18}, E4M3), (GROUPED, torch.float32)])
def test_the_triton_kernels_follow_the_specification(monkeypatch, form, kv_dtype):
    """With sizes at which there are two waves, several tiles of each kind, and for the latent two pieces."""
    ops, run = load_ops("triton", CPU, torch.float32, kv_dtype=kv_dtype), form["run"]
    from tercet.ops.triton import tiles

    ops.card = ops.card._replace(processors=6 if run == 1 else 1)
    monkeypatch.setattr(tiles, "MIN_SPAN", 8)
    monkeypatch.setattr(tiles, "INDEX_SCORES", 2 * 128 // run)
    monkeypatch.setattr(tiles, "INDEX_RANKS", tiles.Tile(1, 64 // run, 4, 1))
    monkeypatch.setattr(tiles, "INDEX_WITHOUT_TENSOR_CORES", tiles.Tile(16, 64 // run, 4, 1))
    check(ops, form, 20, [(6, 1), (0, 1), (127, 1)])


@pytest.mark.parametrize("form", [LATENT, GROUPED])
def test_a_token_has_the_same_bits_in_a_prompt_and_alone(form):
    case = Case(CpuOps(CPU, torch.float32), [(200, 150), (90, 3)], **form)
    case.index_q = torch.randn_like(case.index_q)
    together = case.run(68)
    for token in (0, 17, 18, 70, 149):
        alone = case.run(68, slice(token, token + 1), Layout(ints([0, 1]), ints([51 + token]), case.tables[:1], 1))
        assert all(torch.equal(one[0], many[token]) for one, many in zip(alone, together, strict=True))


def test_scores_that_are_not_numbers_still_give_a_choice_and_a_wrong_choice_is_refused():
    case = Case(CpuOps(CPU, torch.float32), [(200, 1)], **LATENT)
    case.index_q.fill_(math.nan)
    chosen, _ = case.run(32)
    assert len(set(chosen[0].tolist()) & set(range(200))) == 32
    chosen[0, 5] = 200
    with pytest.raises(IndexError, match="a chosen position lies outside"):
        case.ops.sparse_attention(case.q, case.cache, case.layout, chosen, 0.3, **case.options)
