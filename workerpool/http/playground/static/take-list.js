// The row of takes, and what can be done with the chosen one.

import { $, element, setChildren, setText } from "./dom.js";
import { RATE } from "./take.js";
import { wavFile } from "./wav.js";

export class TakeList {
  chosen = null;
  #chips = new Map();
  #takes;
  #deck;
  #onError;
  #onChoose;

  constructor(takes, deck, { onError, onChoose, onReuse }) {
    [this.#takes, this.#deck, this.#onError, this.#onChoose] = [takes, deck, onError, onChoose];
    takes.addEventListener("change", () => this.#follow());
    $("reuse").addEventListener("click", () => onReuse(this.chosen));
    $("download").addEventListener("click", () => download(this.chosen));
    $("delete").addEventListener("click", () => {
      if (!confirm(`Delete take ${this.chosen.number}? It cannot be brought back.`)) return;
      takes.remove(this.chosen).catch((error) => onError(error.message));
    });
  }

  /** Plays it from the start. Other takes go on being made. */
  async choose(take) {
    this.#onChoose(take);
    await this.#select(take);
    if (take === this.chosen) this.#deck.play();
  }

  #follow() {
    const { list } = this.#takes;
    this.#chips = new Map(list.map((take) => [take, this.#chips.get(take) ?? this.#chip(take)]));
    setChildren($("takes"), [...this.#chips.values()]);
    for (const [take, chip] of this.#chips) chip.dataset.state = take.state;
    if (!list.includes(this.chosen)) this.#select(list.at(-1) ?? null);
    this.#showActions();
  }

  #chip(take) {
    const chip = element("button", { type: "button", className: "chip" }, `Take ${take.number}`);
    chip.title = take.request.text.slice(0, 120);
    chip.addEventListener("click", () => this.choose(take));
    return chip;
  }

  async #select(take) {
    this.chosen = take;
    this.#deck.show(null);
    for (const [each, chip] of this.#chips) chip.ariaPressed = each === take;
    $("takes").scrollTop = (this.#chips.get(take)?.offsetTop ?? 0) - $("takes").clientHeight / 2;
    setText($("take-facts"), take ? facts(take.request) : "");
    this.#showActions();
    await take?.load().catch(() => this.#onError(`The browser has lost the audio of take ${take.number}.`));
    if (take !== this.chosen) return;
    this.#deck.show(take);
    this.#showActions();
  }

  #showActions() {
    const take = this.chosen;
    $("take-actions").hidden = !take;
    $("delete").disabled = take?.state === "streaming";
    $("download").disabled = !take?.length || take.state === "streaming";
  }
}

function facts({ voice, lora, seed }) {
  const voices = typeof voice === "object" ? Object.values(voice).join(", ") : voice;
  return [voices ?? "Default voice", lora, `seed ${seed}`].filter(Boolean).join(" · ");
}

function download(take) {
  const words = take.request.text.slice(0, 200).replace(/^\s*speaker \d+:/i, "").match(/[\p{L}\p{M}\p{N}]{1,12}/gu) ?? [];
  const name = [...words.slice(0, 4), "take", take.number, ...(take.state === "done" ? [] : ["partial"])].join("-").toLowerCase();
  const href = URL.createObjectURL(wavFile(take.samples, RATE));
  element("a", { href, download: `${name}.wav` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
