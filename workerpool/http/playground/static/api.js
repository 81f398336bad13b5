// The server's public routes. Every failure becomes an Error whose message is fit to show.

const KEY = "workerpool.key";
let key = remembered();

/** Fires "unauthorized" when the server wants another key. */
export const auth = new EventTarget();
export const hasKey = () => Boolean(key);

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY, value);
  } catch {
    // With storage blocked, the key lasts until the page is reloaded.
  }
}

function remembered() {
  try {
    return sessionStorage.getItem(KEY);
  } catch {
    return null;
  }
}

async function call(path, { headers, ...init } = {}) {
  // Behind a proxy, this tells the server that the call comes from its own page.
  headers = { ...headers, "X-Workerpool-Page": "1" };
  let response;
  try {
    response = await fetch(path, { ...init, headers: { ...headers, ...(key && { Authorization: `Bearer ${key}` }) } });
  } catch {
    throw new Error("The server cannot be reached. Check that it is still running.");
  }
  if (response.ok) return response;
  if (response.status === 401) {
    auth.dispatchEvent(new Event("unauthorized"));
    throw new Error(key ? "The server does not accept this key." : "The server needs its API key.");
  }
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered with status ${response.status}. Try again.`;
  throw new Error(message, { cause: reply?.error?.code });
}

export const health = async () => (await call("health", { signal: AbortSignal.timeout(10_000) })).json();
export const model = async () => (await (await call("v1/models")).json()).data[0].id;
export const voices = async () => (await (await call("v1/audio/voices")).json()).voices.map((voice) => voice.id);

export async function addVoice(name, sample, consent, replace) {
  const body = new FormData();
  body.append("name", name);
  body.append("consent", consent);
  body.append("replace", replace);
  body.append("audio_sample", sample, "sample");
  return (await call("v1/audio/voices", { method: "POST", body })).json();
}

/** A reply whose body is PCM, sent as it is made. */
export function speak(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, format: "pcm" });
  return call("tts", { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
}
