"""Ask, run, fix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from unmask.building.asking import Author
from unmask.building.problems import CUT_OFF, Problem, badness, described
from unmask.text.loops import loops


@dataclass(frozen=True)
class Version:
    page: str
    problems: Sequence[Problem]
    round: int


@dataclass(frozen=True)
class Builder:
    author: Author
    check: Callable[[str], Sequence[Problem]]
    keep: Callable[[str], None]  # gets each page that is the best so far, so that an interruption loses nothing
    tell: Callable[[str], None]

    def build(self, rounds: int) -> Version:
        """The best version. Of two that are as bad the later wins, since one error often hides the next."""
        self.tell(f"Round 1 of {rounds}: writing the page.")
        page, is_whole = self.author.write()
        self.keep(page)
        best = self._tried(page, is_whole, 1)
        may_patch = True
        for number in range(2, rounds + 1):
            if not best.problems:
                break
            self.tell(f"Round {number} of {rounds}: {'continuing' if CUT_OFF in best.problems else 'fixing'} the page.")
            version = self._next(best, number, may_patch)
            # A patch that did not help would most likely be written again.
            may_patch = not _is_stuck(best, version)
            if badness(version.problems) <= badness(best.problems):
                best = version
                self.keep(best.page)
        return best

    def _next(self, best: Version, number: int, may_patch: bool) -> Version:
        if CUT_OFF in best.problems:
            return self._tried(
                *(self.author.write_anew() if loops(best.page) else self.author.write(best.page)), number
            )
        page = None
        if may_patch and best.problems[0].line:
            page = self.author.patch(best.page, best.problems)
        page = page or self.author.rewrite(best.page, best.problems)
        if page is None:
            self.tell("The answer holds no new version of the page, so it is written anew.")
            return self._tried(*self.author.write_anew(), number)
        return self._tried(page, True, number)

    def _tried(self, page: str, is_whole: bool, number: int) -> Version:
        problems = self.check(page) if is_whole else [CUT_OFF]
        for problem in described(problems, page):
            self.tell(f"- {problem}")
        return Version(page, problems, number)


def _is_stuck(old: Version, new: Version) -> bool:
    is_unfixed = any(problem.text == old.problems[0].text for problem in new.problems)
    return is_unfixed or badness(new.problems) > badness(old.problems)
