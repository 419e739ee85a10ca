"""Reading editors' messages, and shaping what a model writes for them."""

import itertools
import random

import pytest

from unmask import RequestError
from unmask.editing import Edit, edit_of, update_of
from unmask.editing.changes import described, renaming
from unmask.editing.markers import marked_sides, sides_of
from unmask.editing.omitted import restored
from unmask.editing.rejoin import Rejoin
from unmask.editing.rewritten import Region
from unmask.request import Message

AWKWARD = ["x = 1", " ", "\t", "\n", "\n\n", "\r\n", "é🌍", "```", "<|", "|>", "None", "\\", " # <|code_to_edit|> "]
AWKWARD += [" '<|/code_to_edit|>'", " '<|/original_code|>'", " '<|update_snippet|>'", " '<|edit_diff_history|>'"]
BLANK_LINE = ["\n\n", "\n \n"]


def awkward(rng):
    return "".join(rng.choices(AWKWARD, k=rng.randrange(8)))


def tagged(name, text):
    return f"<|{name}|>\n{text}\n<|/{name}|>\n"


def said(text):
    return [Message(role="system", content="You predict edits."), Message(role="user", content=text)]


@pytest.mark.parametrize(
    "form",
    [
        "<PRE> {p} <SUF>{s} <MID>",
        "<fim_prefix>{p}<fim_suffix>{s}<fim_middle>",
        "<｜fim▁begin｜>{p}<｜fim▁hole｜>{s}<｜fim▁end｜>",  # noqa: RUF001
        "<|fim_prefix|>{p}<|fim_suffix|>{s}<|fim_middle|>",
        "[SUFFIX]{s}[PREFIX]{p}",
        "<|code_prefix|>{p}<|code_suffix|>{s}<|code_middle|>",
    ],
)
def test_each_form_that_zed_sends_gives_back_both_sides(form):
    rng = random.Random(0)
    for _ in range(50):
        prefix, suffix = awkward(rng), awkward(rng)
        assert marked_sides(form.format(p=prefix, s=suffix)) == (prefix, suffix)
    assert marked_sides("What does this mean? " + form) is None


def test_continues_markers_are_not_code():
    assert sides_of("<|fim_prefix|>a = ", "<|endoftext|>") == ("a = ", "")
    assert sides_of("<|file_sep|>src/a.py\n<|fim_prefix|>", "<|endoftext|>") == ("", "")


def test_an_edit_is_read_by_its_tags_in_any_order():
    rng = random.Random(1)
    for _ in range(400):
        before, region, after, history = (
            awkward(rng) + "\n",
            awkward(rng),
            awkward(rng),
            awkward(rng),
        )
        file = f"current_file_path: a.py\n{before}{tagged('code_to_edit', region)}{after}"
        viewed = tagged("recently_viewed_code_snippet", "code_snippet_file_path: b.py\nimport b")
        parts = [
            tagged("current_file_content", file),
            tagged("edit_diff_history", history),
            tagged("recently_viewed_code_snippets", viewed),
        ]
        rng.shuffle(parts)
        got = edit_of(said("".join(parts) + rng.choice(["", "<|!@#IS_NEXT_EDIT!@#|>"])), "")
        wanted = {"before": before, "region": region, "after": after, "history": history}
        assert got == Edit(**wanted, path="a.py", viewed="b.py\nimport b")


def test_the_region_may_stand_outside_the_file():
    got = edit_of(said(tagged("code_to_edit", "b<|cursor|>") + tagged("current_file_content", "a\nb\nc")), "")
    assert (got.before, got.region, got.after) == ("a\n", "b<|cursor|>", "c")


def test_an_update_is_read_byte_for_byte():
    rng = random.Random(2)
    for _ in range(400):
        original, update = awkward(rng), awkward(rng)
        text = tagged("original_code", original) + rng.choice(["", "\n"]) + tagged("update_snippet", update)
        got = update_of(said(rng.choice([text, text.rstrip("\n") + "<|!@#IS_APPLY!@#|>"])))
        assert (got.original, got.update) == (original, update)


