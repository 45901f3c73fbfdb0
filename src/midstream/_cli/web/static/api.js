// The routes of an AgentApp. To put this page before your own, change ADDRESS and `credentials`.

const ADDRESS = new URL("agent", location.href);
// A browser gives all its tabs six connections to one server, and Stop needs one of them.
const MAX_STREAMS = 5;

/** The server said no. Any other error means that it could not be reached. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Not a cookie, which the browser would also send to every other port of this machine.
function credentials() {
  return { authorization: `Bearer ${localStorage.getItem("token")}` };
}

async function request(url, { body, ...options } = {}) {
  const headers = { ...credentials(), ...(body && { "content-type": "application/json" }) };
  const response = await fetch(url, { ...options, headers, body: JSON.stringify(body) });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new Refusal(response.status, answer.error ?? `The server answered ${response.status}.`);
}

const get = async (url) => (await request(url)).json();
const query = (fields) => `${ADDRESS}?${new URLSearchParams(fields)}`;

function post(threadId, input, signal) {
  const body = { threadId, runId: crypto.randomUUID(), messages: [], ...input };
  return request(ADDRESS, { method: "POST", body, signal });
}

export const list = async (fields) => (await get(query(fields))).conversations;
export const read = (id) => get(query({ id }));
export const remove = (id) => request(query({ id }), { method: "DELETE" });
export const steer = (id, message) => post(id, { messages: [message], forwardedProps: { steer: true } });
export const cancel = (id) => post(id, { forwardedProps: { cancel: true } });

/** The names in the header. It is no route of an AgentApp, and the page works without it. */
export const about = () => get("about.json").catch(() => null);

/** Whether a URL is that of a file which the store holds. No other is ever loaded. */
export const isStored = (url) => url.startsWith(`${ADDRESS.pathname}?`);
export const media = async (url) => (await request(url)).blob();

/** Starts, resumes or follows a run, and yields its AG-UI events. */
export async function* run(id, input, signal) {
  const forwardedProps = { ...input.forwardedProps, timeline: true };
  const release = await claimStream();
  try {
    yield* eventsOf(await post(id, { ...input, forwardedProps }, signal));
  } finally {
    release();
  }
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let next = await reader.read(); !next.done; next = await reader.read()) {
    const lines = next.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
    }
  }
}

/** Takes one of the locks that all tabs share, and gives the function that releases it. */
async function claimStream() {
  for (let number = 0; number < MAX_STREAMS; number++) {
    const release = await new Promise((give) => {
      const hold = (lock) => (lock ? new Promise((resolve) => give(resolve)) : give(null));
      navigator.locks.request(`stream ${number}`, { ifAvailable: true }, hold);
    });
    if (release) return release;
  }
  throw new Refusal(429, `This browser is following ${MAX_STREAMS} replies. Stop one, or close its tab.`);
}
