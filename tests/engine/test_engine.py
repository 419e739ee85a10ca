"""Batching, slicing, pages, cancellation and faults."""

import itertools
import random
import threading

import numpy as np
import pytest
import safetensors.numpy

import unmask
from tests.support import tiny
from unmask.backends import choose
from unmask.backends.cost import PassCost
from unmask.backends.interface import PAGE, LogitsRequest, Segment, block_rows, pages_for
from unmask.backends.pages import PagePool
from unmask.decoding.decoder import Decoder, GenerationParams
from unmask.engine import Request, scheduler
from unmask.model import Model

LONG = {"max_tokens": 100, "seed": 1, "ignore_eos": True}


class Stepper:
    """Lets the engine run one pass at a time."""

    def __init__(self, runtime):
        self.passes, self._arrived, self._allowed = [], threading.Semaphore(0), threading.Semaphore(0)
        run = runtime.backend.run

        def gated(segments):
            self.passes.append([len(segment.rows) for segment in segments])
            self._arrived.release()
            assert self._allowed.acquire(timeout=30)
            return run(segments)

        runtime.backend.run = gated

    def wait(self):
        assert self._arrived.acquire(timeout=30)
        return self.passes[-1]

    def step(self):
        self._allowed.release()
        return self.wait()

    def free(self):
        self._allowed.release(10_000)


@pytest.fixture
def priced(open_runtime, monkeypatch):
    """Opens a runtime on which 64 rows take 8 sweeps, and `row_slot` more for each row and cached token."""

    def open_one(row_slot=0.0, **options):
        monkeypatch.setattr(PassCost, "of", lambda *_, **__: PassCost(1 / 8, 0.0, row_slot))
        runtime = open_runtime(decoding="plain", **options)
        return runtime, Model(runtime), Stepper(runtime)

    return open_one


def test_requests_join_a_running_batch_and_prompts_come_in_slices(priced):
    _, model, stepper = priced()
    streams = [model.stream([9, 10], **LONG)]
    assert stepper.wait() == [2]
    streams.append(model.stream(tiny.tokens(133), **LONG))
    assert [stepper.step() for _ in range(4)] == [[1, 64], [1, 64], [1, 5], [1, 1]]
    stepper.free()


def test_slices_shrink_as_their_rows_get_dearer(priced):
    _, model, stepper = priced(row_slot=1 / 8 / 64)
    streams = [model.stream([9, 10], **LONG)]
    stepper.wait()
    streams.append(model.stream(tiny.tokens(400), **LONG))
    assert [stepper.step()[1] for _ in range(4)] == [64, 32, 26, 22]
    stepper.free()


def test_a_short_prompt_overtakes_a_long_one_but_its_twin_waits_to_reuse_it(priced):
    _, model, stepper = priced()
    chat = tiny.tokens(300, seed=1)
    earlier = model.stream(chat, max_tokens=1)
    assert [stepper.wait(), stepper.step(), stepper.step()] == [[128], [128], [44]]
    long = model.stream(tiny.tokens(500), max_tokens=1)
    assert stepper.step() == [128]
    twin, short, follow_up = (model.stream(p, max_tokens=1) for p in (tiny.tokens(500), [9] * 20, [*chat, 5, 6]))
    assert [stepper.step(), stepper.step()] == [[108, 20], [125, 3]]
    stepper.free()
    assert [s.reply().usage.cached_tokens for s in (earlier, long, twin, short, follow_up)] == [0, 0, 480, 0, 299]


def test_a_crowd_of_short_prompts_leaves_a_long_one_half_the_time(priced):
    _, model, stepper = priced()
    streams = [model.stream(tiny.tokens(500), max_tokens=1)]
    stepper.wait()
    streams += [model.stream(tiny.tokens(100, seed), max_tokens=1) for seed in range(1, 30)]
    assert min(stepper.step()[0] for _ in range(4)) >= 64
    stepper.free()
    assert all(stream.reply().finish_reason != "cancelled" for stream in streams)


@pytest.mark.parametrize("prompt_length", [3, 400])
def test_cancelling_frees_a_request_within_a_step(prompt_length, open_runtime):
    runtime = open_runtime(decoding="plain")
    stepper, stream = Stepper(runtime), Model(runtime).stream(tiny.tokens(prompt_length), **LONG)
    stepper.wait()
    stream.close()
    stepper.free()
    assert stream.reply().finish_reason == "cancelled"
    assert len(stepper.passes) == 1
    assert runtime.engine.pool.available == runtime.backend.page_count


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_conversation_reuses_its_earlier_turns(backend, open_runtime):
    model, prompt = Model(open_runtime(backend=backend, threads=1)), tiny.tokens(70)
    first = model.complete(prompt, **LONG)
    longer = [*prompt, *first.token_ids, 5, 6]
    warm, cold = model.complete(longer, **LONG), model.complete(longer, cache_prompt=False, **LONG)
    assert [reply.usage.cached_tokens for reply in (first, warm, cold)] == [0, 169, 0]
    assert warm.token_ids == cold.token_ids


