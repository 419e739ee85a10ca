"""The page's parsers and its view, on seeded random input."""

import itertools
import random

PIECES = [
    *"*_`#>-|[]()\\\"'\n\n\n  ab😀",
    "**",
    "```",
    "1. ",
    "- ",
    "# ",
    "| - |",
    "](https://a)",
    "/*",
    "\r\n",
    "\ufffc",
]
PROSE = (
    "Plain words run on for long enough to wrap, with **some in bold** and `some in code`. " * 3
    + "\n\n- An item of a list\n- Another item\n\n```python\nfor word in words:\n    print(word)\n```\n\nThe end."
)


def in_page(page, body, argument):
    modules = {"drawPlaces, holdHeight": "view/denoising", "highlight": "lib/highlight", "diff": "lib/diff"}
    imports = "".join(f'const {{{names}}} = await import("./playground/{path}.js");' for names, path in modules.items())
    stage = 'const stage = () => Object.assign(turns.appendChild(document.createElement("div")), {className: "prose"});'
    return page.evaluate(f"async (input) => {{ {imports} {stage} {body} }}", argument)


def test_any_text_is_drawn_alike_however_it_is_cut_marked_or_reached(page):
    draw = random.Random(0)
    texts = [draw.choices(PIECES, k=draw.randrange(40)) for _ in range(300)]
    body = """const [reused, fresh] = [stage(), stage()];
    return input.map((pieces) => {
        const places = pieces.map((text, pass) => ({text, pass, state: pass % 3 ? "settled" : "corrected"}));
        drawPlaces(reused, [...places, {text: "x", state: "drafted"}], {open: true});
        drawPlaces(reused, places, {byPass: true});
        const tinted = reused.textContent;
        drawPlaces(reused, places);
        drawPlaces(fresh, []);
        drawPlaces(fresh, [{text: pieces.join(""), state: "settled"}]);
        return [tinted, fresh.textContent, reused.innerHTML, fresh.innerHTML];
    });"""
    for pieces, (tinted, text, reused, fresh) in zip(texts, in_page(page, body, texts), strict=True):
        assert tinted == text, pieces
        assert sorted(reused) == sorted(fresh), pieces  # attributes may come in another order
        assert text.count("😀") == pieces.count("😀") or "```" in "".join(pieces) or "](" in "".join(pieces), pieces


def test_settled_text_never_moves_while_drafts_change(page):
    draw, words = random.Random(1), PROSE.replace("\n", "\0\n\0").replace(" ", "\0 ").split("\0")
    frames = [
        [{"text": word, "state": "settled", "pass": 1} for word in words[:count]]
        + [{"text": draw.choice(words), "state": draw.choice(["drafted", "masked"])} for _ in range(draw.randrange(9))]
        for count in range(1, len(words) + 1)
    ]
    body = """const element = stage();
    return input.map((places) => {
        drawPlaces(element, places, {open: true, byPass: true});
        const origin = element.getBoundingClientRect();
        return [...element.querySelectorAll(".tint")].filter((span) => /\\w/.test(span.textContent)).map((span) => {
            const box = [...span.getClientRects()].at(-1);
            return [Math.round(box.right - origin.left), Math.round(box.top - origin.top)];
        });
    });"""
    positions = in_page(page, body, frames)
    assert len(positions[-1]) > 50
    for before, after in itertools.pairwise(positions):
        assert after[: len(before)] == before


def test_the_four_states_differ_without_colour(page):
    looks = page.locator("#chat .legend span").evaluate_all(
        "spans => spans.map(getComputedStyle).map(s => [s.borderBottomStyle, s.backgroundImage].join())"
    )
    assert len(set(looks)) == 4


def test_text_past_all_reason_is_still_drawn(page):
    texts = [">" * 5000 + "a", "- " * 3000 + "a", "**a " * 5000, "[" * 20000 + "a", "```js\n" + "'\\" * 20000 + "a"]
    body = """return input.map((text) => {
        const element = stage();
        drawPlaces(element, [{text, state: "settled"}]);
        return element.textContent.includes("a");
    });"""
    assert all(in_page(page, body, texts))


def test_highlighting_covers_each_line_and_a_diff_holds_both_texts(page):
    draw = random.Random(2)
    pairs = [["".join(draw.choices(PIECES, k=draw.randrange(60))) for _ in "ab"] for _ in range(200)]
    body = """return input.map(([a, b], index) => {
        const lines = a.split("\\n"), runs = highlight(lines, ["js", "python", "html", "json", "sql"][index % 5]);
        const covered = runs.map((own, line) => own.map(({from, to}) => lines[line].slice(from, to)).join(""));
        const side = (other) => diff(a, b).filter((line) => line.sign !== other).map((line) => line.text);
        return [covered, side("+"), side("-")].map((lines) => lines.join("\\n"));
    });"""
    assert in_page(page, body, pairs) == [[a, a, b] for a, b in pairs]
    assert [line["sign"] for line in in_page(page, "return diff(...input);", ["a\nb\nc", "x\nb\nd"])] == [*"-+ -+"]
