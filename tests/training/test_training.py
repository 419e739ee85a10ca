import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.nn import functional

import unmask
from tests.support import tiny
from unmask import _core
from unmask.backends.interface import LogitsRequest, Sampling, Segment, block_rows, causal_rows
from unmask.backends.native.denoiser import NativeDenoiser, unit_rows
from unmask.cli import app
from unmask.decoding.speculative.lookup import Lookup
from unmask.loading import converted
from unmask.loading.changes import Changes
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.converted import ConversionRecipe
from unmask.loading.denoiser import FILE_NAME, DenoiserWeights
from unmask.storage import TensorFile, write_tensors
from unmask.training import precision
from unmask.training import student as student_module
from unmask.training.conversion.network import DiffusionStudent
from unmask.training.conversion.noise import Noise
from unmask.training.corpus import Corpus
from unmask.training.damping import dampers
from unmask.training.denoiser.examples import Examples
from unmask.training.denoiser.network import Network, untrained
from unmask.training.denoiser.objective import DenoiserLearner
from unmask.training.optimiser import orthogonalised
from unmask.training.prompts import read_conversations, read_prompts
from unmask.training.questions import Question, Questions
from unmask.training.student import unchanged
from unmask.training.team import Team
from unmask.training.trainer import Trainer, TrainingBudget
from unmask.training.writer import Writer

CPU = torch.device("cpu")
PROMPTS = ["What is 2, 3; 4?", "Écris un poème", "Name a colour"]
CLEAN = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)
DIALOGUES = [["Ça va ?", "Oui, très"], ["A colour?", "Red", "Another?", "Blue"], ["2 + 2?", "Four"]]
CHATS = "".join(
    json.dumps({"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]})
    + "\n"
    for texts in DIALOGUES
)


def random_changes(parent, rank):
    recipe, random = ConversionRecipe(4, rank, 0), np.random.default_rng(0)
    shapes = recipe.shapes(parent.architecture)
    return Changes(recipe, {name: random.normal(0, 0.1, shape).astype("f") for name, shape in shapes.items()}, [])


def kill_at_first_checkpoint(arguments, folder, env=None):
    argv = [sys.executable, "-m", "unmask", *map(str, arguments)]
    with subprocess.Popen(argv, env=os.environ | (env or {})) as first:
        while not list(folder.rglob("checkpoint.safetensors")):
            assert first.poll() is None
            time.sleep(0.02)
        first.kill()


@pytest.fixture
def converted_file(model_folder, tmp_path):
    parent, path = Checkpoint(model_folder), tmp_path / "converted" / converted.FILE_NAME
    random_changes(parent, 3).save(path, parent)
    return path


@pytest.fixture
def written(open_runtime, tmp_path):
    runtime = open_runtime(denoiser="none", context=90)
    prompts = (Question(tiny.tokens(9) + tiny.tokens(5, seed) * 3, Sampling(0.4, seed=seed)) for seed in range(40))
    corpus = Corpus(tmp_path / "text")
    corpus.append(list(Writer(runtime, (0, 1), 256, on_gpu=False).answers(prompts)), prompts_used=40, seconds=1)
    return runtime, Corpus(tmp_path / "text")


def test_written_text_holds_the_states_that_serving_sees(written):
    runtime, corpus = written
    assert len(corpus) > 30
    assert runtime.engine.load().cached_tokens == 40 * 8  # the opening that they share
    for answer in corpus:
        rows = causal_rows(answer.tokens[:-1].tolist(), 0)
        [output] = runtime.backend.run([Segment([9, 8, 7], rows, [], hidden_layers=(0, 1))])
        assert np.array_equal(answer.states, unit_rows(output.states).astype(np.float16))
        assert answer.prompt_length == 24


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-4), (True, 0.12)])
def test_the_served_denoiser_matches_its_training_twin(int8, tolerance, written):
    runtime, corpus = written
    index = max(range(len(corpus)), key=corpus.answer_length)
    answer, weights, offsets = corpus[index], tiny.random_denoiser(runtime.checkpoint), [0, 7, 20, 41]
    text, served = (
        answer.tokens.tolist(),
        NativeDenoiser(weights, runtime.checkpoint, _core.Machine("portable", 1), 4, int8),
    )
    batch = Examples(corpus, served.block, CPU).batch_of([(0, [0]), (index, offsets)])
    batch.states = torch.from_numpy(unit_rows(batch.states.float().numpy()))  # as serving does, after their rounding
    batch.likeliest = torch.arange(tiny.VOCABULARY).expand(*batch.tokens.shape, -1)
    twin = Network(weights, runtime.checkpoint, CPU).predict(batch)[0].detach()[1:]

    for block, anchor in enumerate(answer.prompt_length + offset for offset in offsets):
        lookup, memory = Lookup(text), None
        lookup.advance(anchor + 1)
        suggested, match = lookup.continuation(served.block - 1)
        hidden_state = served.observe([2, 0, 1], 0, answer.states[:anchor].astype(np.float32), text[1 : anchor + 1])
        for slot, state in enumerate(
            served.denoise([2, 0, 1], anchor, hidden_state, [text[anchor], *suggested], match)
        ):
            lookup.advance(anchor + slot + 1)
            guesses = lookup.guesses(lookup.matches)
            memory, [probabilities] = served.refine(state, memory, [text[anchor + slot]], [guesses])
            # A copied token's share of the shortlist is served only if it is among the shortlist's best.
            exact = [
                t for t in probabilities if t not in weights.shortlist or t not in [guess.token for guess in guesses]
            ]
            np.testing.assert_allclose([probabilities[t] for t in exact], twin[block, slot, exact], atol=tolerance)


