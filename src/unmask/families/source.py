"""What a family may consult to describe a checkpoint: its small files, its name, and the user's word."""

from dataclasses import dataclass

from unmask.errors import UnmaskError
from unmask.families.config import Config
from unmask.families.small_files import SmallFiles
from unmask.families.tokenizer_files import TokenizerFiles


@dataclass(frozen=True)
class ModelFiles:
    name: str
    files: SmallFiles
    config: Config
    tokens: TokenizerFiles
    variant: str | None

    def file(self, name: str) -> Config:
        """Another JSON file of the checkpoint, empty if there is none."""
        return Config(self.files.json(name), f"The file {name} of {self.name}")

    def mask(self, *spellings: str, otherwise: int | None = None) -> int:
        """The mask token: the config's, else the tokenizer's, else the one that the family's code has built in."""
        found = next(iter(self.tokens.find(*spellings) + self.tokens.named("mask_token")), otherwise)
        return self.config.size("mask_token_id", found, least=0, most=self.config.size("vocab_size") - 1)

    def choose_variant(self, *variants: str, otherwise: str | None = None) -> str:
        """For checkpoints whose files do not say which they are. Their published names do."""
        named = [variant for variant in variants if variant in self.name.lower()]
        chosen = self.variant or (named[0] if len(named) == 1 else otherwise)
        if chosen is None or chosen not in variants:
            problem = f"{self.name} has no variant {chosen:.80}" if chosen else f"Nothing says which {self.name} is"
            raise UnmaskError(f"{problem}; pass --variant {' or --variant '.join(variants)}.")
        return chosen
