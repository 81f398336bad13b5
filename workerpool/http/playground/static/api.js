// The server's public routes. Every failure becomes an Error whose message is fit to show.

import { storageName } from "./stored.js";

const KEY = storageName("key");
const UNREACHABLE = "The server cannot be reached. Check that it is still running.";
const FROM_A_PROXY = {
  413: "This is too large for the proxy in front of the server. In nginx, raise client_max_body_size.",
  502: UNREACHABLE,
};
let key = remembered();

/** Fires "unauthorized" when the server wants another key. */
export const auth = new EventTarget();
export const hasKey = () => Boolean(key);

/** Only a key that the server accepts replaces the one in use. */
export async function useKey(value) {
  await call("v1/models", {}, value);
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

async function call(path, { headers, ...init } = {}, bearer = key) {
  // Behind a proxy, this tells the server that the call comes from its own page.
  headers = { ...headers, "X-Workerpool-Page": "1", ...(bearer && { Authorization: `Bearer ${bearer}` }) };
  let response;
  try {
    response = await fetch(path, { ...init, headers });
  } catch {
    throw new Error(UNREACHABLE);
  }
  if (response.ok) return response;
  if (response.status === 401) {
    auth.dispatchEvent(new Event("unauthorized"));
    throw new Error(bearer ? "The server does not accept this key." : "The server needs its API key.");
  }
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? FROM_A_PROXY[response.status] ?? `The server answered with status ${response.status}.`;
  throw new Error(message, { cause: reply?.error?.code });
}

export const health = async () => (await call("health", { signal: AbortSignal.timeout(10_000) })).json();
export const script = async (request) => (await post("v1/audio/script", request)).json();
export const removeVoice = (name) => call(`v1/audio/voices/${encodeURIComponent(name)}`, { method: "DELETE" });

/** The base model's name, and then its adapters'. */
export const models = async () => (await (await call("v1/models")).json()).data.map((model) => model.id);

/** A reply whose body is PCM, sent as it is made. */
export const speak = (request, signal) => post("tts", { ...request, stream: true, format: "pcm" }, signal);

export async function voices() {
  const { voices, own, accepts } = await (await call("v1/audio/voices")).json();
  return { voices: voices.map((voice) => voice.id), own, accepts };
}

export async function addVoice({ name, sample, consent, replace }, signal) {
  const body = new FormData();
  body.append("name", name);
  body.append("consent", consent);
  body.append("replace", replace);
  body.append("audio_sample", sample, "sample");
  return (await call("v1/audio/voices", { method: "POST", body, signal })).json();
}

function post(path, request, signal) {
  return call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(request), signal });
}
