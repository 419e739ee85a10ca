"""Starts the contenders: the peer at each of its settings, and unmask with one more of its parts each time."""

import contextlib
import subprocess
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.speed.turns import answer_all
from tests.support.servers import UNMASK, Contenders, Server, serving

PEER = "llama.cpp"
PEERS = {PEER: "none", f"{PEER}, ngram-mod": "ngram-mod", f"{PEER}, ngram-simple": "ngram-simple"}
PARTS = ("plain", "context", "chain", "verified")


@dataclass(frozen=True)
class Field:
    model: str
    denoiser: str | None
    threads: int
    peer: Path | None
    gguf: Path | None

    def describe_peer(self) -> list[str]:
        if not self.peer:
            return []
        version = subprocess.run([self.peer, "--version"], capture_output=True, text=True, check=True)
        return [" ".join(["llama-server", *self._peer_flags(), *(version.stdout + version.stderr).split()])]

    @contextlib.contextmanager
    def started(self, names: Collection[str], *flags: str) -> Iterator[Contenders]:
        """Fresh servers, since ngram-mod remembers the answers to earlier requests."""
        with contextlib.ExitStack() as stack:
            servers: dict[tuple[str, ...], Server] = {}
            contenders = {}
            for name, (command, fields) in self._entries().items():
                if name in names:
                    if command not in servers:
                        servers[command] = stack.enter_context(serving(*command, *flags))
                    contenders[name] = (servers[command], fields)
            answer_all(contenders, ["Warm up."], max_tokens=16)
            yield contenders

    def _entries(self) -> dict[str, tuple[tuple[str, ...], dict[str, Any]]]:
        """Each contender's command, and what it adds to a request."""
        bare = ("--model", self.model, "--backend", "native", "--threads", str(self.threads))
        full = (*bare, "--denoiser", self.denoiser) if self.denoiser else bare
        peer = (str(self.peer), "--model", str(self.gguf), *self._peer_flags())
        return {
            **{name: ((*peer, "--spec-type", kind), {}) for name, kind in PEERS.items() if self.peer},
            "plain": ((*UNMASK, *full), {"decoding": "plain", "return_token_ids": True}),
            "context": ((*UNMASK, *bare, "--denoiser", "none"), {}),
            "chain": ((sys.executable, "-m", "benchmarks.speed.chain", "serve", *full), {}),
            "verified": ((*UNMASK, *full), {}),
        }

    def _peer_flags(self) -> list[str]:
        return ["--threads", str(self.threads), "--ctx-size", "2048", "--parallel", "1", "--cache-ram", "0"]
