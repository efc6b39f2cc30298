// The server's API. Every failure becomes a ServerError, whose message is for the user.

export class ServerError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

let apiKey = ""; // only in memory, so that no other page of this origin can read it later

export function setKey(key) {
  if (/[^ -~]/.test(key)) throw new ServerError("the API key has a character that a header cannot hold", 401);
  apiKey = key;
}

/** The first model's entry, with its `modalities` and its `routes`. */
export async function describeModel() {
  const response = await request("v1/models", {});
  return (await response.json()).data[0];
}

/** Posts JSON or a form, and yields the events of the reply. */
export async function* streamEvents(route, body, signal) {
  const options = { method: "POST", body, signal };
  if (!(body instanceof FormData)) {
    options.body = JSON.stringify(body);
    options.headers = { "Content-Type": "application/json" };
  }
  for await (const line of linesOf(await request(`.${route}`, options))) {
    if (!line.startsWith("data: ")) continue;
    const data = line.slice("data: ".length);
    if (data === "[DONE]") return;
    const event = JSON.parse(data);
    if (event.error) throw new ServerError(event.error.message);
    yield event;
  }
  throw new ServerError("the connection broke before the answer was whole");
}

async function request(address, options) {
  const headers = { ...options.headers };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  let response;
  try {
    response = await fetch(address, { ...options, headers });
  } catch {
    throw new ServerError("the server cannot be reached, or it hung up on a request that is too large");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is no JSON
  throw new ServerError(body?.error?.message ?? `the server answered with status ${response.status}`, response.status);
}

/** A broken connection only ends the lines. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
