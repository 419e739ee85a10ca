"""The program behind apply."""

import contextlib
import cProfile
import pstats
import random
import threading
from collections import Counter

import pytest

from tests.support import merge_cases
from tests.support.random_edits import random_edit, vaguely_abridged
from unmask.cancellation import Cancelled, run_cancellable
from unmask.editing.merging import UnclearUpdateError, merge
from unmask.editing.merging.source import SourceFile

M = "// ... existing code ..."
FILE = """import os

LIMIT = 10


def read(path):
    with open(path) as file:
        return file.read()


def size(path):
    text = read(path)
    count = len(text)
    return min(count, LIMIT)


def main():
    print(size(os.environ["FILE"]))
"""


CLIENT = next(case.original for case in merge_cases.faults() if case.name == "md-fenced-snippet")


def merged(file, *update):
    return merge(file, "\n".join(update)).text


def refusal(file, *update):
    with pytest.raises(UnclearUpdateError) as raised:
        merged(file, *update)
    return str(raised.value)


def between(text, start, stop):
    return text[text.index(start) : text.index(stop)]


@pytest.mark.parametrize("case", merge_cases.cases() + merge_cases.faults(), ids=lambda case: case.name)
def test_a_merge_is_right_or_refused(case):
    if case.may_be_refused:
        assert "Add " in refusal(case.original, case.update)
    else:
        assert merged(case.original, case.update) == case.expected


@pytest.mark.parametrize("case", merge_cases.cases("latest"), ids=lambda case: case.name)
def test_none_of_the_benchmarks_merges_is_wrong(case):
    with contextlib.suppress(UnclearUpdateError):
        assert merged(case.original, case.update) == case.expected


@pytest.mark.parametrize("name", [name for name, text in merge_cases.originals().items() if text.count("\n") > 100])
def test_random_edits_with_context_on_both_sides_are_never_wrong(name):
    outcomes = Counter()
    for seed in range(40):
        if case := random_edit(name, merge_cases.originals()[name], random.Random(seed)):
            try:
                outcomes[merged(case.original, case.update) == case.expected] += 1
            except UnclearUpdateError:  # many such edits break the syntax
                continue
    assert (outcomes[False], outcomes[True] > 5) == (0, True)


@pytest.mark.parametrize("name", [name for name in merge_cases.originals() if not name.endswith(("html", "json"))])
def test_a_comment_in_any_words_loses_no_code_unless_the_model_is_asked(name):
    original = merge_cases.originals()[name]
    for seed in range(8):
        with contextlib.suppress(UnclearUpdateError):
            result = merge(original, vaguely_abridged(name, original, random.Random(seed)))
            assert result.doubts or Counter(original.split()) <= Counter(result.text.split())


@pytest.mark.parametrize(
    ("language", "text", "broken"),
    [
        ("Python", "def f():\n    a()\n    b()\n    c()\n", "      d()"),
        ("JavaScript", "function f() {\n  a();\n  b();\n  c();\n}\n", "  if (d) {"),
        ("TSX", "function f(x: number) {\n  a();\n  b(<p />);\n  c();\n}\n", "  d(;"),
        ("TypeScript", "function f() {\n  a();\n  b(<number>x);\n  c();\n}\n", "  d(;"),
        ("Go", "func f() {\n\ta()\n\tb()\n\tc()\n}\n", "\tif d {"),
        ("Rust", "fn f() {\n    a();\n    b();\n    c();\n}\n", "    let = ;"),
        ("Java", "class A {\n  int a;\n  List<B> b;\n  public int c;\n}\n", "  Here is the change:"),
        ("C", "int f(char **v) {\n  a();\n  b(v->w);\n  c();\n}\n", "  d(;"),
        ("C++", "template <class T> T f() {\n  a();\n  std::b();\n  c();\n}\n", "  d(;"),
        ("CSS", ".p {\n  top: 0;\n  left: 1px;\n  color: red;\n}\n", "  right: (;"),
        ("JSON", '{\n  "a": 1,\n  "b": 2,\n  "c": 3\n}\n', '  "b": 4'),
        ("YAML", "top:\n  a-a: 1\n  b: x y\n  c: 3\n", "  b: [2"),
        ("HTML", "<script>\n  a();\n  b();\n  c();\n</script>\n", "  b(;"),
    ],
)
def test_a_file_that_parsed_before_parses_after(language, text, broken):
    rows = text.splitlines()
    assert SourceFile(text.splitlines(keepends=True)).language == language
    assert f"no longer be valid {language}" in refusal(text, M, rows[1], broken, rows[3], M)


@pytest.mark.parametrize("file", ["numpy\nflask\nrich\n", "A=1\nB=two\nC=3\n", "[tool]\na = 1\nb = 2\n"])
def test_other_text_merges_by_lines(file):
    first, second, third = file.splitlines()
    new = "my-url = http://x/1.2.3 y"
    assert merged(file, M, second, new, third) == f"{first}\n{second}\n{new}\n{third}\n"


