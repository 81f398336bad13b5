// Seed, speed and guidance.

import { $, setText } from "./dom.js";

export class Settings {
  #guided = false; // Until the slider moves, the server's own --cfg_scale applies.

  constructor(onChange) {
    const changed = () => {
      this.#show();
      onChange();
    };
    $("guidance").addEventListener("input", () => (this.#guided = true));
    $("settings").addEventListener("input", changed);
    $("settings").addEventListener("reset", () => {
      this.#guided = false;
      setTimeout(changed); // The fields are reset after this event.
    });
    this.#show();
  }

  /** The request's options. */
  get options() {
    const speed = Number($("speed").value);
    return {
      seed: Number($("seed").value),
      speed: speed === 1 ? undefined : speed,
      cfg_scale: this.#guided ? Number($("guidance").value) : undefined,
    };
  }

  /** The seed is drawn here, so that the page and the copied code can repeat the take. */
  drawSeed() {
    $("seed").value = Math.floor(Math.random() * 1_000_000);
  }

  #show() {
    setText($("speed-shown"), `${Number($("speed").value).toFixed(2)}×`);
    setText($("guidance-shown"), this.#guided ? Number($("guidance").value).toFixed(1) : "Server's default");
  }
}
