// The chat's settings, and the request that they make.

import { $ } from "../lib/dom.js";
import { answerOf } from "../lib/recording.js";
import { remember } from "../lib/fields.js";

const dialog = $("#settings");
const [system, temperature, effort, schema] = ["system", "temperature", "effort", "schema"]
  .map((id) => remember($(`#${id}`)));

function summarise() {
  $("#temperature-value").textContent = temperature.value;
  const inUse = [system.value.trim() && "system prompt", effort.value && "effort", schema.value.trim() && "schema"];
  $("#settings-in-use").textContent = inUse.filter(Boolean).join(", ");
}

dialog.addEventListener("input", summarise);
$("#open-settings").onclick = () => dialog.showModal();
summarise();

function responseFormat() {
  if (!schema.value.trim()) return;
  try {
    return { type: "json_schema", json_schema: { name: "answer", schema: JSON.parse(schema.value) } };
  } catch (error) {
    throw new Error(`The JSON schema is not valid JSON (${error.message}); correct it in Settings.`);
  }
}

function question({ prompt, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: prompt }] : prompt };
}

/** The body that asks for the answer to the last of `turns`. Throws if the settings make none. */
export function requestFor(turns) {
  const earlier = turns.slice(0, -1).flatMap((turn) => {
    const content = answerOf(turn.recording);
    return content ? [question(turn), { role: "assistant", content }] : [];
  });
  const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  return {
    messages: [...opening, ...earlier, question(turns.at(-1))],
    temperature: temperature.valueAsNumber,
    reasoning_effort: effort.value || undefined,
    response_format: responseFormat(),
  };
}
