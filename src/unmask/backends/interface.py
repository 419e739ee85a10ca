"""The vocabulary of a pass: decoders write Segments, and a Backend answers with SegmentOutputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from unmask.backends.cost import PassCost
from unmask.errors import RequestError
from unmask.families.architecture import Architecture

if TYPE_CHECKING:  # a pass on a GPU needs only PyTorch and NumPy
    from unmask.storage import Floats

PAGE = 32  # slots per page of the KV cache, on every backend
MAX_SLICE = 512  # rows of one prompt in a pass, if a layer has a window
STATES_PER_TEXT = 3  # of recurrent layers: a pass reads one and writes another, and a decoder may go back to a third
# What a model whose outputs are scores gives its mask: never drawn, its probability still shows what they sum to.
MASK_LOGIT = -1000.0

# So many pages of the layers that keep everything come with ...
_PAGES_PER_WINDOW_PAGE = 8  # ... one page of the layers that have a window
_PAGES_PER_STATE = 64  # ... and one recurrent state
_MIN_STATES = 2 * STATES_PER_TEXT


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


class CacheSizes(NamedTuple):
    """How much each group of layers can hold."""

    pages: int
    window_pages: int
    states: int

    @classmethod
    def of(cls, architecture: Architecture, pages: int) -> CacheSizes:
        """Enough for one text of any length, and for more texts as there are more `pages`."""
        window_pages = _min_window_pages(architecture) + pages // _PAGES_PER_WINDOW_PAGE
        states = _MIN_STATES + pages // _PAGES_PER_STATE
        return cls(
            pages, min(window_pages, pages) * bool(architecture.window), states * bool(architecture.state_elements)
        )


def bytes_per_page(architecture: Architecture, element: int) -> int:
    """With its share of the other groups, as `CacheSizes` deals them out."""
    per_token = architecture.cached_per_token + architecture.windowed_per_token / _PAGES_PER_WINDOW_PAGE
    return int(PAGE * element * per_token) + 4 * architecture.state_elements // _PAGES_PER_STATE


def min_cache_bytes(architecture: Architecture, element: int) -> int:
    """What the other groups may take however few pages there are."""
    windows = _min_window_pages(architecture) * PAGE * element * architecture.windowed_per_token
    return windows + _MIN_STATES * 4 * architecture.state_elements


def _min_window_pages(architecture: Architecture) -> int:
    return pages_for(architecture.window + 4 * MAX_SLICE)


class Row(NamedTuple):
    """One token of a pass. Causal, block, full and tree attention differ only in what a row sees.

    Every row writes its key and value to its slot before any row attends. A row whose slot lies past the
    decoder's cached length thus leaves nothing behind: a later pass overwrites it.
    """

    token: int
    position: int
    slot: int
    kv_len: int  # the row attends to slots [0, kv_len) ...
    tree_mask: int = 0  # ... and to slot kv_len + i for each set bit i < 63


def causal_rows(tokens: Sequence[int], start: int) -> list[Row]:
    return [Row(token, at, at, at + 1) for at, token in enumerate(tokens, start)]


def block_rows(tokens: Sequence[int], start: int) -> list[Row]:
    """Rows that see the past and all of each other. From slot 0, that is full attention."""
    return [Row(token, at, at, start + len(tokens)) for at, token in enumerate(tokens, start)]


def tree_rows(tokens: Sequence[int], parents: Sequence[int], start: int) -> list[Row]:
    """Rows that see the past and their own ancestors. Parents come first, and the root's is -1."""
    rows: list[Row] = []
    for index, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        position, ancestors = (start, 0) if parent < 0 else (rows[parent].position + 1, rows[parent].tree_mask)
        rows.append(Row(token, position, start + index, start, ancestors | 1 << index))
    return rows


@dataclass(frozen=True, slots=True)
class Sampling:
    """Temperature, then min-p, top-k and top-p, then the largest logit plus Gumbel noise."""

    temperature: float = 0.0
    top_k: int = 0  # zero keeps all
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0  # a token must be at least this share as likely as the likeliest
    repetition_penalty: float = 1.0  # divides the positive logits of repeated tokens, and multiplies the others
    shaped: bool = False  # picks describe the distribution that is drawn from. If greedy, it is filtered but untempered

    def key(self, position: int, step: int = 0) -> int:
        """Decides the noise at a position, whichever pass reads it. A redraw takes another `step`."""
        key = self.seed
        for part in (position, step, 0):
            key = (key * 0xD1342543DE82EF95 + 1) % 2**64
            key = (key ^ key >> 32) + part
        return key


class LogitsRequest(NamedTuple):
    """A request for one row's prediction."""

    row: int
    key: int = 0  # from Sampling.key
    after: int = -1  # if set, the row matters only if that earlier read picks this row's token
    score: int | None = None  # a token whose log-probability is wanted
    bias: Mapping[int, float] | None = None  # added to the logits
    allowed: NDArray[np.bool_] | None = None  # a mask over the vocabulary
    repeated: Sequence[int] = ()  # penalised before the bias is added


class Image(NamedTuple):
    """A picture, and the run of placeholder tokens that stands for it in a prompt."""

    start: int
    length: int
    data: object  # as the backend prepared it


