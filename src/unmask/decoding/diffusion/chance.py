"""The commit rule of MDLM and SEDD. Time falls evenly from 1 to nearly 0, and at each step a mask is filled by chance.

Their references draw once among all tokens and the mask. Deciding first whether the mask goes, and then which token
comes, gives the same distribution, and lets the usual sampling settings apply to the second draw.
"""

import math
from typing import Literal, NamedTuple

Predictor = Literal["ancestral", "euler", "analytic"]

_LAST_TIME = 1e-5
_MOST_MASKED = 0.999  # the share of masks at time 1


class Step(NamedTuple):
    number: int  # from 0. One more after the last fills whatever is left
    of: int

    @property
    def time(self) -> float:
        return 1 - (1 - _LAST_TIME) * min(self.number, self.of) / self.of

    def chance(self, predictor: Predictor, total_score: float = 1.0) -> float:
        """That a mask is filled. SEDD's predictors go by the sum of its scores, and MDLM's by the time alone."""
        if self.number >= self.of:
            return 1.0
        now = self.time
        then = Step(self.number + 1, self.of).time
        if predictor == "ancestral":
            return 1 - then / now
        if predictor == "euler":
            return total_score * (now - then) * _MOST_MASKED / (1 - _MOST_MASKED * now)
        return total_score * math.expm1(noise_at(now) - noise_at(then))


def noise_at(time: float) -> float:
    """The level that a network is told. The time is also about the share of a text that is masked."""
    return -math.log1p(-_MOST_MASKED * max(time, _LAST_TIME))
