"""A published DFlash denoiser: Qwen 3 layers that attend to a model's states, and borrow its embedding and head."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from unmask.errors import UnmaskError
from unmask.families import qwen3
from unmask.families.config import Config
from unmask.families.layout import Layout, Location, Names, usual_layout
from unmask.loading import hub
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tensors import StoredTensors
from unmask.storage import read_json

_NAMES = Names(layers="layers", norm="norm")
_LONGEST_BLOCK = 64


def is_dflash(path: Path) -> bool:
    """Of what `find_denoiser` returns."""
    return path.is_dir()


class DFlash(StoredTensors):
    """Its tensors are `layers.N.*`, `norm.weight`, and `fuse.weight` and `fuse_norm.weight`, which join states."""

    def __init__(self, folder: Path, model: Checkpoint, hub_name: str | None = None) -> None:
        """With a `hub_name`, weights that the folder lacks are downloaded, once the config is known to fit."""
        self.folder = folder
        name = hub_name or str(folder)
        config = Config(read_json(folder / "config.json"), f"The config of {name}")
        if (found := config.get("architectures")) != ["DFlashDraftModel"]:
            raise UnmaskError(
                f"{name} is not a denoiser that unmask can run, but {found!s:.80}; "
                "name a DFlashDraftModel, or one that `unmask train` made."
            )
        body = qwen3.architecture(config)
        target = model.architecture
        fit = {"hidden_size": target.hidden, "vocab_size": target.vocabulary, "num_target_layers": target.layers}
        for key, wanted in fit.items():
            if config.size(key) != wanted:
                raise UnmaskError(
                    f"The denoiser {name} was made for another model: its {key} is {config.size(key)}, "
                    f"and {model.name} needs {wanted}; name the one that was published for it."
                )

        own = config.section("dflash_config").with_defaults(block_size=config.get("block_size"))
        for key in own.values.keys() - {"mask_token_id", "target_layer_ids", "block_size"}:
            own.expect(key, False)  # its successors differ by such switches
        self.block = own.size("block_size", least=2, most=_LONGEST_BLOCK)  # the last settled token included
        self.mask = own.size("mask_token_id", least=0, most=target.vocabulary - 1)
        self.hidden_layers = _read_hidden_layers(own, body.layers, target.layers)

        usual = usual_layout(config, body, _NAMES).locations
        locations = {name: place for name, place in usual.items() if name not in ("embed.weight", "head.weight")}
        locations["fuse.weight"] = Location("fc.weight", (body.hidden, len(self.hidden_layers) * body.hidden))
        locations["fuse_norm.weight"] = Location("hidden_norm.weight", (body.hidden,))
        layout = Layout(replace(body, context=target.context), locations)
        super().__init__(name, layout, hub.weight_files(hub_name or folder, folder))


def _read_hidden_layers(config: Config, own_layers: int, model_layers: int) -> tuple[int, ...]:
    spread = [round(1 + index * (model_layers - 4) / max(own_layers - 1, 1)) for index in range(own_layers)]
    usual = spread if own_layers > 1 else [model_layers // 2]
    # The reference would see the last layer's output normed, unlike any other's. No published denoiser reads it.
    last = model_layers - 2
    kind = Annotated[list[Annotated[int, Field(ge=0, le=last)]], Field(min_length=1)]
    return tuple(config.checked("target_layer_ids", usual, kind, f"a list of layers from 0 to {last}"))
