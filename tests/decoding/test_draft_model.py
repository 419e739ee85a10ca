"""A small model drafts for a large one. Whatever it writes, and however it splits text, only the speed changes."""

import itertools
import random
import time

import pytest
import tokenizers

from tests.support import fidelity, golden, tiny
from tests.support.scripted import speak
from unmask.backends.cost import PassCost
from unmask.backends.interface import PAGE
from unmask.decoding.speculative import choose
from unmask.decoding.speculative.draft_model.sequence import DraftSequence
from unmask.errors import UnmaskError
from unmask.families import smollm3
from unmask.model import Model

PIECES = [
    "the",
    "then",
    " river",
    " ran",
    "ning",
    ":\n",
    "\n    ",
    "   ",
    " ",
    "0",
    "42",
    "é",
    "漢字",
    "語",
    "👩‍👩‍👧",
    "🙂",
]
SPELT_CONTROLS = ["<|im_end|>", "<|im_", "<|endoftext|>"]
GREEDY = {"temperature": 0, "max_tokens": 400}


def text_of(seed, count, pieces=PIECES):
    return "".join(random.Random(seed).choices(pieces, k=count))


def write_model(folder, seed, merges, context=2048):
    """With a tokenizer of its own, whose tokens cut across pieces and characters."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    size = tiny.VOCABULARY + merges
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=tiny.CONTROLS, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([text_of(seed, 300)], trainer)
    tiny.write_model(folder, seed=seed, vocab_size=size, max_position_embeddings=context)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("large"), seed=1, merges=20)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("small"), seed=2, merges=45)


@pytest.fixture(autouse=True)
def real_prices(monkeypatch):
    """As for a model twenty times the draft model's size. Two tiny models cost the same, so it would always rest."""
    monkeypatch.setattr(choose, "relative_price", lambda *_: 0.05)
    monkeypatch.setattr(PassCost, "__call__", lambda self, rows, *_: 1 + rows / 100)


