import { h, patch } from "../lib/dom.js";
import { figuresOf } from "../lib/recording.js";

export const duration = (ms) => ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(ms < 10000 ? 2 : 1)} s`;

/** "1 line", "2 lines". */
export const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

/** Fills a list with `[value, name]` pairs. */
export function drawPairs(list, pairs) {
  patch(list, pairs.map(([value, name]) => h("li", {}, h("b", {}, String(value)), ` ${name}`)));
}

export function drawFigures(list, recording) {
  const { tokens, firstMs, perSecond, perPass } = figuresOf(recording);
  const pairs = [
    [firstMs === undefined ? "–" : duration(firstMs), "to first word"],
    [perSecond.toFixed(perSecond < 10 ? 1 : 0), "tokens/s"],
    [perPass.toFixed(1), "tokens per pass"],
    [tokens, tokens === 1 ? "token" : "tokens"],
  ];
  const reasoned = recording.usage?.completion_tokens_details?.reasoning_tokens;
  if (reasoned) pairs.push([reasoned, "of them thinking"]);
  drawPairs(list, tokens ? pairs : []);
}