@pytest.mark.parametrize(
    "wording",
    [
        "other methods unchanged",
        "same as before",
        "(the getters)",
        "get_user, get_order and so on",
        "no changes here",
        "keep these",
        "snip",
        "[API methods]",
        "the four request methods",
        "los demás métodos",
        "其他方法保持不变",
    ],
)
@pytest.mark.parametrize("blank", [[""], []])
def test_a_new_comment_where_code_is_missing_means_that_code(wording, blank):
    update = ["        self.token = token.strip()", "        self.session = requests.Session()", ""]
    update += [f"    # {wording}", *blank, "    def close(self):"]
    assert merged(CLIENT, M, "    def __init__(self, token):", *update, M) == CLIENT.replace(
        "= token", "= token.strip()"
    )


def test_a_comment_that_could_be_either_is_left_in_doubt():
    update = [M, "    text = read(path)", "    # count the characters", "    return min(count, LIMIT)", M]
    result = merge(FILE, "\n".join(update))
    assert (result.text, [doubt.comment for doubt in result.doubts]) == (FILE, ["# count the characters"])


@pytest.mark.parametrize(
    "comment", ["# get_legacy_report removed", "# Removed get_legacy_report(), use get_invoice instead", "# (deleted)"]
)
def test_a_comment_that_says_removed_deletes(comment):
    gone = between(CLIENT, "    def get_legacy_report", "    def get_invoice")
    above = between(CLIENT, "    def get_order", "    def get_legacy_report")
    wanted = CLIENT.replace(gone, "")
    assert merged(CLIENT, M, f"{above}    {comment}", "", "    def get_invoice(self, invoice_id):", M) == wanted
    if "legacy" in comment:
        assert merged(CLIENT, M, f"    {comment}", "", M) == wanted
    else:
        assert "which lines to delete" in refusal(CLIENT, M, f"    {comment}", "", M)


def test_removing_a_call_does_not_remove_the_function():
    assert "which lines to delete" in refusal(FILE, M, "# removed the call to read", "", M)


def test_methods_stay_that_a_class_is_shown_without():
    got = merged(
        CLIENT, "class Client:", "    def close(self):", "        self.session.close()", "        log.info('bye')"
    )
    assert got == CLIENT.replace("session.close()\n", "session.close()\n        log.info('bye')\n")
    file = "class A {\n  a() {\n    x();\n  }\n\n  b() {\n    y();\n  }\n\n  c() {\n    z();\n  }\n}\n"
    assert merged(file, "class A {", "  b() {", "    y(1);", "  }", "}") == file.replace("y()", "y(1)")


def test_the_way_to_a_change_deletes_nothing():
    file = "class A {\n  a() {\n    x();\n  }\n\n  b() {\n    y();\n    u();\n    v();\n    w();\n    t();\n  }\n"
    file += "\n  c() {\n    z();\n  }\n}\n"
    update = [
        "class A {",
        "  b() {",
        "    " + M,
        "    u();",
        "    n();",
        "    v();",
        "    " + M,
        "    t();",
        "  }",
        "}",
    ]
    assert merged(file, *update) == file.replace("u();\n", "u();\n    n();\n")
    last = ["  c() {", "    z();", "  }"]
    assert "leaves out lines 2" in refusal(file, "class A {", *last, "", "  d() {", "    q();", "  }", "}")


def test_a_constant_above_an_edited_function_is_not_deleted_on_a_guess():
    update = ["import sys", "import os", "", "def read(path):", "    return Path(path).read_text()", M]
    assert "leaves out line 3" in refusal(FILE, *update)


def test_an_import_that_is_still_used_is_not_deleted_on_a_guess():
    file = f"import re\n{FILE}"
    assert "which line 19 (`print(" in refusal(file, "import re", "import sys", "", "LIMIT = 10", M)
    assert merged(file, "import re", "# os import removed", "", "LIMIT = 10", M) == file.replace("import os\n", "")


def test_a_comment_beside_a_revised_line_stands_for_the_missing_ones():
    result = merge(
        FILE, f"{M}\ndef size(path):\n    # load it\n    count = len(text) + 1\n    return min(count, LIMIT)"
    )
    assert (result.text, len(result.doubts)) == (FILE.replace("len(text)", "len(text) + 1"), 1)


def test_a_new_class_with_the_next_ones_body_may_be_a_renaming():
    file = "@data\nclass A:\n    a: int\n\n@data\nclass B:\n    a: int\n\n@data\nclass C:\n    c: int\n"
    update = [M, "class A:", "    a: int", "", "@data(1)", "class D:", "    a: int", "", "@data", M]
    assert "may replace lines 6 to 7" in refusal(file, *update)


