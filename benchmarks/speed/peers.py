"""The ways to run llama.cpp's server, and ik_llama.cpp's: alone, and with each kind of speculation."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

Command = tuple[str, ...]

_SLOT_TOKENS = 2048
_NGRAM_DRAFTS = ("ngram-mod", "ngram-simple")
_MODEL_DRAFTS = "draft:n_max=6,p_min=0.5"


@dataclass(frozen=True)
class Peer:
    server: Path
    name: str
    is_ik: bool

    @classmethod
    def at(cls, server: Path) -> "Peer":
        usage = subprocess.run([server, "--help"], capture_output=True, text=True, check=False)
        is_ik = "--run-time-repack" in usage.stdout + usage.stderr
        return cls(server, "ik_llama.cpp" if is_ik else "llama.cpp", is_ik)

    def command(self, gguf: Path, threads: int, slots: int = 1) -> Command:
        flags = f"--jinja --threads {threads} --parallel {slots} --ctx-size {slots * _SLOT_TOKENS} --cache-ram 0"
        return (str(self.server), "--model", str(gguf), *flags.split(), *["--run-time-repack"] * self.is_ik)

    def settings(self, gguf: Path, threads: int, draft: Path | None) -> dict[str, Command]:
        alone = self.command(gguf, threads)
        settings = {self.name: alone} | {f"{self.name}, {own}": (*alone, "--spec-type", own) for own in _NGRAM_DRAFTS}
        if draft and self.is_ik:  # llama.cpp refuses a draft model that has another vocabulary
            settings[f"{self.name}, draft model"] = (*alone, "--model-draft", str(draft), "--spec-type", _MODEL_DRAFTS)
        return settings
