// The diffusion view. The settled prefix is laid out as finished Markdown and the open places trail it, so a
// changing draft moves nothing that has settled.

import { h, patch } from "../lib/dom.js";
import { OPEN_END, parse } from "../lib/markdown.js";
import { isSettled, settledPrefix, textOf } from "../lib/recording.js";
import { prose } from "./prose.js";

const TINTS = 6;
// The engine may share this machine's cores, so the fewer there are, the less often the page paints.
const PAINT_EVERY_MS = Math.max(30, 250 / Math.max(navigator.hardwareConcurrency, 2));

/** One place, or a part of it. With `byPass` it shows which pass settled it; otherwise, its state. */
export function token(place, text, byPass) {
  if (byPass && isSettled(place)) {
    const sure = typeof place.confidence === "number" ? `, ${Math.round(100 * place.confidence)}% sure` : "";
    const { pass } = place;
    return h("span", { class: `tint tint-${pass % TINTS}`, "data-pass": pass, title: `Pass ${pass}${sure}` }, text);
  }
  return h("span", { class: place.state }, text);
}

/** The last index at which `starts` is at most `offset`. */
function indexAt(starts, offset) {
  let low = 0, high = starts.length - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (starts[middle] <= offset) low = middle;
    else high = middle - 1;
  }
  return low;
}

/**
 * Draws `places` into `element`.
 * open: more is to come, so show states and the draft. byPass: colour by pass. language: all of it is code.
 */
export function drawPlaces(element, places, { open = false, byPass = false, language } = {}) {
  const settled = settledPrefix(places), source = textOf(settled);
  // A draft's line breaks are shown, not made: they come and go.
  const trail = places.slice(settled.length).map((place) => token(place, place.text.replaceAll("\n", "↵"), byPass));
  const starts = [0];
  for (const place of settled) starts.push(starts.at(-1) + place.text.length);

  function paint({ text, at }) {
    const end = Math.min(at + text.length, source.length), nodes = [];
    let plain = at;
    for (let index = indexAt(starts, at); starts[index] < end; index++) {
      if (!byPass && !(open && settled[index].state === "corrected")) continue;
      const space = byPass ? 0 : Math.max(settled[index].text.search(/\S/), 0); // is no part of a corrected word
      const from = Math.max(at, starts[index] + space), to = Math.min(end, starts[index + 1]);
      if (from >= to) continue;
      nodes.push(source.slice(plain, from), token(settled[index], source.slice(from, to), byPass));
      plain = to;
    }
    nodes.push(source.slice(plain, end));
    if (text && at + text.length > source.length) nodes.push(h("span", { class: "trail" }, trail));
    return nodes;
  }

  patch(element, prose(parse(open ? source + OPEN_END : source, language), paint));
}

/** Wraps `draw` so that any number of calls make one, soon, and never more than one in PAINT_EVERY_MS. */
export function paced(draw) {
  let waiting = false, last = 0;
  return () => {
    if (waiting) return;
    waiting = true;
    setTimeout(() =>
      requestAnimationFrame(() => {
        waiting = false;
        last = performance.now();
        draw();
      }), last + PAINT_EVERY_MS - performance.now());
  };
}

const ratchet = new ResizeObserver((entries) => {
  for (const { target, borderBoxSize: [size] } of entries) target.style.minHeight = `${size.blockSize}px`;
});

/** While held, an element grows but never shrinks, so that what is under it stays put. */
export function holdHeight(element, held) {
  if (held) {
    element.style.minHeight ||= `${element.offsetHeight}px`;
    ratchet.observe(element);
  } else {
    ratchet.unobserve(element);
    element.style.minHeight = "";
  }
}