@pytest.mark.parametrize("blocks", [1, 7, 64])
def test_no_block_comes_twice_until_all_have_come(blocks, written, monkeypatch):
    _, corpus = written
    examples = Examples(corpus, 6, CPU)
    monkeypatch.setattr(examples, "batch_of", lambda chosen: [(index, at) for index, own in chosen for at in own])
    every = [(index, at) for index in range(len(corpus)) for at in range(corpus.answer_length(index) - 1)]
    batches = [examples.batch(number, blocks) for number in range(2 * len(every) // blocks + 1)]
    assert {len(batch) for batch in batches} == {blocks}
    drawn = [block for batch in batches for block in batch]
    assert sorted(drawn[: len(every)]) == sorted(drawn[len(every) : 2 * len(every)]) == every


@pytest.mark.parametrize(
    ("objective", "bfloat16"),
    [("denoiser", False), ("denoiser", True), ("adapters", False), ("adapters", True), ("all weights", False)],
)
def test_training_learns_and_resumes_exactly(objective, bfloat16, written, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: bfloat16)
    monkeypatch.setattr(student_module, "has_bfloat16", lambda _: bfloat16)
    runtime, corpus = written
    parent, path = runtime.checkpoint, tmp_path / "checkpoint"

    def learner():
        if objective != "denoiser":
            return DiffusionStudent(
                unchanged(ConversionRecipe(4, 4 if objective == "adapters" else None, 0), parent), parent, corpus, CPU
            )
        start = untrained(tiny.random_denoiser(parent).recipe, parent, [corpus[0], corpus[1]], corpus.shortlist())
        return DenoiserLearner(start, parent, corpus, CPU, blocks=64)

    def loss(learner):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return np.mean([learner.figures(batch)["loss"].item() for batch in (0, 1)])

    trainer = Trainer(trained := learner(), Team(on_cpu=True), path)
    for _ in range(12):
        trainer.batches %= 2  # a random model's text has little to teach, but it can be learnt by heart
        trainer.step(rate=20 if objective == "all weights" else 3)
    assert loss(trained) < loss(learner()) - 0.2

    trainer.save()
    resumed = Trainer(learner(), Team(on_cpu=True), path)
    for _ in range(2):
        assert resumed.step(1) == pytest.approx(trainer.step(1), rel=1e-4)


@pytest.mark.parametrize("frozen", [False, True])
def test_int8_products_give_the_values_and_gradients_of_float_ones(frozen):
    torch.manual_seed(0)
    x, bias, upstream = torch.randn(3, 7, 200, requires_grad=True), torch.randn(130), torch.randn(3, 7, 130) * 1e-7
    weight, products = torch.randn(130, 200, requires_grad=not frozen), precision.Int8Products(threads=2)

    def outcome():
        y = functional.linear(x, weight, bias)
        return y, *torch.autograd.grad(y, [x] if frozen else [x, weight], upstream)

    for _ in range(2):
        with products:
            fast = outcome()
        errors = [((ours - plain).norm() / plain.norm()).item() for ours, plain in zip(fast, outcome(), strict=True)]
        assert 1e-4 < errors[0] < 0.02
        assert 1e-4 < errors[1] < 0.02
        assert sum(errors[2:]) < 1e-6
        weight.data *= 1 if frozen else -1  # as a step of training would change it


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_state(written, tmp_path):
    runtime, corpus = written
    learner = DenoiserLearner(tiny.random_denoiser(runtime.checkpoint), runtime.checkpoint, corpus, CPU, blocks=8)
    trainer = Trainer(learner, Team(on_cpu=True), path := tmp_path / "checkpoint")
    trainer.train(TrainingBudget(60, steps=2), print)
    good = path.read_bytes()
    learner.weights["norm.weight"].data[0] = np.nan
    with pytest.raises(unmask.UnmaskError, match=r"not finite after step 2; .* last good state"):
        trainer.train(TrainingBudget(60, steps=4), print)
    assert path.read_bytes() == good


@pytest.mark.parametrize(("rank", "family", "tied"), [(3, "Llama", True), (None, "Qwen2", False), (3, "Qwen3", False)])
def test_a_converted_model_is_served_as_trained(rank, family, tied, written, open_runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(student_module, "has_bfloat16", lambda _: False)
    parent = Checkpoint(tiny.write_model(tmp_path / "parent", family, tie_word_embeddings=tied))
    student = DiffusionStudent(random_changes(parent, rank), parent, written[1], CPU)
    student.save(tmp_path / "converted" / converted.FILE_NAME, [])
    sheets = (student.noise.sheet(np.random.default_rng(seed)) for seed in range(100))
    sheet = next(s for s in sheets if s.gapped and s.rows.tokens[-1 - sum(s.gapped)] == tiny.VOCABULARY)
    twin = (student.states(sheet) @ torch.from_numpy(parent.read("head.weight")).T).detach()

    tokens, pages, anchor = sheet.rows.tokens.tolist(), range(20), int(sheet.anchors[-1])
    gapped = len(tokens) - sum(sheet.gapped)
    block, text = range(gapped - 4, gapped), range(len(tokens) - sheet.gapped[-1], len(tokens))
    in_blocks = causal_rows(tokens[:anchor], 0) + block_rows([tokens[row] for row in block], anchor)
    whole = causal_rows([tokens[text[0]]], 0) + block_rows([tokens[row] for row in text[1:]], 1)
    for name in ("native", "torch"):
        backend = open_runtime(tmp_path / "converted", backend=name, weights="float32").backend
        for rows, trained in ((in_blocks, [*range(anchor), *block]), (whole, text)):
            [output] = backend.run([Segment(pages, rows, [LogitsRequest(row) for row in range(len(rows))])])
            best = twin[list(trained)].log_softmax(dim=1).max(dim=1).values
            np.testing.assert_allclose([sample.logprob for sample in output.samples], best, atol=0.03)


def test_noise_has_complementary_masks_wrong_tokens_and_shifted_targets(written):
    corpus, wrong = written[1], 0
    noise = Noise(corpus, corpus.shortlist(), 4, mask := tiny.VOCABULARY, opening=0)
    for seed in range(30):
        sheet = noise.sheet(np.random.default_rng(seed))
        (tokens, positions, targets), blocks = sheet.rows, slice(sheet.clean, sheet.clean + 4 * len(sheet.anchors))
        text = np.append(tokens[: sheet.clean], targets.truth[sheet.clean - 1])
        asked = np.flatnonzero(targets.worth[: blocks.stop])
        assert np.array_equal(targets.truth[asked], text[positions[asked] + 1])

        shown, places = tokens[blocks].reshape(-1, 4), positions[blocks].reshape(-1, 4)
        inside = places < len(text)
        twins = (sheet.anchors == sheet.anchors[0])[:, None]
        assert (twins & (((shown == mask) != (shown[0] == mask)) | ~inside)).all(axis=1)[1:].any()
        wrong += (shown != text[places * inside])[inside & (shown != mask)].sum()
        in_gaps = blocks.stop + np.flatnonzero(targets.worth[blocks.stop :])
        assert (tokens[in_gaps + 1] == mask).all()
    assert wrong > 30


def test_a_users_answer_is_kept_with_what_the_model_would_have_said(open_runtime, tmp_path):
    runtime = open_runtime(denoiser="none")
    (tmp_path / "chats.jsonl").write_text(CHATS, "utf-8")
    questions = Questions(runtime, read_conversations(tmp_path / "chats.jsonl"))
    asked = [questions.for_training(number, 256) for number in range(questions.supply)]
    answers = list(Writer(runtime, (), 128, on_gpu=False).answers(iter(asked)))
    assert len(answers) == 3
    for answer in answers:
        said = runtime.tokenizer.decode(answer.tokens[answer.prompt_length :].tolist(), controls=True)
        assert said in [f"{text}<|im_end|>" for text in ("Oui, très", "Red", "Blue", "Four")]
        logits_requests = [LogitsRequest(row) for row in range(answer.prompt_length - 1, len(answer.tokens) - 1)]
        [output] = runtime.backend.run([Segment(range(20), causal_rows(answer.tokens.tolist(), 0), logits_requests)])
        assert [sample.token for sample in output.samples] == answer.likeliest[:, 0].tolist()


@pytest.mark.parametrize(("name", "file_name"), [("train", FILE_NAME), ("convert", converted.FILE_NAME)])
def test_two_processes_learn_what_one_does(name, file_name, model_folder, tmp_path):
    (tmp_path / "prompts.jsonl").write_text(CLEAN, "utf-8")
    run = ["-m", "unmask", name, model_folder, "--prompts", tmp_path / "prompts.jsonl", "--steps", 4, "--threads", 1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, *address]
    for out, argv in (("one", [*run, "--accumulate", 2]), ("two", [*launcher, *run])):
        argv = [sys.executable, *map(str, argv), "--device", "cpu", "--out", tmp_path / out]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("Saved") == 1
    assert "in each of 2 processes" in done.stderr

    load = DenoiserWeights.load if name == "train" else functools.partial(Changes.load, kind=ConversionRecipe)
    one, two = (load(tmp_path / out / file_name, Checkpoint(model_folder)) for out in ("one", "two"))
    assert one.legs[0]["batches"] == two.legs[0]["batches"] == 8
    starts_at_zero = "output.weight" if name == "train" else "layers.0.q.outward.weight"
    assert np.abs(one.tensors[starts_at_zero]).max() > 1e-4
    for tensor in one.tensors:
        np.testing.assert_allclose(one.tensors[tensor], two.tensors[tensor], atol=1e-6, rtol=1e-3)


def test_conversion_survives_a_kill_and_its_model_runs_without_torch(command, model_folder, tmp_path):
    (tmp_path / "chats.jsonl").write_text(CHATS, "utf-8")
    convert = ["convert", model_folder, "--conversations", tmp_path / "chats.jsonl", "--out", out := tmp_path / "out"]
    convert += ["--minutes", 0.04, "--block", 4, "--threads", 1]
    kill_at_first_checkpoint(convert, out)
    resumed = command(*convert)
    assert "Resuming" in resumed.stderr, resumed.stderr
    assert [path.name for path in out.iterdir()] == [converted.FILE_NAME]

    script = f"""if True:
        import sys, unmask
        model = unmask.load({str(out)!r}, backend="native")
        reply, filled = model.chat("Hi", max_tokens=12, ignore_eos=True), model.fill("a ___ b")
        print(model.decoding, len(reply.token_ids), filled.text[:2], "torch" in sys.modules)"""
    served = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert served.stdout.split() == ["diffusion", "12", "a", "False"], served.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["{parent}", "--out", "{converted}"], "exists; improve it with --from"),
        (["{parent}", "--out", "{parent}"], "would hide"),
        (["{converted}", "--out", "{new}"], "a diffusion model already"),
        (["{parent}", "--out", "{new}", "--from", "{parent}"], "holds no converted"),
        (["{parent}", "--out", "{new}", "--from", "{converted}", "--rank", "2"], "keeps the earlier"),
        (["{parent}", "--out", "{new}", "--conversations", "{parent}/config.json"], "Line 1 of .*config.json"),
    ],
)
def test_convert_refuses_before_it_writes(arguments, complaint, model_folder, converted_file, tmp_path):
    places = {"parent": model_folder, "converted": converted_file.parent, "new": tmp_path / "new"}
    before = converted_file.read_bytes()
    with pytest.raises(unmask.UnmaskError, match=complaint):
        app(["convert", *(argument.format(**places) for argument in arguments)], standalone_mode=False)
    assert converted_file.read_bytes() == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("metadata", "complaint"),
    [
        ({"version": "2"}, "upgrade unmask"),
        ({"format": "other"}, "not a converted model"),
        ({"fingerprint": "0"}, "other weights"),
        ({"recipe": '{"block": 4, "rank": 5, "opening": 0}'}, "damaged"),
        ({"recipe": '{"block": 0, "rank": 3, "opening": 0}'}, "damaged"),
        ({"recipe": "[]"}, "damaged"),
    ],
)
def test_a_converted_file_that_does_not_fit_is_refused(metadata, complaint, converted_file):
    file = TensorFile(converted_file)
    write_tensors(converted_file, [(name, file.read(name)) for name in file], file.metadata | metadata)
    with pytest.raises(unmask.UnmaskError, match=complaint):
        converted.open_checkpoint(converted_file.parent)


