"""A published denoiser of DFlash's kind: Qwen 3 layers that attend to a model's states, with its embedding and head.

DFlash 2 adds a convolution round each half of a layer, and a selector that scores a slot's best few tokens by the token
before. In DSpark each slot predicts the next one's token, and the token before adds a bias to all of its logits.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from unmask.errors import UnmaskError
from unmask.families import qwen3
from unmask.families.architecture import Architecture
from unmask.families.config import Config
from unmask.families.layout import Layout, Location, Names, layer_types, usual_layout
from unmask.loading import hub
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.tensors import StoredTensors
from unmask.storage import read_json

_DFLASH, _DFLASH2, _DSPARK = _CLASSES = ("DFlashDraftModel", "DFlash2DraftModel", "Qwen3DSparkModel")
_NAMES = Names(layers="layers", norm="norm")
_LONGEST_BLOCK = 64
_MAX_RANK = 4096
_SLIDING = "sliding_attention"
_KEYS = {"mask_token_id", "target_layer_ids", "block_size", "input_embedding_scale", "output_multiplier"}
_KEYS |= {"final_logit_softcapping", "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"}
_COPIES = {"embed.weight": "embed_tokens.weight", "head.weight": "lm_head.weight"}  # DSpark keeps the model's
_COMPARED_ROWS = 64
_ALIKE = 0.9  # the least correlation between them. A model that was quantised or tuned a little still has it


class Convolution(NamedTuple):
    """Causal, over a block's slots. Each tap has a weight for each channel, and adds one for each group by the row."""

    taps: int
    groups: int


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
        _check_fit(config, name, model)
        kind = config.architecture
        target = model.architecture
        own = _own_settings(config)
        self.block = own.size("block_size", 16, least=2, most=_LONGEST_BLOCK)  # the last settled token included
        self.first_guess = int(kind != _DSPARK)  # the row that predicts the token after that one
        self.mask = own.size("mask_token_id", least=0, most=target.vocabulary - 1)
        self.target_fingerprint = model.fingerprint
        self.logit_scale = own.number("output_multiplier", 1.0)

        body, self.causal = _read_layers(config, self.block)
        body = replace(
            body,
            context=target.context,
            embedding_scale=own.number("input_embedding_scale", target.embedding_scale),
            logit_cap=own.number("final_logit_softcapping") if own.get("final_logit_softcapping") else None,
        )
        self.hidden_layers = _read_hidden_layers(own, body.layers, target.layers)
        self.convolution = _read_convolution(own, body.hidden) if kind == _DFLASH2 else None
        self.selector_rank = own.size("selector_rank", most=_MAX_RANK) if kind == _DFLASH2 else 0
        self.selected = own.size("selector_top_k", most=target.vocabulary) if kind == _DFLASH2 else 0
        self.bigram_rank = config.size("markov_rank", least=0, most=_MAX_RANK) if kind == _DSPARK else 0

        layout = Layout(body, fitted_to=lambda held: self._layout_of(config, body, held))
        super().__init__(name, layout, hub.weight_files(hub_name or folder, folder))
        self._check_copies(model)
        self.names = [name for name in self.names if name not in _COPIES]

    @property
    def finer_weight_count(self) -> int:
        """Of the matrices outside the layers' own, which are never held in four bits."""
        shape = self.architecture
        kernels = 4 * shape.layers * self.convolution.taps * self.convolution.groups if self.convolution else 0
        outputs = len(self.hidden_layers) * shape.hidden + kernels + self.selector_rank
        return outputs * shape.hidden + self.bigram_rank * shape.vocabulary

    def _layout_of(self, config: Config, body: Architecture, held: Collection[str]) -> Layout:
        hidden = body.hidden
        usual = usual_layout(config, body, _NAMES).locations
        locations = {name: place for name, place in usual.items() if name not in _COPIES}
        locations |= {name: Location(stored, usual[name].shape) for name, stored in _COPIES.items() if stored in held}
        locations["fuse.weight"] = Location("fc.weight", (hidden, len(self.hidden_layers) * hidden))
        locations["fuse_norm.weight"] = Location("hidden_norm.weight", (hidden,))
        if self.convolution:
            taps, groups = self.convolution
            for owner in (
                f"layers.{index}.{half}_conv" for index in range(body.layers) for half in ("attention", "mlp")
            ):
                locations[f"{owner}.base"] = Location(f"{owner}.base_kernel", (2, taps, hidden))  # before, and after
                locations[f"{owner}.weight"] = Location(
                    f"{owner}.kernel_projection.weight", (2 * taps * groups, hidden)
                )
        if rank := self.selector_rank:
            locations["selector.weight"] = Location("candidate_selector.hidden_projection.weight", (rank, hidden))
            for side in ("predecessor", "successor"):
                stored = f"candidate_selector.{side}_codebook"
                locations[side] = Location(stored if stored in held else f"{stored}.weight", (body.vocabulary, rank))
        if rank := self.bigram_rank:
            locations["predecessor"] = Location("markov_head.markov_w1.weight", (body.vocabulary, rank))
            locations["bigram.weight"] = Location("markov_head.markov_w2.weight", (body.vocabulary, rank))
        # DSpark's confidence head cuts a chain short. Here each node of a tree is priced by its own probability.
        return Layout(body, locations, frozenset(f"confidence_head.proj.{kind}" for kind in ("weight", "bias")))

    def _check_copies(self, model: Checkpoint) -> None:
        for name in _COPIES.keys() & self.names:
            ours, theirs = (owner.read(name, 0, _COMPARED_ROWS).ravel() for owner in (self, model))
            if not ours @ theirs >= _ALIKE * np.linalg.norm(ours) * np.linalg.norm(theirs):
                raise _for_another(self.name, f"its {_COPIES[name]} is not that of {model.name}")


