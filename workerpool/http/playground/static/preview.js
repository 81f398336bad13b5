// A short line in one voice, made once and then replayed.

import { Player } from "./player.js";
import { Take } from "./take.js";

const LINE = { text: "Hello. This is how I sound.", max_seconds: 5 };
const ICONS = { paused: "play", buffering: "wait", playing: "stop" };

export class Previews {
  #players = new Map();
  #current = null;
  #onError;

  constructor(onError) {
    this.#onError = onError;
  }

  /** Starts the line with these options, or stops it if this button is playing. */
  toggle(options, button) {
    const wasPlaying = this.#current?.button === button && this.#current.player.state !== "paused";
    this.stop();
    if (wasPlaying) return;
    const name = JSON.stringify(options);
    if (this.#players.get(name)?.take.state !== "done") this.#players.set(name, this.#make(options));
    const player = this.#players.get(name);
    this.#current = { player, button };
    player.seek(0);
    player.play();
  }

  stop() {
    this.#current?.player.pause();
    this.#current?.player.take.stop();
    this.#current = null;
  }

  /** For when a name may have come to mean another voice. */
  forget() {
    this.#players.clear();
  }

  #make(options) {
    const take = new Take({ ...LINE, ...options });
    const player = new Player(take);
    take.addEventListener("change", () => take.error && this.#onError(take.error));
    player.addEventListener("change", () => (this.#current.button.dataset.icon = ICONS[player.state]));
    take.make();
    return player;
  }
}
