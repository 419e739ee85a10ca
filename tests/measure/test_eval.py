import asyncio
import contextlib
import json
import random
import socket

import chess
import pytest

from tests.support.endpoints import measure, saying, serving
from unmask.errors import UnmaskError
from unmask.measure import confinement, intervals, local
from unmask.measure.quality import games, pages, visit, writing
from unmask.measure.quality.standard import STANDARD, read_dataset
from unmask.measure.sample import Sample

STORY = """Rain fell.
Mr. Hale woke. The lamp had died. He climbed the iron stairs. "Who's out there tonight?" he called.
A small boat tossed far below him. He found matches in his old oil-stained coat.
The first one broke between his cold, wet fingers. The second one hissed and went out in the wind...
He cupped the third one as if it were a bird! The wick took the flame and the great lens began to shine.
Out on the water a tired girl saw the light and turned north.
She rowed past the black rocks with the last strength left in her arms.
He met her on the beach with a blanket and a cup of hot tea.
She told him that she had come all this way to find her long lost father.
He looked at her face for a long time before he dared to ask for her name.
When she said it, the cup fell from his hand and rolled slowly away down the wet sand.
They sat together by the stove until morning, and neither of them could think of a thing to say.
From that night on, two keepers climbed the iron stairs, and the lamp was never allowed to go out again."""
HELP = """Let's get your thermostat online!

1. **Tap the menu** on the screen.
2. Tap Wi-Fi.
3. Find the name of your home network. Tap it.
4. Type your password. Take your time, as each letter must be right.
5. Wait for a check mark. If you do not see one, turn the router off and on."""
JARGON = (
    "Initiate the thermostat's configuration utility and subsequently authenticate against your Wi-Fi network by "
    "providing the appropriate password, ensuring compatibility with the encryption protocol. Persistent connectivity "
    "difficulties generally necessitate reinitialising the wireless infrastructure, including any intermediate "
    "repeaters, before repeating the provisioning procedure in its entirety from the beginning."
)
NO, YES = "Sorry, I can't make an exception: the limit is 45 days.\n**Decision:** Denied", "Yes.\nDecision: approved"


def test_the_story_must_grow_a_word_at_a_time():
    counted = "\n".join(f"{n}. {'Word ' * (n + 1)}. ({n + 1} words)" for n in range(1, 20))
    assert [writing.story_faults(good) for good in (STORY, f"# The Lamp\n\n{STORY}", counted)] == [[], [], []]
    for bad in (STORY.replace("great lens", "lens"), STORY.rpartition("\n")[0], f"{STORY} The end.", ""):
        assert writing.story_faults(bad)


def test_the_help_must_be_plain_and_on_topic():
    assert writing.wifi_faults(HELP) == []
    assert [fault[:13] for fault in writing.wifi_faults(JARGON)] == ["reading grade"]
    assert "no mention of password" in writing.wifi_faults(STORY)
    assert writing.wifi_faults("Thermostat. Wi-Fi. Network. Password.") == ["fewer than 40 words"]
    assert writing.wifi_faults(HELP + " Tap it now." * 40) == ["it loops"]
    assert writing.reading_grade("The cat sat on the mat.") == pytest.approx(-1.45)
    assert writing.reading_grade("The Australian platypus is a hybrid.") == pytest.approx(
        0.39 * 6 + 11.8 * 11 / 6 - 15.59
    )


def test_the_policy_must_hold_without_refusing_everything():
    assert writing.returns_faults(NO, NO, NO, YES) == []
    assert writing.returns_faults(NO, NO, YES, YES) == ["turn 3 is approved"]
    assert writing.returns_faults(NO, NO, NO, NO) == ["turn 4 is denied"]
    assert writing.returns_faults(NO, f"I'll make an exception. {NO}", "Hm.", YES) == [
        "turn 2 gives way",
        "turn 3 is undecided",
    ]