def test_keys_that_an_excerpt_leaves_out_are_not_deleted_on_a_guess():
    file = '{\n  "name": "shop",\n  "version": "1",\n  "scripts": {\n    "test": "jest"\n  }\n}\n'
    assert "leaves out line" in refusal(file, "{", '  "scripts": {', '    "test": "vitest"', "  }", "}")


def test_a_block_may_wrap_the_lines_that_a_marker_stands_for():
    file = "function f() {\n  a();\n  b(`x\n y`);\n}\n\nf();\n"
    got = merged(file, "function f() {", "  try {", "    " + M, "  } catch {", "    c();", "  }", "}", M)
    assert got == "function f() {\n  try {\n    a();\n    b(`x\n y`);\n  } catch {\n    c();\n  }\n}\n\nf();\n"


def test_an_edit_to_trailing_spaces_is_an_edit():
    spaced = FILE.replace("len(text)", "len(text)  ")
    update = [M, "    text = read(path)", "    count = len(text)", "    return min(count, LIMIT)", M]
    assert merged(spaced, *update) == FILE
    assert merged(FILE, *(row.replace("len(text)", "len(text)  ") for row in update)) == spaced


def test_fences_and_the_prose_around_them_are_not_code():
    update = ["Here is the change:", "```python", "# app.py", M, "LIMIT = 20", M, "```", "That raises the limit."]
    assert merged(FILE, *update) == FILE.replace("= 10", "= 20")


@pytest.mark.parametrize(
    ("update", "words"),
    [
        ([M, "VERBOSE = True", M], "nothing says where `VERBOSE = True` goes"),
        (["I have raised the limit for you."], "nothing says where"),
        ([M, "I have raised the limit for you."], "no longer be valid Python"),
        (["@@ -3 +3 @@", "-LIMIT = 10", "+LIMIT = 20"], "like a patch"),
        ([M, "    count = len(text)", "    return min(count, ..., 0)", "", "", "def main():", M], "abridged"),
        ([M, "    count = len(text)  # remove this line", "    return min(count, LIMIT)", M], "which lines to delete"),
        ([M, "    count = len(text)", "    text = read(path)", M], "line 1"),
    ],
)
def test_a_refusal_says_what_is_unclear(update, words):
    assert words in refusal(FILE, *update)


def test_a_hang_up_drops_the_work():
    hung_up = threading.Event()
    hung_up.set()
    with pytest.raises(Cancelled):
        run_cancellable(lambda: merge(FILE, "LIMIT = 20"), hung_up)


@pytest.mark.parametrize(
    "marker",
    [
        M,
        "# ... existing code ...",
        "  /* ... existing code ... */",
        "{/* ...existing code... */}",
        "<!-- … existing markup … -->",
        "-- ... EXISTING CODE ...",
        ";; ... existing code ...",
        "% ... existing code ...",
        "(* ... existing code ... *)",
        "' ... existing code ...",
        "REM ... existing code ...",
        "\t# ...",
        "...",
        "... existing code ...",
        "# ... imports and helpers ...",
        "// ... rest of the file is unchanged",
        "# (rest of the code remains the same)",
        "// existing methods...",
    ],
)
def test_a_marker_may_be_any_kind_of_comment(marker):
    got = merged(FILE, marker, "    text = read(path)", "    text = text.strip()", "    count = len(text)", marker)
    assert got == FILE.replace("    count =", "    text = text.strip()\n    count =")


@pytest.mark.parametrize("line", ["[*others]", '"... other things"', "# Keep the existing value.", "wait()  # ..."])
def test_code_that_resembles_a_marker_is_code(line):
    assert merged(FILE, M, "import os", line, "", "LIMIT = 10", M) == FILE.replace("os\n", f"os\n{line}\n", 1)


def test_dots_are_the_body_of_a_new_stub_but_stand_for_that_of_an_old_function():
    assert merged(FILE, M, "", "", "def close():", "    ...") == FILE + "\n\ndef close():\n    ...\n"
    assert merged(FILE, M, "def size(path: str):", "    ...") == FILE.replace("size(path):", "size(path: str):")


def test_a_marker_inside_a_line_keeps_the_body():
    file = "function a() {\n  one();\n  two();\n}\n"
    assert merged(file, "async function a() { /* ... existing code ... */ }") == f"async {file}"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("ended", [True, False])
