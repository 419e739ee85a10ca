"""What the published drafters share on a device."""

from torch import Tensor

from unmask.backends.guesses import Ranking, ranking_of
from unmask.backends.torch.transfer import received


def likeliest(logits: Tensor, count: int) -> Ranking:
    best = logits.float().softmax(1).topk(min(count, logits.shape[1]))
    return ranking_of(*received([best.indices, best.values]))