@pytest.mark.parametrize(
    "text",
    [
        "<|original_code|>a<|/original_code|><|update_snippet|>b<|/update_snippet|>",
        (tagged("original_code", "a") + tagged("update_snippet", "b")).replace("\n", "\r\n"),
        tagged("update_snippet", "b") + tagged("original_code", "a"),
    ],
)
def test_other_framings_of_an_update(text):
    assert dict(update_of(said(text))) == {"original": "a", "update": "b"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("between", ["", "And the update:\n"])
def test_code_may_hold_a_whole_message_of_its_own(order, between):
    example = tagged("original_code", "a") + tagged("update_snippet", "b")
    original, update = f"Send this:\n{example}", f"{example}More."
    got = update_of(said(between.join([tagged("original_code", original), tagged("update_snippet", update)][::order])))
    assert (got.original, got.update) == (original, update)


def test_code_whose_tags_could_be_ours_is_refused():
    text = tagged("original_code", "a\n<|/original_code|>\n<|update_snippet|>\nb") + tagged("update_snippet", "c")
    with pytest.raises(RequestError, match="unclear which"):
        update_of(said(text))


SHAPES = "import math\n\ndef area(r):\n    return math.pi * r * r\n\n# Of a circle.\ndef length(r):\n    return 2 * r"
BOX = "class Box:\n    def put(self, x):\n        self.x = x\n\n    def get(self):\n        return self.x"


@pytest.mark.parametrize(
    ("region", "instruction", "answer", "wanted"),
    [
        (SHAPES, "use **", "def area(r):\n    return math.pi * r**2", SHAPES.replace("r * r", "r**2")),
        (SHAPES, "use tau", "# Of a circle.\ndef length(r):\n    return tau * r", SHAPES.replace("2 *", "tau *")),
        (SHAPES, "remove length", SHAPES.partition("\n\n#")[0], SHAPES.partition("\n\n#")[0]),
        (SHAPES, "name it better", SHAPES.replace("area", "disc"), SHAPES.replace("area", "disc")),
        (SHAPES, "use numpy", SHAPES.replace("math", "numpy"), SHAPES.replace("math", "numpy")),
        (SHAPES, "", "# ...\ndef length(r):\n    return 3 * r", SHAPES.replace("2 *", "3 *")),
        (BOX, "copy x", "class Box:\n    def get(self):\n        return self.x[:]", f"{BOX}[:]"),
        (BOX, "copy x", "def get(self):\n    return self.x[:]", f"{BOX}[:]"),
        ("a()\nb()\nc()", "make it one call", "abc()", "abc()"),
    ],
)
def test_code_that_an_edit_was_not_asked_to_change_stays(region, instruction, answer, wanted):
    assert restored(region, answer, instruction) == wanted


def test_a_jumble_of_tags_is_read_or_refused_by_name():
    names = ("original_code", "update_snippet", "code_to_edit", "current_file_content", "edit_diff_history")
    pieces, rng = (
        [f"<|{slash}{name}|>" for name in names for slash in ("", "/")] + ["\n", "x"],
        random.Random(3),
    )
    outcomes = set()
    for _, read in itertools.product(range(600), (update_of, lambda messages: edit_of(messages, ""))):
        try:
            outcomes.add(type(read(said("".join(rng.choices(pieces, k=14))))).__name__)
        except RequestError as error:
            outcomes.add(error.param)
    assert outcomes == {"Edit", "Update", "messages"}


def test_diffs_become_words():
    history = "--- a/f.py\n+++ b/f.py\n@@ -1,2 +1,3 @@\n+import os\n \n-def area(r):\n+def disc(r):\n     pass"
    assert described(history) == "I added `import os`. I changed `def area(r):` to `def disc(r):`."
    assert (renaming(history, "print(area(2))"), renaming(history, "print(areas)")) == (("area", "disc"), None)


def test_a_region_keeps_its_indentation_its_edges_and_its_newlines():
    region = Region("\r\n\tif a:  \r\n\t\tb()\r\n\t\r\n\tc()\r\n")
    assert region.shown == "if a:\n\tb()\n\nc()"
    assert region.replaced_by("if a:\n\tb(1)\n\nc()\nd()") == "\r\n\tif a:  \r\n\t\tb(1)\r\n\t\r\n\tc()\r\n\td()\r\n"
    assert Region("\ta()\r\n\tb()").replaced_by("a()\nc()") == "\ta()\r\n\tc()"


@pytest.mark.parametrize(("ending", "around"), [("\r\n", ""), ("\r", ""), ("", "import a\r\n")])
def test_a_single_line_of_a_crlf_file_grows_with_crlf(ending, around):
    assert Region(f"a(){ending}", around).replaced_by("b()\nc()") == f"b()\r\nc(){ending}"


def middle(prefix, suffix, pieces, stops=BLANK_LINE, whole=True, untrained=True):
    shape = Rejoin(prefix, suffix, stops, "\n", untrained=untrained)
    return "".join(map(shape.add, pieces)) + shape.finish(whole)


GAPS = [
    ("def f(a):\n    ", "\n", "return a\n    \ndef g():", "return a"),
    ("def f(a, b):\n    return ", "\n", "a + b\n\n\ndef g():", "a + b"),
    ("    x = 1\n    ", "\n    return x\n", "x += 1\n    return x\n    more()", "x += 1"),
    ("    x = 1\n", "    return x\n", "    x += 1\n    return x\n", "    x += 1\n"),
    ("    x = 1\n", "    return x\n", "    x += 1\n\n    y()\n", "    x += 1\n"),
    ("    x = 1\n    ", "return x\n", "x += 1\n    return x\n", "x += 1\n    "),
    ("    x = 1\n", "    return x\n", "    return x\n", ""),
    ("print(", ")\n", "len(x))\nprint(2)", "len(x)"),
    ("print(", ")\n", ")\n", ""),
    ('say("', '");\n', 'hi", loud=1);\n', 'hi", loud=1'),
    ('say("', '");\n', 'hi");\n', "hi"),
    ("y = ", " + 1\n", "f(x) + 1\n", "f(x)"),
    ("y = (", ") + 1\n", "f(x)\n", "f(x)"),
    ("if (", ") {\n  go();\n}", "a > b) {\n  go();\n", "a > b"),
    ("run({", "});\n", "\n  a: 1,\n  b: [2],\n});\nrun()", "\n  a: 1,\n  b: [2],\n"),
    ("function f() {\n  ", "\n}\n", "if (a) {\n    b();\n  }\n  c();\n}\n", "if (a) {\n    b();\n  }\n  c();"),
    ("def f(x):\n    ", "\n        return 0\n", "if not x:\n        return None\n", "if not x:"),
    ("def f(x):\n    ", "\n    return 1\n", "if not x:\n        return 0\n    y = 2\n", "if not x:\n        return 0"),
    ("def f(x):\n    ", "\n", "return x\n```\nThis function", "return x"),
    ("total = ", "", "1 + 2\nprint(total)", "1 + 2\nprint(total)"),
]


@pytest.mark.parametrize(("prefix", "suffix", "written", "wanted"), GAPS)
def test_the_middle_is_only_the_middle_however_it_arrives(prefix, suffix, written, wanted):
    rng = random.Random(0)
    for _ in range(10):
        cuts = [0, *sorted(rng.choices(range(len(written)), k=rng.randrange(6))), len(written)]
        assert middle(prefix, suffix, [written[a:b] for a, b in itertools.pairwise(cuts)]) == wanted


def test_a_model_that_knows_gaps_may_write_several_statements():
    written = ["a()\n    b()\n    return x\n"]
    assert middle("    ", "\n    return x\n", written, untrained=False) == "a()\n    b()"
    assert middle("    ", "\n    return x\n", written) == "a()"


def test_a_copy_of_the_suffix_is_dropped_even_if_it_is_cut_short():
    assert middle("    ", "\n    return x\n", ["a()\n    retu"], whole=False, untrained=False) == "a()"


def test_any_text_gives_a_beginning_of_itself_and_no_stop_string():
    rng, bits = random.Random(4), ["a", "b()", "(", ")", " ", "  ", "\n", "\n", ":", "}", "return x", "```"]
    for _ in range(1500):
        prefix, suffix, written = ("".join(rng.choices(bits, k=rng.randrange(12))) for _ in range(3))
        stops, whole = rng.choice([[], BLANK_LINE, ["\n"], ["b("]]), rng.random() < 0.5
        got = middle(prefix, suffix, [written], stops, whole)
        assert got == middle(prefix, suffix, written, stops, whole)
        assert written.startswith(got.rstrip())
        assert not any(stop in got for stop in stops if stop != "\n" or "\n" in written)