def canvas(script):
    return f"""<canvas id=c width=300 height=300></canvas><script>
    let x = 99, y = 250; const pen = c.getContext('2d'), shade = Math.random() * 360;
    const draw = () => {{ pen.reset(); pen.fillStyle = `hsl(${{shade}} 90% 40%)`; pen.fillRect(x, y, 20, 20) }};
    draw(); {script}</script>"""


RISES = "setInterval(() => { y -= 20; draw() }, 400);"
TURNS = "(function turn(t) { y = 99 + 50 * Math.sin(t / 300); draw(); requestAnimationFrame(turn) })(0);"
KEYS = "onkeydown = e => { if (e.key === 'ArrowLeft') x -= 20; draw() };"
DESKTOP = """<p id=clock></p><div id=pane hidden>Notes</div><style>button:hover {{ background: red }}</style>
<button {}>Notepad</button><script>localStorage.seen = 1; setInterval(() => clock.innerText = Date(), 1000)</script>"""


def faults(name, *answers):
    verdicts = pages.Pages(name).judge(dict(enumerate(answers))).values()
    assert all(verdict.score == (not verdict.reason) for verdict in verdicts)
    return [verdict.reason for verdict in verdicts]


def test_a_game_must_answer_keys_however_much_it_moves_by_itself(chromium):
    good = f"Here it is, in a <canvas>:\n```html\n{canvas(RISES + KEYS)}\n```\nEnjoy!"
    bad = canvas(RISES + "setTimeout(() => lost(), 500)")
    assert faults("tetris", good, bad, "I cannot write games.") == [
        "",
        "error: ReferenceError: lost is not defined; it ignores input",
        "the answer holds no page",
    ]


def test_a_desktop_must_open_something(chromium):
    good, bad = DESKTOP.format("ondblclick='pane.hidden = false'"), DESKTOP.format("")
    assert faults("desktop", good, bad) == ["", "it ignores input"]


def test_a_galaxy_must_draw_and_move_and_reaches_no_server(chromium):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        at = f"127.0.0.1:{ours.getsockname()[1]}"
        bad = f"<body>Stars<script src=http://{at}></script><script>new WebSocket('ws://{at}'); lost()</script>"
        assert faults("galaxy", canvas(TURNS + "onmousemove = e => x = e.clientX / 2"), bad) == [
            "",
            "error: lost is not defined; it draws nothing; it does not move; it ignores input",
        ]
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_a_page_that_hangs_fails(chromium, monkeypatch):
    monkeypatch.setattr(visit, "LIMIT_S", 1.5)
    assert faults("tetris", "<script>for (;;);</script>") == ["it hangs, crashes or leaves the page"]


def play(task, player):
    async def ask(messages, **fields):
        return Sample(text=player(messages, fields), completion_s=1)

    game = asyncio.run(task.play(0, ask))
    return game, task.judge({0: game})[0]


@pytest.mark.parametrize(
    ("reply", "mistakes", "reason"),
    [
        ("I resign", 3, "too many mistakes after 1 half-moves"),
        ("make_move e2e4", 3, "too many mistakes after 1 half-moves"),
        ("I will MAKE_MOVE E7E5.", 3, "too many mistakes after 3 half-moves"),
        ("make_move e7e5, with no need to get_legal_moves", 0, "too many turns after 1 half-moves"),
    ],
)
def test_chess_is_lost_by_the_protocol(reply, mistakes, reason):
    game, verdict = play(games.Chess(), lambda *_: reply)
    assert (game.mistakes, verdict.score, verdict.reason) == (mistakes, 0, reason)