def test_a_converted_model_travels_with_its_parents_files_beside_it(model_copy, tmp_path):
    parent = Checkpoint(model_copy)
    random_changes(parent, 3).save(tmp_path / "out" / converted.FILE_NAME, parent)
    before = converted.open_checkpoint(tmp_path / "out").read("layers.1.up.weight")
    moved = model_copy.rename(tmp_path / "moved")
    with pytest.raises(unmask.UnmaskError, match="needs its parent"):
        converted.open_checkpoint(tmp_path / "out")
    shutil.copytree(moved, tmp_path / "out", dirs_exist_ok=True)
    assert np.array_equal(converted.open_checkpoint(tmp_path / "out").read("layers.1.up.weight"), before)


def test_adapters_start_deaf_to_the_loudest_directions_and_a_later_run_starts_where_they_ended(written, tmp_path):
    rows = torch.randn(400, 32, generator=torch.Generator().manual_seed(0)) * torch.tensor([100.0, 30] + [1] * 30)
    matrix = torch.ones(5, 32)
    [damper] = dampers({"a": matrix}, (functional.linear(part, matrix) for part in rows.split(100))).values()
    assert damper.apply(rows).std(dim=0).max() < 1.5
    assert damper.apply(rows)[:, 2:].std() > 0.9

    parent = written[0].checkpoint
    earlier = random_changes(parent, 3)
    DiffusionStudent(earlier, parent, written[1], CPU).save(tmp_path / "again", [])
    for name, tensor in Changes.load(tmp_path / "again", parent, ConversionRecipe).tensors.items():
        np.testing.assert_allclose(tensor, earlier.tensors[name], atol=3e-4)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalising_evens_out_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalised(matrix) - left @ right, 2) < 0.2


