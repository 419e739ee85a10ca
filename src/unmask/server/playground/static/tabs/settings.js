// The chat's settings, and the request that they make.

import { validate } from "../lib/api.js";
import { $, tell } from "../lib/dom.js";
import { remember } from "../lib/fields.js";
import { rewriting } from "../lib/pages.js";

const dialog = $("#settings");
const notice = $(".notice", dialog);
const system = remember($("#system"));
const temperature = remember($("#temperature"));
const effort = remember($("#effort"));
const schema = remember($("#schema"));

let checksDrafts = false;

/** Other decodings can make no use of a prediction, and would say so under every answer. */
export const adaptRequests = ({ decoding }) => checksDrafts = decoding === "verified";

function responseFormat() {
  if (!schema.value.trim()) return;
  let parsed;
  try {
    parsed = JSON.parse(schema.value);
  } catch (error) {
    throw new Error(`The schema in Settings is not valid JSON: ${error.message}.`);
  }
  if (parsed?.constructor !== Object) throw new Error("The schema in Settings must be a JSON object, in braces.");
  return { type: "json_schema", json_schema: { name: "answer", schema: parsed } };
}

/** Why the schema cannot be used, or "". Only the server knows which keywords it can enforce. */
async function schemaFault() {
  try {
    const response_format = responseFormat();
    const trial = { messages: [{ role: "user", content: "Hi" }], max_tokens: 1, response_format };
    if (response_format) await validate("chat/completions", trial).catch(refusal);
    return "";
  } catch (error) {
    return error.message;
  }
}

function refusal(error) {
  if (error.status === 400) throw new Error(`This schema cannot be used. ${error.message}`);
}

function summarise() {
  $("#temperature-value").textContent = temperature.value;
  const thinking = effort.value === "instant" ? "no thinking" : effort.value && "thinking";
  const inUse = [system.value.trim() && "system prompt", thinking, schema.value.trim() && "schema"];
  $("#settings-in-use").textContent = inUse.filter(Boolean).join(", ");
}

/** The dialog stays open over a schema that is broken. */
async function close(event) {
  event.preventDefault();
  const fault = await schemaFault();
  tell(notice, fault);
  if (!fault) return dialog.close();
  if (!dialog.open) dialog.showModal();
  schema.focus();
}

dialog.addEventListener("input", summarise);
dialog.addEventListener("submit", close);
dialog.addEventListener("cancel", (event) => {
  // Someone who has seen the fault may still leave.
  if (schema.value.trim() && notice.hidden) close(event);
});
schema.addEventListener("input", () => tell(notice));
$("#open-settings").onclick = () => dialog.showModal();
summarise();

function question({ prompt, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: prompt }] : prompt };
}

function chatting(turn, earlier) {
  const exchanges = earlier.filter(({ answer }) => answer);
  const history = exchanges.flatMap(({ turn, answer }) => [question(turn), { role: "assistant", content: answer }]);
  return {
    messages: [...history, question(turn)],
    reasoning_effort: effort.value || undefined,
    response_format: responseFormat(),
  };
}

/**
 * The body that asks for an answer to `turn`, after the `earlier` ones, each `{turn, answer}`.
 * With `begun`, it asks for the rest of that answer. Throws if the settings make no request.
 */
export function requestFor(turn, earlier, begun) {
  const body = turn.rewrite ? rewriting(turn) : chatting(turn, earlier);
  if (!checksDrafts) delete body.prediction;
  if (system.value.trim()) body.messages.unshift({ role: "system", content: system.value });
  if (begun) {
    body.messages.push({ role: "assistant", content: begun });
    Object.assign(body, { continue_final_message: true, reasoning_effort: "instant", response_format: undefined });
  }
  return { ...body, temperature: temperature.valueAsNumber, return_progress: true };
}
