// The player's card: the controls, waveform and figures of the chosen take.

import { $, clock, setText } from "./dom.js";
import { Player } from "./player.js";
import { RATE } from "./take.js";
import { drawWaveform } from "./waveform.js";

const SEEK_SECONDS = { ArrowLeft: -2, ArrowRight: 2 };
const AT_REST = {
  empty: "The audio plays here while it is being made.",
  streaming: "Paused while the rest is made",
  done: "Done",
  stopped: "Stopped",
  failed: "Failed",
};
const NOTHING = {
  state: "paused",
  position: 0,
  take: { state: "empty", samples: new Int16Array(), length: 0, seconds: 0, firstAudioMs: null },
};

export class Deck {
  #player = null;
  #players = new WeakMap();
  #frame = 0;
  #onPlay;
  #isAnyBeingMade;

  constructor({ onPlay, isAnyBeingMade }) {
    this.#onPlay = onPlay;
    this.#isAnyBeingMade = isAnyBeingMade;
    $("play").addEventListener("click", () => this.#toggle());
    $("seek").addEventListener("input", () => this.#player.seek($("seek").value * this.#span));
    $("seek").addEventListener("keydown", (event) => {
      if (!SEEK_SECONDS[event.key]) return;
      event.preventDefault();
      this.#player.seek(Math.max(0, this.#player.position + SEEK_SECONDS[event.key] * RATE));
    });
    new ResizeObserver(() => this.#draw()).observe($("waveform"));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw());
  }

  /** Whether its take is playing or being made. */
  get isBusy() {
    return Boolean(this.#player) && (this.#player.state !== "paused" || this.#player.take.state === "streaming");
  }

  /** Holds this take, or none, at its start. */
  show(take) {
    this.pause();
    if (take && !this.#players.has(take)) {
      const player = new Player(take);
      for (const source of [player, take]) source.addEventListener("change", () => this.#show());
      this.#players.set(take, player);
    }
    this.#player = this.#players.get(take) ?? null;
    this.#player?.seek(0);
    this.#show();
  }

  play() {
    this.#onPlay();
    this.#player.play();
  }

  pause() {
    this.#player?.pause();
  }

  showStop() {
    const stoppable = this.isBusy || this.#isAnyBeingMade();
    if (!stoppable && document.activeElement === $("stop")) $("speak").focus({ preventScroll: true });
    $("stop").disabled = !stoppable;
  }

  #toggle() {
    this.#onPlay();
    if (this.#player.state === "playing") this.#player.pause();
    else if (this.#player.state === "buffering") this.#player.playNow();
    else this.#player.play();
  }

  /** The samples that the waveform's width stands for. While audio comes, it leaves room for a likely length. */
  get #span() {
    const { take } = this.#player ?? NOTHING;
    return Math.max(take.length, take.state === "streaming" ? (take.longest * RATE) / 2 : 1);
  }

  #show() {
    const { take, state } = this.#player ?? NOTHING;
    const streaming = take.state === "streaming";
    $("deck").dataset.state = state === "paused" && !streaming ? take.state : state;
    setText($("deck-status"), status(this.#player ?? NOTHING));
    setText($("first-audio"), take.firstAudioMs === null ? "–" : duration(take.firstAudioMs));
    setText($("pace"), take.pace ? `${take.pace.toFixed(take.pace < 10 ? 2 : 0)}×` : "–");
    $("play").dataset.icon = state === "playing" ? "pause" : streaming && !take.length ? "wait" : "play";
    $("play").ariaLabel = { playing: "Pause", buffering: "Play now", paused: "Play" }[state];
    $("play").disabled = $("seek").disabled = !take.length;
    this.showStop();
    this.#frame ||= requestAnimationFrame(() => this.#animate());
  }

  #animate() {
    this.#draw();
    this.#frame = this.#player?.state === "playing" ? requestAnimationFrame(() => this.#animate()) : 0;
  }

  #draw() {
    const { take, position } = this.#player ?? NOTHING;
    drawWaveform($("waveform"), take.samples, position, this.#span);
    $("seek").value = position / this.#span;
    $("seek").ariaValueText = `${clock(position / RATE)} of ${clock(take.seconds)}`;
    setText($("time"), `${clock(position / RATE)} / ${clock(take.seconds)}`);
  }
}

function status({ take, state, position }) {
  if (state === "playing") return take.state === "streaming" ? "Playing while it is made" : "Playing";
  if (state === "paused" && take.state === "done" && position > 0 && position < take.length) return "Paused";
  if (state === "paused") return AT_REST[take.state];
  if (!take.length) return "Waiting for the first audio";
  return take.pace && take.pace < 1 ? "Buffering, since the server is slower than real time" : "Buffering";
}

const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);