@pytest.mark.parametrize("decoding", ["plain", "verified"])
def test_running_out_of_pages_changes_no_answer(decoding, denoiser_folder, open_runtime, monkeypatch):
    prompts = [tiny.tokens(20 + 5 * seed, seed) for seed in range(8)]
    roomy = open_runtime(decoding="plain")
    wanted = [Model(roomy).complete(prompt, **LONG).token_ids for prompt in prompts]

    monkeypatch.setattr(choose, "_MAX_CONTEXTS", 1)
    cramped = open_runtime(decoding=decoding, denoiser=denoiser_folder, context=7 * PAGE)
    stepper = Stepper(cramped)
    streams = [Model(cramped).stream(prompt, **LONG) for prompt in prompts]
    stepper.free()
    assert [stream.reply().token_ids for stream in streams] == wanted
    assert cramped.engine.pool.available == cramped.backend.page_count == 10
    assert cramped.engine.load().preemptions
    if decoding == "plain":
        assert sum(map(sum, stepper.passes)) > sum(len(prompt) + 99 for prompt in prompts), "nothing was recomputed"


def test_a_pass_that_one_request_breaks_fails_that_request_alone(open_runtime):
    runtime = open_runtime()
    model, run = Model(runtime), runtime.backend.run
    alone = model.complete([9], **LONG).token_ids
    runtime.backend.run = lambda segments: 1 / 0 if any(s.sampling.seed == 13 for s in segments) else run(segments)
    stepper, neighbour = Stepper(runtime), model.stream([9], **LONG)
    stepper.wait()
    broken = model.stream([9], seed=13)
    assert len(stepper.step()) == 2
    stepper.free()
    with pytest.raises(ZeroDivisionError):
        broken.reply()
    assert neighbour.reply().token_ids == model.complete([9], **LONG).token_ids == alone


@pytest.mark.parametrize(("backend", "weights"), [("native", "int8"), ("native", "float32"), ("torch", "float32")])
def test_a_numeric_fault_fails_that_request_alone(backend, weights, model_copy, open_runtime):
    tensors = safetensors.numpy.load_file(model_copy / "model.safetensors")
    tensors["model.embed_tokens.weight"][258] = np.nan
    safetensors.numpy.save_file(tensors, model_copy / "model.safetensors")
    model = Model(open_runtime(model_copy, backend=backend, weights=weights, threads=1))
    alone = model.complete([9], max_tokens=5, temperature=0)
    poisoned, neighbour = model.stream([9, 258] * 20), model.stream([9], max_tokens=5, temperature=0)
    with pytest.raises(unmask.UnmaskError, match="not finite"):
        poisoned.reply()
    assert neighbour.reply().token_ids == model.complete([9], max_tokens=5, temperature=0).token_ids == alone.token_ids


def test_closing_fails_what_is_running_and_what_comes_later(open_runtime):
    model = Model(open_runtime())
    streams = [model.stream([9], max_tokens=500, ignore_eos=True) for _ in range(100)]
    model.close()
    for call in (streams[-1].reply, streams[-1].reply, lambda: model.complete([9])):
        with pytest.raises(unmask.UnmaskError, match="closed"):
            call()


class CanvasDecoder(Decoder):
    """Fills the surest place of a fully visible canvas at each pass, as whole-canvas diffusion models do."""

    prefill_left = 0
    min_rows = property(lambda self: self.end)

    def __init__(self, prompt, length):
        super().__init__(GenerationParams(prompt, length))
        self.canvas, self.open, self.over = prompt + [0] * length, set(range(len(prompt), self.end)), threading.Event()

    def slots_needed(self, rows):
        return self.end

    def plan(self, pages, budget):
        return Segment(pages, block_rows(self.canvas, 0), [LogitsRequest(place) for place in sorted(self.open)])

    def take(self, segment, output):
        sample, asked = max(zip(output.samples, segment.logits_requests, strict=True), key=lambda pair: pair[0].logprob)
        self.canvas[asked.row] = sample.token
        self.open.remove(asked.row)
        self.tokens = self.canvas[: min(self.open, default=self.end)]

    def planned(self):
        pass

    def settled(self, tokens):
        return False

    def ended(self, request, error):
        self.error = error
        self.over.set()


def test_a_decoder_with_full_attention_runs_in_the_same_loop(open_runtime):
    runtime, prompt = open_runtime(), tiny.tokens(30)
    alone, batched = CanvasDecoder(prompt, 12), CanvasDecoder(prompt, 12)
    while alone.open:
        segment = alone.plan([0, 1], None)
        alone.take(segment, runtime.backend.run([segment])[0])
    with Model(runtime).stream(prompt, **LONG):
        runtime.engine.submit(Request(batched, batched, reusable=0))
        assert batched.over.wait(30)
    assert batched.tokens == alone.tokens
    assert len(batched.tokens) == 42