@dataclass(slots=True)
class Segment:
    """One sequence's share of a pass."""

    pages: Sequence[int]
    rows: list[Row]
    logits_requests: list[LogitsRequest]
    sampling: Sampling = Sampling()
    top: int = 0  # how many of the likeliest tokens each pick lists
    hidden_layers: tuple[int, ...] = ()  # layers whose output is wanted
    adapted: bool = False  # whether the architecture's adapter applies
    images: Sequence[Image] = ()  # the prompt's. Rows must cover each wholly or not at all
    denoising: bool = False  # whether the rows are a noisy block, for a model that is told so
    carry: object = None  # from the block's previous SegmentOutput
    noise: float = 0.0  # its level in the rows, for a model that is told so
    # The engine adds these two. Layers that have a window go by pages of their own, where only a window's matter.
    window_pages: Sequence[int] | None = None
    states: tuple[int, int] = (0, 0)  # the recurrent one to go on from, and the one to leave after the causal rows

    @property
    def causal_count(self) -> int:
        """The rows before those of a tree."""
        return sum(not row.tree_mask for row in self.rows)

    def window_ends(self) -> list[int]:
        """For each row, the position that a window counts back from. It does not slide within a noisy block."""
        if self.denoising:
            return [self.rows[0].position + 1] * len(self.rows)
        return [row.position + 1 for row in self.rows]


class SampledToken(NamedTuple):
    """A few numbers in place of a row of logits. Probabilities follow penalty, bias and mask; see `Sampling.shaped`."""

    token: int  # negative if the logits were not finite
    logprob: float
    entropy: float
    top: Sequence[tuple[int, float]] = ()  # tokens and their log-probabilities
    scored: float | None = None


class SegmentOutput(NamedTuple):
    samples: list[SampledToken | None]  # one per read; None where `after` ruled it out
    states: Floats | None = None  # [rows, hidden_layers, hidden]
    carry: object = None  # what a model that is conditioned on its last step wants back
    record: object = None  # what recurrent layers need to replay the rows of a tree


class Guess(NamedTuple):
    """A token that followed an earlier occurrence of the text's end."""

    token: int
    length: int  # of the longest such occurrence
    probability: float


class Denoiser(Protocol):
    """Drafts blocks from the model's hidden states. Its keys and values share the model's page numbers."""

    hidden_layers: tuple[int, ...]
    block: int

    def observe(self, pages: Sequence[int], start: int, states: Floats, following: Sequence[int]) -> Floats:
        """Takes in the model's states from slot `start` on and the token after each. Returns the last one's gist."""

    def denoise(
        self, pages: Sequence[int], start: int, hidden_state: Floats, noisy: Sequence[int], match: int
    ) -> Floats:
        """A state per slot of a block. `noisy` is the last settled token and what a match of that length suggests."""

    def refine(
        self, slot: Floats, memories: Floats | None, tokens: Sequence[int], guesses: Sequence[Sequence[Guess]]
    ) -> tuple[Floats, list[dict[int, float]]]:
        """For each candidate token in one slot: a memory of its path, and the probabilities of the next token."""

    def copy_page(self, source: int, target: int) -> None: ...

    def empty_pages(self, pages: Sequence[int]) -> None: ...


class Backend(ABC):
    architecture: Architecture
    description: str
    weights: str  # their type
    cost: PassCost
    weight_bytes: int
    page_count: int
    page_bytes: int
    threads: int

    @property
    def cache_sizes(self) -> CacheSizes:
        return CacheSizes.of(self.architecture, self.page_count)

    @abstractmethod
    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        """One pass over all the segments' rows."""

    @abstractmethod
    def keep(
        self, pages: Sequence[int], slots: Sequence[int], start: int, window_pages: Sequence[int] | None = None
    ) -> None:
        """Moves the keys and values in `slots`, which ascend from `start` or later, to start, start + 1, ..."""

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None: ...

    def accept(self, segment: Segment, output: SegmentOutput, rows: Sequence[int]) -> None:
        """Makes the cache hold a segment's causal rows and one path of its tree, which together are `rows`."""
        start = segment.rows[0].slot
        if rows[-1] >= len(rows):
            self.keep(segment.pages, [start + row for row in rows], start, segment.window_pages)
        if output.record is not None:
            causal = segment.causal_count
            source, target = segment.states
            self.replay(output.record, [row - causal for row in rows[causal:]], target if causal else source, target)

    def replay(self, record: object, nodes: Sequence[int], source: int, target: int) -> None:
        """Advances a recurrent state by some rows of a tree."""
        raise NotImplementedError

    def copy_window_page(self, source: int, target: int) -> None:
        raise NotImplementedError

    def place_images(self, tokens: Sequence[int], urls: Sequence[str]) -> tuple[list[int], list[Image]]:
        """Decodes a prompt's data URLs, and widens the token that stands for each to as many as it needs."""
        raise RequestError("This model takes no images; send only text.", "messages")

    def empty_pages(self, pages: Sequence[int]) -> None:  # noqa: B027
        """Says that these pages' contents are no longer needed, so that their memory can go back to the system."""

    def empty_window_pages(self, pages: Sequence[int]) -> None:  # noqa: B027
        """As `empty_pages`."""

    def empty_states(self, states: Sequence[int]) -> None:  # noqa: B027
        """As `empty_pages`."""
