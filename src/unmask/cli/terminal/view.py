"""Shows an answer as it denoises. Finished lines scroll away as ordinary output; only the open end is redrawn."""

import contextlib
import io
import itertools
import sys
import time
from collections.abc import Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from unmask.cli.terminal.source import AnswerSource, Ending
from unmask.frontend.deltas import ReasoningDelta
from unmask.model import Messages
from unmask.reply import Frame, FrameToken

# Under NO_COLOR the colours go, and the rest still tells the states apart.
_STYLES = {"masked": "dim", "drafted": "italic bright_blue", "corrected": "underline yellow", "settled": ""}
_THOUGHT_STYLE = "dim italic"
_DRAW_EVERY_S = 0.04
_PICTURES = (
    {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"}
    | dict.fromkeys(range(0x7F, 0xA0), "\ufffd")
    | {ord("\r"): ""}
)


def harmless(text: str) -> str:
    """A model must not be able to send the terminal commands, so each control character is shown as its picture."""
    return text.translate(_PICTURES)


def remark(message: str, style: str = "dim") -> None:
    """Standard output is kept for answers."""
    Console(stderr=True).print(Text(harmless(message), style), soft_wrap=True)


def print_legend() -> None:
    marks = (Text("░ masked" if state == "masked" else state, style) for state, style in _STYLES.items())
    Console(stderr=True).print(Text("  ").join(marks), end="\n\n")


class View:
    """One answer on standard output. `text` is what has settled, also after an error or Ctrl-C."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        self._console = Console()
        self._live = sys.stdout.isatty() and self._console.is_interactive
        self._thought = ""  # its open line
        self._final = ""
        self._printed = 0  # characters of it
        self._first = 0  # the number of places in it
        self._open: Sequence[FrameToken] = ()

    @property
    def text(self) -> str:
        return self._final + "".join(token.text for token in itertools.takewhile(_is_settled, self._open))

    def show(self, source: AnswerSource, messages: Messages) -> Ending:
        began = time.perf_counter()
        drawn = 0.0
        first_s = None
        screen = Live(self, console=self._console, auto_refresh=False, transient=True, redirect_stderr=False)
        try:
            with (
                screen if self._live else contextlib.nullcontext(),
                contextlib.closing(source.answer(messages, diffusing=self._live)) as answer,
            ):
                for news in answer:
                    seconds = time.perf_counter() - began
                    if isinstance(news, Ending):
                        ending = news
                        continue
                    self._take(news)
                    first_s = first_s or (seconds if self.text.strip() else None)
                    if not self._live:
                        self._print(len(self._final))
                    elif seconds - drawn >= _DRAW_EVERY_S:
                        drawn = seconds
                        self._print(self._final.rfind("\n") + 1)
                        screen.refresh()
        finally:
            self._print_thought(len(self._thought))
            self._final = self.text
            self._open = ()
            self._print(len(self._final))
            if self._final and not self._live:
                print(flush=True)
        _report(ending, seconds, first_s)
        return ending

    def _take(self, news: ReasoningDelta | Frame | str) -> None:
        if isinstance(news, ReasoningDelta):
            self._thought += news.text
            self._print_thought(self._thought.rfind("\n") + 1)
            return
        if news.tokens if isinstance(news, Frame) else news:
            self._print_thought(len(self._thought))
        if isinstance(news, str):
            self._final += news
        else:
            self._final += "".join(token.text for token in self._open[: news.first - self._first])
            self._first = news.first
            self._open = news.tokens

    def _print_thought(self, end: int) -> None:
        """Reasoning is no part of the answer, so in a pipe it goes to standard error."""
        lines = self._thought[:end]
        self._thought = self._thought[end:]
        if lines and self._live:
            self._console.print(Text(harmless(lines).removesuffix("\n"), _THOUGHT_STYLE))
        elif lines:
            remark(lines.removesuffix("\n"), _THOUGHT_STYLE)

    def _print(self, end: int) -> None:
        piece = self._final[self._printed : end]
        self._printed = max(end, self._printed)
        if not self._live:
            print(harmless(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        elif piece:
            self._console.print(Text(harmless(piece).removesuffix("\n")))

    def __rich_console__(self, console: Console, room: ConsoleOptions) -> RenderResult:
        text = Text.assemble((harmless(self._thought), _THOUGHT_STYLE), harmless(self._final[self._printed :]))
        in_prefix = True
        for token in self._open:
            in_prefix &= _is_settled(token)
            # A draft's line breaks are shown, not made: they come and go.
            shown = token.text if in_prefix else token.text.replace("\n", "↵")
            text.append(harmless(shown), _STYLES.get(token.state))
        # Rows that have left the screen could not be erased.
        yield Text("\n").join(text.wrap(console, room.max_width)[-max(console.height - 2, 1) :])


def _is_settled(token: FrameToken) -> bool:
    return token.state in ("settled", "corrected")


def _report(ending: Ending, seconds: float, first_s: float | None) -> None:
    figures = [f"{ending.tokens} tokens", f"{ending.tokens / seconds:.0f} a second"]
    if ending.passes:
        figures.append(f"{(ending.tokens - 1) / ending.passes:.2f} a pass")
    if first_s:
        figures.append(f"first after {first_s:.2f} s")
    remark(", ".join(figures) + ("; it reached the length limit" if ending.reason == "length" else ""))
    if ending.warning:
        remark(ending.warning, "yellow")