def _for_another(name: str, reason: str) -> UnmaskError:
    return UnmaskError(
        f"The denoiser {name} was made for another model: {reason}; name the one that was published for it."
    )


def _check_fit(config: Config, name: str, model: Checkpoint) -> None:
    if (found := config.get("architectures")) not in [[own] for own in _CLASSES]:
        raise UnmaskError(
            f"{name} is not a denoiser that unmask can run, but {found!s:.80}; "
            f"name a {', a '.join(_CLASSES)}, or one that `unmask train` made."
        )
    target = model.architecture
    fit = {"hidden_size": target.hidden, "vocab_size": target.vocabulary, "num_target_layers": target.layers}
    for key, wanted in fit.items():
        if config.size(key) != wanted:
            raise _for_another(name, f"its {key} is {config.size(key)}, and {model.name} needs {wanted}")


def _own_settings(config: Config) -> Config:
    """They lie in a section of their own, or at the top. Other trainers add switches that change the arithmetic."""
    own = config.section("dflash_config")
    for key in own.values.keys() - _KEYS:
        own.expect(key, False)
    config.expect("markov_head_type", "vanilla")
    config.expect("sample_from_anchor", config.architecture == _DSPARK)
    config.expect("draft_vocab_size", config.size("vocab_size"))
    config.expect("rope_is_neox_style", True)
    config.expect("attention_mode", "gqa")
    return own.with_defaults(**{key: config.get(key) for key in _KEYS if key in config.values})


def _read_layers(config: Config, block: int) -> tuple[Architecture, tuple[bool, ...]]:
    """And for each layer, whether a slot sees only those before it."""
    body = qwen3.architecture(config.overridden(layer_types=None, use_sliding_window=None))
    windowed = config.get("use_sliding_window", config.get("sliding_window"))
    window = config.size("sliding_window", least=block) if windowed else None
    first_sliding = config.size("max_window_layers", 28, least=0) if window else body.layers
    usual = [_SLIDING if index >= first_sliding else "full_attention" for index in range(body.layers)]
    sliding = [kind == _SLIDING for kind in layer_types(config, usual, "full_attention", _SLIDING)]
    specs = tuple(replace(body.specs[0], window=window if own else None) for own in sliding)
    return replace(body, specs=specs), tuple(config.checked("is_causal", own, bool, "true or false") for own in sliding)


def _read_convolution(config: Config, hidden: int) -> Convolution:
    width = config.size("conv_group_size")
    if hidden % width:
        raise config.wrong("conv_group_size", "a divisor of hidden_size")
    return Convolution(config.size("conv_kernel_size", most=_LONGEST_BLOCK), hidden // width)


def _read_hidden_layers(config: Config, own_layers: int, model_layers: int) -> tuple[int, ...]:
    spread = [round(1 + index * (model_layers - 4) / max(own_layers - 1, 1)) for index in range(own_layers)]
    usual = spread if own_layers > 1 else [model_layers // 2]
    # The reference would see the last layer's output normed, unlike any other's. No published denoiser reads it.
    last = model_layers - 2
    kind = Annotated[list[Annotated[int, Field(ge=0, le=last)]], Field(min_length=1)]
    return tuple(config.checked("target_layer_ids", usual, kind, f"a list of layers from 0 to {last}"))