def test_wide_steps_take_turns_so_that_a_pass_stays_bounded(priced, monkeypatch):
    monkeypatch.setattr(scheduler, "WIDE_STEP", 1000)  # so that the stream outlasts them
    runtime, model, stepper = priced()
    with model.stream([9], **LONG):
        stepper.wait()
        canvases = [CanvasDecoder(tiny.tokens(length), 4) for length in (*range(200, 206), 600)]
        requests = [Request(canvas, canvas, reusable=0) for canvas in canvases]
        for request in requests:
            runtime.engine.submit(request)
        passes = [stepper.step()]
        while not all(canvas.over.is_set() for canvas in canvases):
            passes.append(stepper.step())
        stepper.free()
    assert all(sum(rows) <= 512 or rows == [604] for rows in passes)
    wide = [rows for rows in itertools.chain(*passes) if rows > 1]
    assert [len(set(wide[first : first + 7])) for first in range(0, 28, 7)] == [7] * 4
    assert [request.passes for request in requests] == [4] * 7


def test_a_wide_step_is_followed_by_as_much_time_for_the_rest(priced):
    runtime, model, stepper = priced()
    canvas = CanvasDecoder(tiny.tokens(396), 4)
    runtime.engine.submit(Request(canvas, canvas, reusable=0))
    assert [stepper.wait(), stepper.step()] == [[400], [400]]  # alone, it waits for nobody
    with model.stream([9], **LONG):
        passes = [stepper.step() for _ in range(60)]
        stepper.free()
    assert [400 in rows for rows in passes].index(True) == 400 // 8


def test_a_request_that_could_never_fit_is_refused_and_blocks_nobody(open_runtime):
    runtime = open_runtime(context=64)
    canvas = CanvasDecoder([9], runtime.backend.page_count * PAGE)
    runtime.engine.submit(Request(canvas, canvas, reusable=0))
    assert Model(runtime).complete([9], max_tokens=2).token_ids
    assert canvas.error.code == "context_length_exceeded"


@pytest.mark.parametrize("seed", range(30))
def test_reused_pages_always_hold_the_right_prefix(seed):
    draw, contents = random.Random(seed), {}
    pool = PagePool(
        12, draw.choice([1, 4, 99]), lambda source, target: contents.update({target: dict(contents[source])})
    )
    stem, live, reused_in_all = [draw.randrange(2) for _ in range(130)], [], 0
    for _ in range(150):
        tokens = stem[: draw.randint(1, 130)] + [draw.randrange(2) for _ in range(draw.randint(1, 40))]
        kind, pages = draw.choice("ab"), []
        reused = pool.reuse(kind, tokens, pages)
        reused_in_all += reused
        if pool.grow(pages, pages_for(len(tokens))):
            for slot in range(reused, len(tokens) - 1):
                contents.setdefault(pages[slot // PAGE], {})[slot % PAGE] = (kind, tokens[: slot + 2])
            pool.remember(kind, tokens[: draw.randint(reused + 1, len(tokens))], pages)
            live.append((kind, tokens, pages))
        else:
            pool.release(pages)
        for kind, tokens, pages in live:
            assert all(contents[pages[s // PAGE]][s % PAGE] == (kind, tokens[: s + 2]) for s in range(len(tokens) - 1))
        for page in pool.shrink():
            contents.pop(page, None)
        while live and draw.random() < 0.6:
            kind, tokens, pages = live.pop(draw.randrange(len(live)))
            pool.remember(kind, tokens, pages)
            pool.release(pages)
    for _, _, pages in live:
        pool.release(pages)
    assert pool.grow([], 12)
    assert reused_in_all > 500


def test_the_prefix_cache_stays_within_its_limit():
    pool = PagePool(1000, 5, lambda source, target: None)
    for first in range(100):
        pages = []
        pool.grow(pages, 3)
        pool.remember("kind", [first] * 3 * PAGE, pages)
        pool.release(pages)
    assert pool.resident <= 5 + 3


def test_a_burst_gives_its_memory_back_but_keeps_the_newest_prefix():
    pool, requests = PagePool(1000, 4, lambda source, target: None), [[] for _ in range(20)]
    for pages in requests:
        pool.grow(pages, 6)
    for first, pages in enumerate(requests):
        pool.remember("kind", [first] * (6 * PAGE + 1), pages)
        pool.release(pages)
    assert (len(pool.shrink()), pool.resident) == (19 * 6, 6)
    assert pool.reuse("kind", [19] * (6 * PAGE + 1), []) == 6 * PAGE


@pytest.mark.parametrize(("used", "emptied"), [(16, 0), (17, 17)])
def test_pages_that_hold_no_prefix_go_back_however_large_the_prefix_cache(used, emptied):
    pool, pages = PagePool(1000, 500, lambda source, target: None), []
    pool.grow(pages, used)
    pool.release(pages)
    assert len(pool.shrink()) == emptied