def teach(runtime, answer):
    """Has the draft model continue `answer`, from what each row can see in its pages. Returns its passes."""
    model = runtime.engine.drafter.model
    backend, written, passes = model.backend, {}, []
    opening = model.tokenizer.encode_text("assistant\n")
    tokens = model.tokenizer.encode_text(answer)

    def nudged(segment, wanted):
        row = segment.rows[wanted.row]
        slots = [*range(row.kv_len), *(row.kv_len + bit for bit in range(63) if row.tree_mask >> bit & 1)]
        seen = [written[segment.pages[slot // PAGE], slot % PAGE] for slot in slots]
        ending = seen[-6:]
        known = opening + tokens
        for end in range(len(opening), len(known)):
            if known[max(0, end - 6) : end] == ending[-min(end, 6) :]:
                return wanted._replace(bias={known[end]: 40})
        return wanted

    def run(segments):
        passes.append(segments)
        for segment in segments:
            written.update({(segment.pages[row.slot // PAGE], row.slot % PAGE): row.token for row in segment.rows})
            segment.logits_requests = [nudged(segment, wanted) for wanted in segment.logits_requests]
        return type(backend).run(backend, segments)

    def copy_page(source, target):
        written.update({(target, slot): written.get((source, slot)) for slot in range(PAGE)})
        type(backend).copy_page(backend, source, target)

    def keep(pages, slots, start):
        for source, target in zip(slots, itertools.count(start)):
            written[pages[target // PAGE], target % PAGE] = written[pages[source // PAGE], source % PAGE]
        type(backend).keep(backend, pages, slots, start)

    backend.run, backend.copy_page, backend.keep = run, copy_page, keep
    return passes


@pytest.mark.parametrize("seed", range(12))
def test_text_that_the_tokenizers_split_differently_changes_only_the_speed(seed, large, small, open_runtime):
    runtime = open_runtime(large, draft_model=small, threads=1)
    answer = text_of(seed, 40)
    question = text_of(-seed, 20, PIECES + SPELT_CONTROLS)
    speak(runtime, answer)
    teach(runtime, answer if seed % 3 else text_of(seed, 40, PIECES + SPELT_CONTROLS))
    settings = GREEDY | {"temperature": seed % 2, "seed": seed}
    plain = Model(runtime).chat(question, decoding="plain", **settings)
    verified = Model(runtime).chat(question, **settings)
    assert verified.token_ids == plain.token_ids
    assert verified.text == answer
    if seed % 3:
        assert verified.timings.forward_passes < 0.6 * plain.timings.forward_passes


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_random_tokens_with_half_characters_are_left_as_they_are(backend, large, small, open_runtime):
    model = Model(open_runtime(large, draft_model=small, backend=backend, threads=1))
    settings = {"max_tokens": 120, "temperature": 1.5, "ignore_eos": True, "seed": 3}
    plain = model.chat("?", decoding="plain", **settings)
    assert "\ufffd" in plain.text
    assert model.chat("?", **settings).token_ids == plain.token_ids


@pytest.mark.parametrize("chained", [False, True])
def test_verified_equals_plain_in_tokens_and_logit_bits(chained, large, small, open_runtime, tmp_path):
    denoiser = tiny.write_denoiser(tmp_path, small) if chained else None
    runtime = open_runtime(large, draft_model=small, denoiser=denoiser, threads=1)
    prompts = [runtime.tokenizer.encode(text_of(count, count)) for count in (2, 30)]
    assert fidelity.exactness(runtime, prompts, max_tokens=40) == {"answers": 16, "identical": 16}
    assert runtime.describe()[1].endswith("and its denoiser") == chained


def test_it_drafts_under_a_grammar_and_beside_a_prediction(large, small, open_runtime):
    runtime = open_runtime(large, draft_model=small, threads=1)
    answer = '{"name": "the river ran on and on", "more": "then 42 of them, running"}'
    speak(runtime, answer)
    teach(runtime, answer)
    for more in ({"response_format": {"type": "json_object"}}, {"prediction": {"type": "content", "content": "{"}}):
        reply = Model(runtime).chat("?", **GREEDY, **more)
        assert reply.text == answer
        assert reply.tokens_per_pass > 3


def test_requests_share_its_passes(large, small, open_runtime):
    runtime = open_runtime(large, draft_model=small, threads=1)
    answer = text_of(0, 200)
    speak(runtime, answer)
    passes = teach(runtime, answer)
    streams = [Model(runtime).stream([{"role": "user", "content": digit}], **GREEDY) for digit in "123"]
    assert len({stream.reply().text for stream in streams}) == 1
    assert max(map(len, passes)) == 3


def test_it_reads_a_prompt_after_the_first_token_and_only_once(large, small, open_runtime):
    runtime = open_runtime(large, draft_model=small, threads=1)
    answer, question = text_of(0, 20), text_of(1, 200)
    speak(runtime, answer)
    passes = teach(runtime, answer)

    def rows_for(**settings):
        passes.clear()
        Model(runtime).chat(question, **GREEDY | settings)
        return sum(len(segment.rows) for segments in passes for segment in segments)

    assert rows_for(max_tokens=1) == 0
    length = len(runtime.engine.drafter.model.tokenizer.encode(question))
    first = rows_for()
    assert first > length
    assert rows_for() < first - length + 3 * PAGE


def test_past_its_own_context_it_keeps_a_window(large, open_runtime, tmp_path):
    runtime = open_runtime(large, draft_model=write_model(tmp_path, seed=2, merges=45, context=256), threads=1)
    answer = text_of(0, 150)
    speak(runtime, answer)
    passes = teach(runtime, answer)
    reply = Model(runtime).chat(text_of(1, 300), temperature=0)
    assert reply.text == answer
    assert reply.tokens_per_pass > 2
    assert max(row.position for segments in passes for row in segments[0].rows) < 256


def test_it_rests_while_its_drafts_fail(large, small, open_runtime):
    runtime = open_runtime(large, draft_model=small, threads=1)
    speak(runtime, "".join(random.Random(0).choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=300)))
    passes = teach(runtime, "")
    reply = Model(runtime).chat("?", **GREEDY)
    assert 0 < len(passes) < reply.timings.forward_passes / 2


def test_a_hang_up_frees_its_pages(large, small, open_runtime):
    runtime = open_runtime(large, draft_model=small, threads=1)
    model = runtime.engine.drafter.model
    speak(runtime, text_of(0, 600))
    passes = teach(runtime, text_of(0, 600))
    with Model(runtime).stream([{"role": "user", "content": "?"}], temperature=0) as stream:
        next(chunk for chunk in stream if passes)
    while runtime.engine.load().running:
        time.sleep(0.01)
    runtime.close()
    assert passes
    assert model.pool.available == model.backend.page_count


@pytest.fixture
def flagship(tmp_path, monkeypatch):
    """A tiny model of the flagship's family, which has a default draft model."""
    monkeypatch.setattr(smollm3, "_MIN_DRAFTED_WEIGHTS", 0)
    return tiny.write_model(tmp_path / "flagship", "SmolLM3", pad_token_id=0)


def test_a_familys_draft_model_is_used_unless_the_user_says_otherwise(flagship, small, open_runtime, monkeypatch):
    monkeypatch.setattr(smollm3, "_DRAFT_MODEL", str(small))
    assert "with the draft model" in open_runtime(flagship).describe()[1]
    for option in ("draft_model", "denoiser"):
        assert open_runtime(flagship, **{option: "none"}).describe()[1].endswith("guessing from the text so far")


def test_a_missing_default_draft_model_is_reported_and_a_named_one_is_an_error(flagship, open_runtime, monkeypatch):
    monkeypatch.setattr(smollm3, "_DRAFT_MODEL", "nobody/nothing")
    runtime = open_runtime(flagship)
    assert "without the draft model" in runtime.describe()[2]
    assert len(Model(runtime).complete("Hi", max_tokens=3, ignore_eos=True).token_ids) == 3
    with pytest.raises(UnmaskError, match="nobody/nothing"):
        open_runtime(flagship, draft_model="nobody/nothing")


def test_a_diffusion_model_neither_drafts_nor_is_drafted_for(large, open_runtime):
    with pytest.raises(UnmaskError, match="must be an ordinary one"):
        open_runtime(large, draft_model=golden.FOLDER / "llada")
    with pytest.raises(UnmaskError, match="takes no draft model"):
        open_runtime(golden.FOLDER / "llada", draft_model=large)


def test_keys_kept_from_a_search_draft_as_those_read_again(large, small, open_runtime, monkeypatch):
    runtime = open_runtime(large, draft_model=small)
    answer = text_of(3, 60)
    speak(runtime, answer)
    teach(runtime, answer)
    backend = runtime.engine.drafter.model.backend
    run = backend.run

    def passes():
        seen = []
        monkeypatch.setattr(backend, "run", lambda segments: seen.append((segments[0], *run(segments))) or seen[-1][1:])
        Model(runtime).chat("Go on.", cache_prompt=False, **GREEDY)
        return sum(len(segment.rows) for segment, _ in seen), seen

    kept_rows, kept = passes()
    monkeypatch.setattr(DraftSequence, "keep", lambda *_: None)
    read_rows, read = passes()
    assert kept_rows < read_rows
    assert [output.samples for _, output in kept] == [output.samples for _, output in read]
