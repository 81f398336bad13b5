// The player's card: the recent takes, and the controls and figures of the chosen one.

import { $, element, setText } from "./dom.js";
import { Player } from "./player.js";
import { RATE, Take } from "./take.js";
import { wavFile } from "./wav.js";
import { drawWaveform } from "./waveform.js";

const MOST_TAKES = 5;
const SEEK_SECONDS = { ArrowLeft: -2, ArrowRight: 2 };
const ENDINGS = { streaming: "Paused while the rest is made", done: "Done", stopped: "Stopped", failed: "Failed" };

export class Deck {
  #player = null;
  #count = 0;
  #frame = 0;
  #onError;
  #onPlay;

  constructor({ onError, onPlay }) {
    this.#onError = onError;
    this.#onPlay = onPlay;
    $("play").addEventListener("click", () => this.#toggle());
    $("download").addEventListener("click", () => this.#download());
    $("seek").addEventListener("input", () => this.#player.seek($("seek").value * this.#span));
    $("seek").addEventListener("keydown", (event) => {
      if (!SEEK_SECONDS[event.key]) return;
      event.preventDefault();
      this.#player.seek(Math.max(0, this.#player.position + SEEK_SECONDS[event.key] * RATE));
    });
    new ResizeObserver(() => this.#draw()).observe($("waveform"));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw());
  }

  speak(request) {
    const take = new Take(request);
    const player = new Player(take);
    const chip = element("button", { type: "button", className: "chip", title: `Seed ${request.seed}` });
    chip.append(`Take ${++this.#count}`);
    chip.addEventListener("click", () => this.#choose(player, chip));
    $("takes").append(chip);
    if ($("takes").children.length > MOST_TAKES) $("takes").firstChild.remove();

    player.addEventListener("change", () => this.#show());
    take.addEventListener("change", () => {
      if (take.error) this.#onError(take.error);
      if (take.state !== "streaming" && !take.length) chip.remove();
      this.#show();
    });
    this.#choose(player, chip);
  }

  pause() {
    this.#player?.pause();
  }

  stop() {
    this.pause();
    this.#player?.take.stop();
  }

  #choose(player, chip) {
    if (player !== this.#player) this.stop();
    this.#player = player;
    for (const each of $("takes").children) each.ariaPressed = each === chip;
    this.#onPlay();
    player.seek(0);
    player.play();
  }

  #toggle() {
    this.#onPlay();
    if (this.#player.state === "playing") this.#player.pause();
    else if (this.#player.state === "buffering") this.#player.playNow();
    else this.#player.play();
  }

  #download() {
    const { take } = this.#player;
    const href = URL.createObjectURL(wavFile(take.samples, RATE));
    element("a", { href, download: `speech-${take.request.seed}${take.state === "done" ? "" : "-partial"}.wav` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  /** The samples that the waveform's width stands for. While audio comes, it leaves room for a likely length. */
  get #span() {
    const { take } = this.#player;
    return Math.max(take.length, take.state === "streaming" ? (take.longest * RATE) / 2 : 1);
  }

  #show() {
    const { take, state } = this.#player;
    const streaming = take.state === "streaming";
    $("deck").dataset.state = state === "paused" && !streaming ? take.state : state;
    setText($("deck-status"), status(this.#player));
    setText($("first-audio"), take.firstAudioMs === null ? "–" : duration(take.firstAudioMs));
    setText($("pace"), take.pace ? `${take.pace.toFixed(take.pace < 10 ? 2 : 0)}×` : "–");
    $("play").dataset.icon = state === "playing" ? "pause" : streaming && !take.length ? "wait" : "play";
    $("play").ariaLabel = { playing: "Pause", buffering: "Play now", paused: "Play" }[state];
    $("play").disabled = $("seek").disabled = !take.length;
    $("download").disabled = streaming || !take.length;
    const stoppable = streaming || state !== "paused";
    if (!stoppable && document.activeElement === $("stop")) $("speak").focus({ preventScroll: true });
    $("stop").disabled = !stoppable;
    this.#frame ||= requestAnimationFrame(() => this.#animate());
  }

  #animate() {
    this.#draw();
    this.#frame = this.#player.state === "playing" ? requestAnimationFrame(() => this.#animate()) : 0;
  }

  #draw() {
    if (!this.#player) return drawWaveform($("waveform"), new Int16Array(), 0, 1);
    const { take, position } = this.#player;
    drawWaveform($("waveform"), take.samples, position, this.#span);
    $("seek").value = position / this.#span;
    $("seek").ariaValueText = `${clock(position / RATE)} of ${clock(take.seconds)}`;
    setText($("time"), `${clock(position / RATE)} / ${clock(take.seconds)}`);
  }
}

function status({ take, state }) {
  if (state === "playing") return take.state === "streaming" ? "Playing while it is made" : "Playing";
  if (state === "paused") return ENDINGS[take.state];
  if (!take.length) return "Waiting for the first audio";
  return take.pace && take.pace < 1 ? "Buffering, since the server is slower than real time" : "Buffering";
}

const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);
const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