def test_the_command_survives_a_kill_is_found_by_serve_and_can_be_continued(command, model_folder, tmp_path):
    env = {"UNMASK_HOME": str(tmp_path)}
    train = ["train", str(model_folder), "--minutes", "0.15", "--backend", "native"]
    kill_at_first_checkpoint(train, tmp_path, env)

    resumed = command(*train, env=env)
    assert "Resuming" in resumed.stderr, resumed.stderr
    assert "Writing" not in resumed.stderr
    assert " left" in resumed.stderr
    assert "Held-out tokens per pass: " in resumed.stdout
    [saved] = [path for path in (tmp_path / "denoisers").rglob("*") if path.is_file()]
    assert (
        f"with the denoiser {saved}" in command("run", "Hi", "--model", model_folder, "--max-tokens", 5, env=env).stderr
    )

    before = saved.read_bytes()
    assert "--overwrite" in command(*train, env=env).stderr
    assert saved.read_bytes() == before

    (tmp_path / "prompts.jsonl").write_text(CLEAN, "utf-8")
    more = ["--prompts", tmp_path / "prompts.jsonl", "--from", saved.parent, "--out", tmp_path / "more"]
    done = command("train", model_folder, "--minutes", 0.03, "--backend", "torch", *more, env=env)
    assert done.returncode == 0, done.stderr
    old, new = (DenoiserWeights.load(path, Checkpoint(model_folder)) for path in (saved, tmp_path / "more" / FILE_NAME))
    assert new.legs[:-1] == old.legs
    assert np.corrcoef(old.tensors["output.weight"].ravel(), new.tensors["output.weight"].ravel())[0, 1] > 0.5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", CLEAN.encode("utf-8-sig")),
        ("a.jsonl", CLEAN.encode("utf-16")),
        ("a.JSONL", ("\n" + CLEAN.replace("\n", " \r\n\r\n")).encode()),
        ("a.jsonl", CLEAN.replace("\n", "\r").replace('"prompt"', '"Prompt"').encode()),
        ("a.jsonl", (CLEAN * 2).encode()),
        ("a.txt", CLEAN.encode()),
        ("a.txt", "\r\n".join(PROMPTS).encode()),
    ],
)
def test_a_prompt_file_as_people_save_it(name, content, tmp_path):
    (tmp_path / "clean.jsonl").write_text(CLEAN, "utf-8")
    (tmp_path / name).write_bytes(content)
    assert read_prompts(tmp_path / name) == read_prompts(tmp_path / "clean.jsonl")
    assert sorted(read_prompts(tmp_path / name)) == sorted(PROMPTS)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "no prompts"),
        (CLEAN.encode() + b"\n{oops", "Line 5 .* not valid JSON"),
        (CLEAN.encode() + b'{"text": "a"}', "Line 4 .* no prompt"),
        (CLEAN.encode() + b"[" * 100_000, "Line 4"),
        (CLEAN.encode("latin-1"), "Line 2 .* not UTF-8"),
        (b'{"prompt": "a"}', "only one"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_prompt_file_names_the_line(content, complaint, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(unmask.UnmaskError, match=complaint):
        read_prompts(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    "content",
    [
        CHATS.encode("utf-8-sig"),
        CHATS.encode("utf-16"),
        ("\n" + CHATS.replace("\n", " \r\n\r\n")).encode(),
        CHATS.replace('"role"', '"Role"').replace('"user"', '"User"').replace('"messages"', '"Messages"').encode(),
        CHATS.replace('{"messages": ', "").replace("]}", "]").encode(),
    ],
    ids=range(5),
)
def test_a_file_of_conversations_as_people_save_it(content, tmp_path):
    (tmp_path / "clean.jsonl").write_text(CHATS, "utf-8")
    (tmp_path / "saved.jsonl").write_bytes(content)
    clean, saved = ([turn[1:] for turn in read_conversations(tmp_path / f"{n}.jsonl")] for n in ("clean", "saved"))
    assert saved == clean
    assert sorted((len(context), answer) for context, answer in clean)[-2:] == [(1, "Red"), (3, "Blue")]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("{oops", "not valid JSON"),
        ('{"prompt": "a"}', "no list of messages"),
        ('{"messages": [{"role": "user", "content": "a"}, {"role": "robot", "content": "b"}]}', "message 2"),
        ('{"messages": [{"role": "user", "content": null}]}', "message 1"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no answer"),
    ],
)
def test_a_bad_conversation_is_named_by_file_and_line(line, complaint, tmp_path):
    (tmp_path / "a.jsonl").write_text(CHATS + "\n" + line, "utf-8")
    with pytest.raises(unmask.UnmaskError, match=f"Line 5 of .*a.jsonl .*{complaint}"):
        read_conversations(tmp_path / "a.jsonl")
