// One request, and its audio so far.

import * as api from "./api.js";
import { longestSeconds } from "./buffering.js";

export const RATE = 24000;
const PACE_WINDOW_MS = 10_000;
const PAUSE_SAMPLES = RATE / 20; // A longer run of zeros is an inserted pause, which took no time to make.

/** Fires "change" for each piece of audio, and when it ends. */
export class Take extends EventTarget {
  state = "streaming"; // Then "done", "stopped" or "failed".
  error = null;
  length = 0;
  firstAudioMs = null;
  pace = null; // Seconds of audio made in a second, lately. Null until two pieces have come.
  #bytes = new Uint8Array();
  #stored = null; // The audio of a take from the database, until it is loaded.
  #filled = 0;
  #spoken = 0;
  #zeros = 0;
  #arrivals = [];
  #abort = new AbortController();

  constructor(request, number) {
    super();
    this.id = `${Date.now()}-${Math.random()}`;
    this.number = number;
    this.request = request;
    this.longest = longestSeconds(request);
  }

  static from({ request, pcm, ...facts }) {
    const take = Object.assign(new Take(request), facts);
    take.#stored = pcm;
    return take;
  }

  /** What `from` takes. */
  get record() {
    const { id, number, request, state, firstAudioMs, pace } = this;
    return { id, number, request, state, firstAudioMs, pace, pcm: new Blob([this.samples]) };
  }

  /** Stored audio is read only when it is wanted, so that many takes cost no memory. */
  async load() {
    if (!this.#stored) return;
    this.#bytes = new Uint8Array(await this.#stored.arrayBuffer());
    this.length = this.#bytes.length / 2;
    this.#stored = null;
  }

  get samples() {
    return new Int16Array(this.#bytes.buffer, 0, this.length);
  }

  get seconds() {
    return this.length / RATE;
  }

  /** Hangs up, which frees the server's slot. What has come is kept. */
  stop() {
    this.#abort.abort();
    this.#end("stopped");
  }

  async make() {
    const sent = performance.now();
    let reader;
    try {
      reader = (await api.speak(this.request, this.#abort.signal)).body.getReader();
      for (let piece; !(piece = await reader.read()).done; ) {
        this.firstAudioMs ??= performance.now() - sent;
        this.#append(piece.value);
      }
      this.#end("done");
    } catch (error) {
      const cut = "The audio was cut short: the model ran on or stopped too soon, or the server went away. Try another take.";
      this.#end("failed", reader ? cut : error.message);
    }
  }

  #append(bytes) {
    if (this.#filled + bytes.length > this.#bytes.length) {
      const larger = new Uint8Array(2 * (this.#filled + bytes.length));
      larger.set(this.#bytes);
      this.#bytes = larger;
    }
    this.#bytes.set(bytes, this.#filled);
    this.#filled += bytes.length;
    const before = this.length;
    this.length = Math.floor(this.#filled / 2); // A piece can end in the middle of a sample.
    this.#notePace(this.samples.subarray(before));
    this.dispatchEvent(new Event("change"));
  }

  #notePace(samples) {
    for (const sample of samples) {
      this.#zeros = sample ? 0 : this.#zeros + 1;
      if (this.#zeros < PAUSE_SAMPLES) this.#spoken += 1;
    }
    const ms = performance.now();
    this.#arrivals.push({ ms, spoken: this.#spoken });
    while (ms - this.#arrivals[1]?.ms > PACE_WINDOW_MS) this.#arrivals.shift();
    const [first] = this.#arrivals;
    if (ms > first.ms) this.pace = (this.#spoken - first.spoken) / RATE / ((ms - first.ms) / 1000);
  }

  #end(state, error = null) {
    if (this.state !== "streaming") return;
    this.state = state;
    this.error = error;
    this.dispatchEvent(new Event("change"));
  }
}
