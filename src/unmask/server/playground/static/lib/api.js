// The server's HTTP API. Every failure becomes an Error whose message can be shown as it is.

const KEY = "unmask.key";
const GONE = "The server is not answering; check that it is still running, then try again.";

export const useKey = (key) => sessionStorage.setItem(KEY, key);
export const wasStopped = (error) => error.name === "AbortError";

function lost(error) {
  throw wasStopped(error) ? error : new Error(GONE);
}

async function send(route, body, signal) {
  const key = sessionStorage.getItem(KEY);
  const response = await fetch(`v1/${route}`, {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  }).catch(lost);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered with status ${response.status}; try again.`;
  if (response.status === 401) dispatchEvent(new CustomEvent("keyrefused", { detail: message }));
  throw Object.assign(new Error(message), { status: response.status });
}

/** A GET, or a POST if there is a body. */
export async function call(route, body, signal) {
  return (await send(route, body, signal)).json().catch(lost);
}

/** Yields the chunks of a stream of denoising frames. */
export async function* stream(route, body, signal) {
  const asked = { ...body, stream: true, diffusing: true, stream_options: { include_usage: true } };
  const reader = (await send(route, asked, signal)).body.getReader(), decoder = new TextDecoder();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(lost);
    if (done) throw new Error(GONE);
    const lines = (unfinished + decoder.decode(value, { stream: true })).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