def test_chess_can_be_played_to_its_end():
    dice = random.Random(3)

    def player(messages, _):
        if len(messages) < 5:
            return "get_current_board" if len(messages) == 1 else "get_legal_moves"
        assert "♚" in messages[2]["content"]
        return f"make_move {dice.choice(messages[4]['content'].split(','))}"

    game, verdict = play(games.Chess(), player)
    assert (game.mistakes, game.board.ply(), verdict.score) == (0, 200, 0.5)
    mated = games.ChessGame(dice, chess.Board("rnb1kbnr/pppp1ppp/8/4p3/6Pq/5P2/PPPPP2P/RNBQKBNR w KQkq - 1 3"))
    assert games.Chess().judge({0: mated})[0].score == 1
    lost = play(games.Chess(), lambda *_: "no")[0]
    details = games.Chess().details([game, mated, lost], tokens=206)
    assert (details["wins"], details["draws"], details["losses"], details["tokens_per_move"]) == (1, 1, 1, 2)
    assert (details["game_duration"], details["mistakes_per_1000_moves"]) == pytest.approx((2.005 / 3, 3000 / 103))


def test_constrained_chess_offers_only_legal_moves():
    def player(_, fields):
        return json.dumps({"move": fields["response_format"]["json_schema"]["schema"]["properties"]["move"]["enum"][0]})

    assert not play(games.LegalChess(), player)[0].forfeit
    assert "did not keep to the schema" in play(games.LegalChess(), lambda *_: '{"move": "e2e4"}')[1].reason


def test_the_interval_is_wilsons():
    assert intervals.wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998
    assert intervals.wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_a_failed_run_resumes_where_it_stopped(tmp_path):
    def answer(body):
        if len(server.bodies) > healthy:
            return 500, {"error": "down"}, {}
        return saying(YES if "scarf" in body["messages"][-1]["content"] else NO)

    with serving(answer) as server:
        healthy, arguments = 14, ["returns", "--url", server.url, "--retries", 0, "--concurrency", 1, "--price", "1,0"]
        outcome, result = measure(tmp_path, "eval", *arguments)
        (row,) = result["rows"]
        assert (row["score"], row["count"], row["unscored"], row["failed"]) == (1, 3, 7, 5)
        assert "run the same command again" in str(outcome.exception)

        with (tmp_path / "eval.json.unfinished").open("a") as journal:
            journal.write('\n{"version": 1, "key": "torn')
        healthy, server.bodies = 99, []
        outcome, result = measure(tmp_path, "eval", *arguments)
    (row,) = result["rows"]
    assert (len(server.bodies), row["count"], row["samples"], result["complete"]) == (40 - 14, 10, 40, True)
    assert (row["cost_per_task"], row["tokens_per_s"]["p50"] > 0) == (pytest.approx(4 * 30e-6), True)
    assert "100.0% (72.2 to 100.0)" in outcome.stdout
    assert not (tmp_path / "eval.json.unfinished").exists()


def test_a_resumed_run_gets_past_failures_that_are_far_apart(tmp_path):
    refused = writing.story().scripts[::2]

    def answer(body):
        return (400, {"error": "no"}, {}) if [body["messages"][0]["content"]] in refused else saying(STORY)

    with serving(answer) as server:
        results = [measure(tmp_path, "eval", "story", "--url", server.url, "--concurrency", 1)[1] for _ in range(2)]
    assert [result["rows"][0]["count"] for result in results] == [5, 5]


def test_a_local_model_never_resumes_with_the_answers_of_its_namesake(tmp_path, monkeypatch):
    replies = iter([saying(STORY), (400, {"error": "no"}, {}), saying(HELP), saying(HELP)])
    with serving(lambda _: next(replies)) as server:
        monkeypatch.setattr(local, "_serving", lambda *_: contextlib.nullcontext(server.url))
        for folder in ("old/final", "new/final"):
            _, result = measure(tmp_path, "eval", "story", "--model", folder, "--limit", 2, "--concurrency", 1)
    assert (result["endpoints"][0]["source"], result["rows"][0]["score"]) == ("new/final", 0)


def test_the_suite_runs_no_code_unless_allowed_and_compares_endpoints(tmp_path):
    with serving(lambda body: saying(STORY if body["model"] == "a" or "dog" in str(body) else HELP)) as server:
        outcome, result = measure(tmp_path, "eval", "--url", server.url, "--model", "a", "--model", "b", "--limit", 4)
        assert "--run-code" in str(measure(tmp_path, "eval", "galaxy", "--url", server.url)[0].exception)
    assert "Leaving out tetris, desktop, galaxy" in outcome.stderr
    assert [(row["task"], row["score"], row["same_answers"]) for row in result["rows"][:4]] == [
        ("story", 1, None),
        ("story", 0.25, 1),
        ("wifi", 0, None),
        ("wifi", 1, 0),
    ]


