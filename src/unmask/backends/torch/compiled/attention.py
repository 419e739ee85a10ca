"""FlexAttention over the pages where they lie. Nothing is gathered, and the context's length is data, not a shape.

A page has 32 slots, so what a row sees of it is one 32-bit word. Those words are worked out once for all layers.
They say causal, block, full and tree attention alike, and keep each sequence out of the others' pages.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.dlpack import from_dlpack

from unmask.backends.interface import PAGE

_BLOCK = 32  # of queries in a Triton program. It must divide a tile
_PROGRAMS = 256  # enough to fill a GPU. More would only write more partial sums


class Sight(NamedTuple):
    written: Tensor  # [rows]: the place of each row's own slot
    seen: Tensor  # [rows, pages of the cache]: a bit for each slot
    counts: Tensor  # [tiles]: how many pages a tile of rows sees anything of
    listed: Tensor  # [tiles, pages of the cache]: those pages first


class Cache(NamedTuple):
    """One layer's, each [1, place, head, element]."""

    keys: Tensor
    values: Tensor

    @classmethod
    def of(cls, both: Tensor) -> "Cache":
        """The same memory, as two tensors of their own: the compiler would copy views of one."""
        return cls(*(from_dlpack(half[None]) for half in both))


def sight_of(
    tables: Tensor, slots: Tensor, kv_lens: Tensor, tree_masks: Tensor, earliest: Tensor | None, page_count: int
) -> Sight:
    """`tables` has each row's sequence's pages, and then anything. `earliest` is the first position that it sees."""
    index = torch.arange(tables.shape[1], device=tables.device)
    ahead = kv_lens[:, None] - index * PAGE  # from each page's first slot to the tree's
    past = _low_bits(ahead)
    if earliest is not None:
        past = past & ~_low_bits(earliest[:, None] - index * PAGE)
        tree_masks = _without_lowest(tree_masks, earliest - kv_lens)
    tree = tree_masks[:, None] >> (-ahead).clamp(0, 63)
    words = (past | (tree & _low_bits(PAGE - ahead)) << ahead.clamp(0, PAGE)).int()

    # Empty words are added all over the cache, so that they do not queue for one page.
    pages = torch.where(words != 0, tables, index % page_count)
    seen = words.new_zeros(len(tables), page_count).scatter_add(1, pages, words)
    unused = (seen.unflatten(0, (-1, min(_tile(len(tables)), len(tables)))) == 0).all(dim=1)
    written = tables.gather(1, slots[:, None] // PAGE)[:, 0] * PAGE + slots % PAGE
    return Sight(written, seen, (~unused).sum(dim=1).int(), unused.int().argsort(dim=1, stable=True).int())


def write(cache: Cache, written: Tensor, keys: Tensor, values: Tensor) -> None:
    """What is not finite would spoil its page for the next owner, since even hidden slots are multiplied."""
    cache.keys[:, written] = keys.nan_to_num()
    cache.values[:, written] = values.nan_to_num()


def attend(cache: Cache, sight: Sight, queries: Tensor, scale: float | None = None) -> Tensor:
    """`queries` are [row, head, element]."""
    seen = sight.seen

    def visible(batch: Tensor, head: Tensor, row: Tensor, place: Tensor) -> Tensor:
        return (seen[row, place // PAGE] >> (place % PAGE)) & 1 != 0

    mask = BlockMask.from_kv_blocks(
        sight.counts[None, None],
        sight.listed[None, None],
        BLOCK_SIZE=(_tile(len(queries)), PAGE),
        mask_mod=visible,
        seq_lengths=(len(queries), cache.keys.shape[1]),
        compute_q_blocks=False,
    )
    q = queries[None].transpose(1, 2).contiguous()
    k, v = (half.transpose(1, 2) for half in cache)
    options = _kernel_options(len(queries) * queries.shape[1])
    attended = flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options)
    return attended[0].transpose(0, 1)


def _kernel_options(queries: int) -> Any:
    """For a GPU. With fewer warps, large heads would not fit in registers."""
    return {"BLOCK_M": _BLOCK, "BLOCK_N": PAGE, "SPLIT_KV": max(1, _PROGRAMS * _BLOCK // queries), "num_warps": 4}


def _tile(rows: int) -> int:
    """Rows that share a list of pages. Under 128 rows, FlexAttention splits one list among all of a GPU's cores."""
    return 128 if rows < 128 else 32


def _low_bits(count: Tensor) -> Tensor:
    return (torch.ones_like(count) << count.clamp(0, PAGE)) - 1


def _without_lowest(masks: Tensor, counts: Tensor) -> Tensor:
    """A tree's row has one ancestor at each position, in the order of their slots."""
    index = torch.arange(63, device=masks.device)
    bits = (masks[:, None] >> index) & 1
    return torch.where(bits.cumsum(dim=1) > counts[:, None], bits << index, 0).sum(dim=1)
