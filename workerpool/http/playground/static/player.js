// Plays a take while it grows.

import { secondsToHold } from "./buffering.js";
import { RATE } from "./take.js";

const START_DELAY = 0.05; // Seconds for the audio thread to hear of the first piece.
const AHEAD = 3 * RATE; // Samples to keep scheduled.

let context; // At the take's own rate, so that the pieces join sample for sample.

/** Call it in a click or a key press: a browser may not allow sound that is first asked for later. */
export function wakeAudio() {
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
}

/** Fires "change" when its state does. */
export class Player extends EventTarget {
  state = "paused"; // Or "buffering" or "playing".
  #resting = 0; // The position when not playing, or where playing began.
  #origin = 0; // When sample 0 plays, in samples of the context's clock.
  #scheduled = 0;
  #sources = new Set();

  constructor(take) {
    super();
    this.take = take;
    take.addEventListener("change", () => this.#advance());
  }

  /** In samples. */
  get position() {
    if (this.state !== "playing") return this.#resting;
    return Math.min(Math.max(this.#now, this.#resting), this.#scheduled);
  }

  get #now() {
    return Math.round(context.currentTime * RATE) - this.#origin;
  }

  /** Plays as soon as it can go on to the end without a gap. */
  play() {
    wakeAudio();
    if (this.take.state !== "streaming" && this.#resting >= this.take.length) this.#resting = 0;
    this.#rest("buffering", this.position);
    this.#advance();
  }

  /** Plays what there is, without waiting for a safe amount. */
  playNow() {
    if (this.state === "buffering" && this.#resting < this.take.length) this.#start();
  }

  pause() {
    this.#rest("paused", this.position);
  }

  seek(sample) {
    this.#rest(this.state === "paused" ? "paused" : "buffering", Math.min(Math.round(sample), this.take.length));
    this.#advance();
  }

  #advance() {
    const { take } = this;
    if (this.state === "playing") {
      if (this.#sources.size && this.#now < this.#scheduled) return this.#schedule();
      this.#rest("buffering", this.#scheduled);
    }
    if (this.state !== "buffering") return;
    const held = (take.length - this.#resting) / RATE;
    if (take.state === "streaming") {
      if (held >= secondsToHold(take.pace, take.seconds, take.longest)) this.#start();
    } else if (held) this.#start();
    else this.pause();
  }

  #start() {
    this.#origin = Math.ceil((context.currentTime + START_DELAY) * RATE) - this.#resting;
    this.#scheduled = this.#resting;
    this.#schedule();
    this.state = "playing";
    this.dispatchEvent(new Event("change"));
  }

  #schedule() {
    while (this.#scheduled < Math.min(this.take.length, this.#now + AHEAD)) {
      const piece = this.take.samples.subarray(this.#scheduled, this.#scheduled + RATE);
      const buffer = context.createBuffer(1, piece.length, RATE);
      buffer.getChannelData(0).set(Float32Array.from(piece, (sample) => sample / 32768));
      const source = new AudioBufferSourceNode(context, { buffer });
      source.onended = () => this.#sources.delete(source) && this.#advance();
      source.connect(context.destination);
      source.start((this.#origin + this.#scheduled) / RATE);
      this.#sources.add(source);
      this.#scheduled += piece.length;
    }
  }

  #rest(state, position) {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#resting = position;
    this.state = state;
    this.dispatchEvent(new Event("change"));
  }
}