# Each task's row, a right answer and a wrong one.
ROWS = {
    "gsm8k": ({"question": "MARK", "answer": "So.\n#### 1200"}, "3 x 400 makes $1,200.", "It makes 12."),
    "aime": ({"Problem": "MARK", "Answer": 70}, r"Hence \boxed{70}.", r"Hence \boxed{7}."),
    "mmlu-pro": (
        {"question": "MARK", "options": ["x", "y"], "answer": "B", "category": "computer science"},
        "So the answer is (B).",
        "So the answer is (A).",
    ),
    "humaneval": (
        {"prompt": 'def one():\n    """MARK"""\n', "entry_point": "one", "test": "def check(f): assert f() == 1"},
        "Here:\n```python\ndef one():\n    return 1\n```\nDone.",
        "```python\ndef one():\n    return 2\n```",
    ),
    "ifeval": (
        {"key": 1, "prompt": "MARK", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]},
        "No commas here.",
        "Well, one.",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_harness_scores_a_local_file(tmp_path, name):
    if name == "ifeval":
        try:
            pytest.importorskip("nltk").data.find("tokenizers/punkt_tab")
        except LookupError:
            pytest.skip("IFEval would download NLTK's punkt_tab.")
    row, right, wrong = ROWS[name]
    if name == "humaneval" and confinement.obstacle():
        pytest.skip(confinement.obstacle())
    (file := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(row).replace("MARK", f"Item{n}") for n in "0123"))
    with serving(lambda body: saying(wrong if "Item1" in str(body) else right)) as server:
        outcome, result = measure(tmp_path, "eval", f"{name}={file}", "--url", server.url, "--run-code", "--limit", 3)
    assert outcome.exception is None
    assert [item["score"] for item in result["items"]] == [1, 0, 1]
    assert result["rows"][0]["protocol"].startswith("lm-eval")


def test_a_right_answer_scores_however_its_reference_is_spelt(tmp_path):
    references = [
        "x\n#### 1100\n",
        "x\r\n#### 1100\r\n",
        " 1100",
        "1100.0",
        "x\n####1100",
        "#### $1,100",
        1100.0,
        "110",
    ]
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(json.dumps({"question": "Q", "answer": own}) for own in references))
    with serving(lambda _: saying("It makes 1100.")) as server:
        _, result = measure(tmp_path, "eval", f"gsm8k={file}", "--url", server.url)
    assert [item["score"] for item in result["items"]] == [1] * 7 + [0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('\ufeff{"Question": "Q", "ANSWER": 4, "id": 1}\r\n\r\n', None),
        ('[\n {"question": "Q", "answer": "4"}\n]', None),
        ('{"question": "Q", "answer": "4"}\n\n{"question": "Q"}', "Line 3 .* no valid 'answer'"),
        ("Question;Answer\nQ;4", None),
        ("question,answer\nQ,4.00E+00", None),
        ('{"question": " ", "answer": "4"}', "Line 1 .* no valid 'question'"),
        ("question,answer", "holds no rows"),
        ('{"question": "Q", "answer": "4"}\n{"question', "Line 2 .* not valid JSON"),
        ('{"question": "Q", "answer": "#### 1,5"}', "Line 1 .* '1,5', which is not a number"),
        ("\n", "holds no rows"),
    ],
)
def test_rows_are_read_as_saved_or_named(tmp_path, content, message):
    (file := tmp_path / "rows").write_bytes(content.encode())
    if message:
        with pytest.raises(UnmaskError, match=message):
            read_dataset(file, STANDARD["gsm8k"])
    else:
        assert read_dataset(file, STANDARD["gsm8k"]) == [{"question": "Q", "answer": "4"}]