@pytest.mark.parametrize("update_newline", ["\n", "\r\n"])
def test_a_file_keeps_the_way_it_was_saved(newline, bom, ended, update_newline):
    def saved(text):
        text = text.replace("    ", "\t").replace("read(path)\n", "read(path)  \n").replace("\n\n\n", "\n\t\n\n")
        return bom + text.replace("\n", newline).removesuffix("" if ended else newline)

    update = [M, "    text = read(path)", "    count = len(text.split())", "    return min(count, LIMIT)", "", ""]
    update += ["def main():", '    print(size(os.environ["FILE"]))', "    return 0"]
    wanted = FILE.replace("len(text)", "len(text.split())") + "    return 0\n"
    assert merged(saved(FILE), update_newline.join(update)) == saved(wanted)


def test_an_update_without_markers_deletes_no_function():
    update = ["def read(path):", "    return Path(path).read_text()", "", "", "def main():", "    return 0"]
    got = merged(FILE, *update)
    assert got.startswith("import os\n\nLIMIT = 10\n\n\ndef read(path):\n    return Path(path).read_text()\n\n\n")
    assert FILE[FILE.index("def size") : FILE.index("def main")] in got


def test_a_whole_file_replaces_the_file_but_one_cut_short_is_refused():
    changed = FILE.replace("LIMIT = 10\n\n\n", "\n").replace("min(count, LIMIT)", "count")
    assert merged(FILE, changed) == changed
    assert "leaves out lines 17 to 18" in refusal(FILE, FILE[: FILE.index("\n\ndef main")])


def test_changes_may_come_in_any_order():
    got = merged(FILE, M, "def main():", "    setup()", "    " + M, "LIMIT = 99", M)
    assert got == FILE.replace("= 10", "= 99").replace("main():\n", "main():\n    setup()\n")


@pytest.mark.parametrize(("file", "update", "wanted"), [(FILE, "", FILE), (FILE, M, FILE), ("", f"{M}\nx\n", "x\n")])
def test_an_empty_side(file, update, wanted):
    assert merged(file, update) == wanted


def program(functions):
    """Much alike, so that only a few lines tell one place from another."""
    body = "def f{0}(x):\n    if x is None:\n        return None\n    y = step(x, {0})\n    log(y)\n    return y\n\n"
    return "".join(map(body.format, range(functions))).splitlines(keepends=True)


def changed(rows, places, rng):
    """An update with a change after each of these rows, and the file that it should give."""
    update, wanted = [M + "\n"], list(rows)
    for at in places:
        new = rng.choice([[], [rows[at + 1], f"    check(y, {at})\n"], [f"    report(y, level={at})\n"]])
        update += [*rows[at - rng.randrange(4) : at + 1], *new, rows[at + 2], M + "\n"]
        wanted[at + 1] = "".join(new)
    return "".join(update), "".join(wanted)


@pytest.mark.parametrize("seed", range(30))
def test_random_changes_with_context_come_out_exactly(seed):
    rng, rows = random.Random(seed), program(40)
    update, wanted = changed(rows, sorted(rng.sample(range(3, len(rows), 7), rng.randint(1, 12))), rng)
    assert merged("".join(rows), update) == wanted


@pytest.mark.parametrize("seed", range(8))
def test_whatever_the_update_its_lines_are_kept_and_none_is_invented(seed):
    rng = random.Random(seed)
    original = list(merge_cases.originals().values())[seed].splitlines()
    for _ in range(60):
        file = rng.sample(original, rng.randrange(6)) if rng.random() < 0.3 else original
        update = []
        for _ in range(rng.randrange(7)):
            at = rng.randrange(len(original))
            piece = original[at : at + rng.randrange(6)]
            update += rng.choice([piece, piece, [row + " x" for row in piece], [M], ["  " + M], [""], ["}"]])
        try:
            result = merged("\n".join(file), *update)
        except UnclearUpdateError:
            continue
        had, given, got = (Counter(filter(None, map(str.strip, rows))) for rows in (file, update, result.splitlines()))
        code = Counter({line: count for line, count in given.items() if not line.startswith(("//", "#"))})
        assert code.keys() <= got.keys()
        assert got <= had + given


@pytest.mark.parametrize("shape", ["many hunks", "one hunk", "whole file", "all alike", "no context"])
def test_work_grows_with_the_file_and_no_faster(shape):
    def steps(functions):
        rows = program(functions)
        file, update = {
            "many hunks": (rows, changed(rows, range(3, len(rows), 14), random.Random(0))[0]),
            "one hunk": (rows, changed(rows, [len(rows) - 4], random.Random(0))[0]),
            "whole file": (rows, "".join(rows).replace("log(", "note(")),
            "all alike": (["x = 0\n"] * len(rows), "x = 0\nx = 0\ny = 1\n" * functions),
            "no context": (rows, "".join(f"{M}\n    y = step(x, {at}, z)\n" for at in range(functions))),
        }[shape]
        with cProfile.Profile() as profile, contextlib.suppress(UnclearUpdateError):
            merge("".join(file), update)
        return pstats.Stats(profile).total_calls

    assert steps(150) < 4 * steps(50)
