"""What the engine needs from a drafter, and the simplest one, which looks the text's end up in the text itself.

Every other drafter extends it. Nothing that a drafter does can change an answer, only how many passes it takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from unmask.backends.interface import Guess
from unmask.decoding.constraint import Constraint
from unmask.decoding.decoder import Budget, GenerationParams
from unmask.decoding.speculative.context import Context
from unmask.decoding.speculative.lookup import Matches
from unmask.decoding.speculative.tree import Distribution, Node, Tree, TreeGrower
from unmask.storage import Floats


@dataclass(frozen=True, slots=True)
class DraftRequest:
    """Asks for one tree, rooted in the last settled token, which the model has not yet seen."""

    state: "DraftState"
    pages: Sequence[int]  # the model's
    budget: Budget
    constraint: Constraint
    max_depth: int
    forced: int = 0  # settled tokens before the root that the model has not seen either
    window_pages: Sequence[int] | None = None  # those of the model's last pass


class Drafter:
    """One for a model. It proposes for all of a step's requests at once, so that it can batch its own passes."""

    description = "guessing from the text so far"
    hidden_layers: tuple[int, ...] = ()  # the model's layers whose output it observes
    keeps_keys = True  # of all that it observes. If not, it needs only the latest output, and none of a prompt's
    lookahead = 0  # slots past the text that it writes to, if it keeps keys under the model's page numbers

    def start(self, params: GenerationParams, tokens: Sequence[int]) -> "DraftState":
        """`tokens` is the request's own list, which grows as the answer does."""
        return DraftState(params, tokens)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Tree]:
        return [request.state.grow(request) for request in requests]

    def copy_page(self, source: int, target: int) -> None:
        """Follows the model's cache."""

    def empty_pages(self, pages: Sequence[int]) -> None:
        """Follows the model's cache, whenever the engine falls idle."""


class DraftState:
    """What a drafter knows of one request."""

    def __init__(self, params: GenerationParams, tokens: Sequence[int]) -> None:
        self.params = params
        self.tokens = tokens
        self.context = Context(tokens, params.prediction)
        self.grower = TreeGrower(params.sampling)
        self._root_matches: Matches = {}

    def grow(self, request: DraftRequest) -> Tree:
        # Drafting starts at the first token that the model has not seen, and walks through the forced ones.
        anchor = len(self.tokens) - 1 - request.forced
        self.context.advance(anchor + 1)
        self._begin(request, anchor)

        def predict(nodes: list[Node], depth: int) -> list[Distribution]:
            return self._predict(nodes, [self.context.guesses(node) for node in nodes], request.forced + depth)

        root = Node(self.tokens[anchor], request.constraint)
        for depth, token in enumerate(self.tokens[anchor + 1 :], -request.forced):
            predict([root], depth)
            root = Node(token, request.constraint, root)
        tree = self.grower.grow(root, len(self.tokens), predict, request.budget, request.max_depth, request.forced)
        root.parent = None
        self._root_matches = root.matches or {}
        return tree

    def update(self, accepted: Sequence[int]) -> None:
        """Takes the tokens that really followed the last tree's root."""
        self.grower.update(accepted[0])
        self.context.update(self._root_matches, accepted)

    def observe(self, pages: Sequence[int], start: int, hidden_states: Floats) -> None:
        """Takes the model's output in `Drafter.hidden_layers`, from slot `start` on."""

    def release(self) -> None:
        """The request has ended, or must wait without its pages."""

    def _begin(self, request: DraftRequest, anchor: int) -> None:
        """Called before a tree is grown from the token at `anchor`."""

    def _predict(self, nodes: list[Node], guesses: list[list[Guess]], depth: int) -> list[Distribution]:
        """The token after each node, given the context's guesses for it. The anchor has depth 0."""
        return [self.context.distribution(own) for own in guesses]
