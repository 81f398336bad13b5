// Adapter, seed, speed, guidance and solver.

import { $, setText } from "./dom.js";
import { fillMenu } from "./menu.js";
import { Stored } from "./stored.js";

const DEFAULTS = { seed: 42, speed: 1, cfg_scale: undefined, solver: "ode", lora: "" };
const USUAL_GUIDANCE = 1.3; // Where the slider rests while the server's own --cfg_scale applies.

export class Settings {
  #saved = new Stored("settings", {}, () => this.#changed());
  #adapters = [];
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    $("settings").addEventListener("input", ({ target }) => {
      if (!target.validity.valid) return;
      this.options = { ...this.options, [target.name]: target.matches("select") ? target.value : target.valueAsNumber };
    });
    $("reset").addEventListener("click", () => (this.options = {}));
    this.#show();
  }

  /** The request's options: the seed, and any other that is not at its default. */
  get options() {
    const changed = Object.entries(this.#saved.value).filter(([name, value]) => name in DEFAULTS && value !== DEFAULTS[name]);
    return { seed: DEFAULTS.seed, ...Object.fromEntries(changed) };
  }

  /** Takes them from a request. */
  set options(request) {
    this.#saved.set(Object.fromEntries(Object.keys(DEFAULTS).map((name) => [name, request[name] ?? DEFAULTS[name]])));
    this.#changed();
  }

  set adapters(names) {
    this.#adapters = names;
    this.#show();
  }

  /** The seed is drawn here, so that the page and the copied code can repeat the take. */
  drawSeed() {
    this.options = { ...this.options, seed: Math.floor(Math.random() * 1_000_000) };
  }

  #changed() {
    this.#show();
    this.#onChange();
  }

  #show() {
    const { seed, speed, cfg_scale, solver, lora } = { ...DEFAULTS, ...this.options };
    if ($("seed").valueAsNumber !== seed) $("seed").value = seed; // A write would move the caret.
    $("speed").value = speed;
    $("guidance").value = cfg_scale ?? USUAL_GUIDANCE;
    $("solver").value = solver;
    fillMenu($("lora"), this.#adapters, String(lora), "Base model");
    $("lora").parentElement.hidden = !this.#adapters.length && !lora;
    setText($("speed-shown"), `${Number(speed).toFixed(2)}×`);
    setText($("guidance-shown"), cfg_scale === undefined ? "Server's default" : Number(cfg_scale).toFixed(1));
  }
}
