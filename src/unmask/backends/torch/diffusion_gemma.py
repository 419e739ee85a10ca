"""DiffusionGemma: transformers' layers, attending through our paged cache.

One set of weights plays two parts. The encoder reads finished text causally. The decoder sees that text and all of
a noisy canvas, and is also told what it predicted a step before.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from unmask.backends.interface import Image, Segment, SegmentOutput
from unmask.backends.torch.attention import PagedAttention, in_window_pages
from unmask.backends.torch.device import LOGIT_ROWS, DeviceBackend, picks_of
from unmask.backends.torch.pictures import decode_images
from unmask.backends.torch.pretrained import load_pretrained, size_in_bytes
from unmask.backends.torch.sampling import read_logits, tempered
from unmask.errors import RequestError, UnmaskError
from unmask.families.diffusion_gemma import PROCESSOR_FILES
from unmask.loading.checkpoint import Checkpoint


def _attend(module: Any, *parts: Tensor, paged: PagedAttention, **_: object) -> tuple[Tensor, None]:
    queries, keys, values = (part[0].transpose(0, 1) for part in parts[:3])
    return paged(module.layer_idx, queries, keys, values, module.scaling)[None], None


transformers.AttentionInterface.register("unmask", _attend)


class _Patches(NamedTuple):
    pixels: Tensor
    positions: Tensor


class GemmaBackend(DeviceBackend):
    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        """Finished text goes first, since a canvas of the same pass may look at it."""
        texts = [s for s in segments if not s.denoising]
        canvases = [s for s in segments if s.denoising]
        if texts:
            self._encode(texts)
        outputs = iter(self._denoise(canvases) if canvases else ())
        return [next(outputs) if segment.denoising else SegmentOutput([]) for segment in segments]

    def logits(self, x: Tensor) -> Tensor:
        cap = self._model.final_logit_softcapping
        return torch.tanh(self._model.lm_head(x).float() / cap) * cap

    def place_images(self, tokens: Sequence[int], urls: Sequence[str]) -> tuple[list[int], list[Image]]:
        config = self._model.config
        if (found := tokens.count(config.image_token_id)) != len(urls):
            problem = f"The model's chat template placed {found} of the {len(urls)} images"
            raise RequestError(f"{problem}; put them in user messages.", "messages")
        pictures = decode_images(urls)
        placed = list[int]()
        images = []
        for token in tokens:
            if token != config.image_token_id:
                placed.append(token)
                continue
            made = self._processor(next(pictures), return_tensors="pt")
            length = int(made["num_soft_tokens_per_image"][0])
            images.append(Image(len(placed) + 1, length, _Patches(made["pixel_values"], made["image_position_ids"])))
            placed += [config.boi_token_id, *[token] * length, config.eoi_token_id]
        return placed, images

    def _load(self, checkpoint: Checkpoint) -> int:
        self._processor = _image_processor(checkpoint)
        self._model = load_pretrained(checkpoint, self.device, self.dtype)
        self._encoder = self._model.model.encoder
        self._decoder = self._model.model.decoder
        self._text = self._model.config.text_config
        for layer in (*self._encoder.language_model.layers, *self._decoder.layers):
            layer.self_attn.config._attn_implementation = "unmask"
        return size_in_bytes(self._model)

    def _encode(self, segments: Sequence[Segment]) -> None:
        x = self._embed(segments)
        window = self._text.sliding_window
        first = 0
        widened = []
        earliest = []
        for segment in segments:
            rows = list(segment.rows)
            start = segment.rows[0].slot
            own = [row.slot + 1 - window for row in rows]
            for image in segment.images:
                if not 0 <= (at := image.start - start) < len(rows):
                    continue
                x[first + at : first + at + image.length] = self._look_at(image)
                if self._text.use_bidirectional_attention == "vision":  # then an image sees all of itself
                    for index in range(at, at + image.length):
                        rows[index] = rows[index]._replace(kv_len=image.start + image.length)
                        own[index] = min(own[index], image.start)
            widened.append(replace(segment, rows=rows))
            earliest.append(own)
            first += len(rows)
        self._run_layers(self._encoder.language_model, widened, x, earliest)

    def _denoise(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        x = self._embed(segments)
        lengths = [len(segment.rows) for segment in segments]
        pairs = zip(segments, x.split(lengths), strict=True)
        carried = [s.carry if isinstance(s.carry, Tensor) else torch.zeros_like(own) for s, own in pairs]
        x = self._decoder.self_conditioning(x, torch.cat(carried))
        # The window does not slide within a canvas.
        earliest = [[s.rows[0].slot + 1 - self._text.sliding_window] * len(s.rows) for s in segments]
        x = self._decoder.norm(self._run_layers(self._decoder, segments, x, earliest))
        results = [self._read_canvas(*pair) for pair in zip(segments, x.split(lengths), strict=True)]
        return [
            SegmentOutput(picks_of(segment, iter(numbers.tolist())), carry=carry)
            for segment, (numbers, carry) in zip(segments, results, strict=True)
        ]

    def _read_canvas(self, segment: Segment, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row has one read. What is carried is its expected embedding, a hundredth the size of its logits."""
        table = self._decoder.embed_tokens
        numbers = []
        expected = []
        for start in range(0, len(x), LOGIT_ROWS):
            logits = self.logits(x[start : start + LOGIT_ROWS])
            logits_requests = [(segment, read) for read in segment.logits_requests[start : start + LOGIT_ROWS]]
            numbers.append(read_logits(logits, logits_requests, min(segment.top, logits.shape[1])))
            probabilities = tempered(logits, [segment.sampling] * len(logits)).softmax(dim=1).to(self.dtype)
            expected.append(probabilities @ table.weight * table.embed_scale.to(self.dtype))
        return torch.cat(numbers), torch.cat(expected)

    def _embed(self, segments: Sequence[Segment]) -> Tensor:
        tokens = [row.token for segment in segments for row in segment.rows]
        return self._decoder.embed_tokens(torch.tensor(tokens, device=self.device))

    def _look_at(self, image: Image) -> Tensor:
        assert isinstance(image.data, _Patches)
        pixels = image.data.pixels.to(self.device, self.dtype)
        positions = image.data.positions.to(self.device)
        return self._encoder.get_image_features(pixels, positions, return_dict=True).pooler_output

    def _run_layers(self, stack: Any, segments: Sequence[Segment], x: Tensor, earliest: list[list[int]]) -> Tensor:
        """`earliest` is the first slot that each row sees in a layer with a sliding window."""
        x = x[None]
        positions = torch.tensor([[row.position for segment in segments for row in segment.rows]], device=self.device)
        kinds = {
            kind: {
                "position_embeddings": stack.rotary_emb(x, positions, kind),
                "paged": PagedAttention(in_window_pages(segments), self._layer_caches, self.device, earliest)
                if "sliding" in kind
                else PagedAttention(segments, self._layer_caches, self.device),
            }
            for kind in set(self._text.layer_types)
        }
        for layer, kind in zip(stack.layers, self._text.layer_types, strict=True):
            x = layer(x, **kinds[kind])
        return x[0]


def _image_processor(checkpoint: Checkpoint) -> Any:
    whole, own = (checkpoint.optional_json(name) for name in PROCESSOR_FILES)
    try:
        return transformers.Gemma4ImageProcessorPil.from_dict(whole.get("image_processor") or own)
    except (AttributeError, TypeError, ValueError) as error:
        problem = f"The image settings of {checkpoint.name} cannot be used ({error!s:.200})"
        raise UnmaskError(f"{problem}; repair {PROCESSOR_FILES[0]}, or upgrade transformers.") from error
