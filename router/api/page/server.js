// The page's calls to its own server.

const KEY_NAME = "tandem-api-key";
let apiKey = "";
try {
  apiKey = sessionStorage.getItem(KEY_NAME) ?? "";
} catch {
  // The browser blocks storage, so a key lasts only until the page is loaded again.
}

export function hasKey() {
  return apiKey !== "";
}

export function useKey(key) {
  apiKey = key;
  try {
    sessionStorage.setItem(KEY_NAME, key);
  } catch {
    // As above.
  }
}

// The server answered, with an HTTP status other than 200.
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `HTTP status ${response.status}`);
}

export async function getStatus() {
  const response = await call("status", { signal: AbortSignal.timeout(5000) });
  return response.json();
}

// Yields the chunks of a streamed chat. `seed` is a BigInt, since a Number cannot hold 64 bits.
export async function* streamChat({ seed, ...fields }, signal) {
  const others = JSON.stringify({ ...fields, stream: true });
  const body = `{"seed":${seed},${others.slice(1)}`;
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the answer ended");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
