"""Starts the contenders: other servers, and unmask with one more of its parts each time."""

import contextlib
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from benchmarks.speed.peers import Command
from benchmarks.speed.turns import answer_all
from tests.support.servers import UNMASK, Contenders, Server, serving
from unmask.frontend.runtime import Options

OURS = ("plain", "context", "chain", "verified")


class Field:
    def __init__(self, model: str, options: Options, rivals: Mapping[str, Command]) -> None:
        self.rivals = rivals
        full = _flags(model, options)
        undrafted = _flags(model, options.model_copy(update={"denoiser": "none", "draft_model": "none"}))
        # Each contender's command, and what it adds to a request.
        self._entries: dict[str, tuple[Command, dict[str, Any]]] = {
            **{name: (command, {}) for name, command in rivals.items()},
            "plain": ((*UNMASK, *full), {"decoding": "plain"}),
            "context": ((*UNMASK, *undrafted), {}),
            "chain": ((sys.executable, "-m", "benchmarks.speed.chain", "serve", *full), {}),
            "verified": ((*UNMASK, *full), {}),
        }

    def describe_rivals(self) -> list[str]:
        return [f"{name}: {shlex.join(command)}" for name, command in self.rivals.items()]

    @contextlib.contextmanager
    def started(self, names: Collection[str]) -> Iterator[Contenders]:
        """Fresh servers, since ngram-mod remembers the answers to earlier requests."""
        with contextlib.ExitStack() as stack:
            servers: dict[Command, Server] = {}
            contenders = {}
            for name, (command, fields) in self._entries.items():
                if name in names:
                    if command not in servers:
                        servers[command] = stack.enter_context(serving(*command))
                    contenders[name] = (servers[command], fields)
            answer_all(contenders, ["Warm up."], max_tokens=8)
            yield contenders


def _flags(model: str, options: Options) -> Command:
    given = {"model": model, **options.model_dump(exclude_unset=True, exclude_none=True)}
    return tuple(f"--{name.replace('_', '-')}={value}" for name, value in given.items())
