// The server's HTTP API. Every failure becomes an Error whose message can be shown as it is.

const KEY = "unmask.key";
const GONE = "The server is not answering; check that it is still running, then try again.";

// The API's own messages speak of headers and fields, which nobody on this page can set.
const PLAINLY = {
  invalid_api_key: "The server needs its API key; enter it at the top of the page.",
  model_not_found: "The server no longer has that model; try again.",
  rate_limit_reached: "The server is busy; try again in a moment.",
  request_too_large: "This is more than the server takes at once; send less.",
  unsupported_endpoint: "This model cannot do that.",
};
const TOO_LONG = {
  "chat/completions": "This is more than the model can read at once; shorten the message, or start a new chat.",
  "edit/completions": "This is more code than the model can rewrite at once; select fewer lines.",
  "fill": "This text is more than the model can read at once; shorten it, or make the blanks shorter.",
};

let model = {}; // `{id, named}`

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const useKey = (key) => sessionStorage.setItem(KEY, key);
export const wasStopped = (error) => error.name === "AbortError";
/** A request names its model only where there is a choice, so that it still works after a restart with another. */
export const useModel = (id, named) => model = { id, named };

/** The server may have restarted, with another model or key. */
function doubt(route) {
  if (route !== "models") dispatchEvent(new Event("serverdoubt"));
}

function checkAuthor(route, reply) {
  if (reply.model && reply.model !== model.id) doubt(route);
}

function lost(route, error) {
  if (error && wasStopped(error)) throw error;
  doubt(route);
  throw new Error(GONE);
}

function failure(route, { code, message } = {}, status) {
  const plain = code === "context_length_exceeded" ? TOO_LONG[route] : PLAINLY[code];
  const shown = plain ?? message ?? `The server failed with status ${status}; try again.`;
  doubt(route);
  return Object.assign(new Error(shown), { status });
}

async function send(route, body, signal) {
  const headers = { "content-type": "application/json" };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  const response = await fetch(`v1/${route}`, {
    method: body ? "POST" : "GET",
    headers,
    body: body && JSON.stringify(model.named ? { model: model.id, ...body } : body),
    signal,
  }).catch((error) => lost(route, error));
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw failure(route, reply?.error, response.status);
}

/** A GET, or a POST if there is a body. */
export async function call(route, body, signal) {
  const response = await send(route, body, signal);
  const reply = await response.json().catch((error) => lost(route, error));
  checkAuthor(route, reply);
  return reply;
}

/** Throws if the server would refuse `body`. It checks a stream before the first byte, so hanging up then is enough. */
export async function validate(route, body) {
  const response = await send(route, { ...body, stream: true });
  await response.body.cancel();
}

/** Yields the chunks of a stream of denoising frames. */
export async function* stream(route, body, signal) {
  const asked = { ...body, stream: true, diffusing: true, stream_options: { include_usage: true } };
  const response = await send(route, asked, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let last = {};
  while (true) {
    const { value, done } = await reader.read().catch((error) => lost(route, error));
    if (done) lost(route);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return checkAuthor(route, last);
      last = JSON.parse(data);
      if (last.error) throw failure(route, last.error);
      yield last;
    }
  }
}
