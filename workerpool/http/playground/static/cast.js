// A row for each speaker, with its voice and a button to hear it.

import { $, element } from "./dom.js";
import { findSpeakers } from "./speakers.js";

const DEFAULT = "";

export class Cast {
  voices = [];
  #labels = [];
  #chosen = []; // By position, so that renaming a speaker keeps the voice.
  #onPreview;

  constructor(onPreview) {
    this.#onPreview = onPreview;
    this.#render();
  }

  /** The request's `voice` option. */
  get voice() {
    const voices = this.#assigned();
    if (this.#labels.length) return Object.fromEntries(this.#labels.map((label, index) => [label, voices[index]]));
    return voices[0] ? alone(voices[0]) : undefined;
  }

  /** `added` is a new voice, which goes to the first speaker. */
  setVoices(voices, added) {
    this.voices = voices;
    if (added) this.#chosen[0] = added;
    this.#render();
  }

  follow(text) {
    const found = findSpeakers(text);
    $("names-choice").hidden = !found.named;
    const labels = found.named && !$("use-names").checked ? [] : found.labels;
    if (labels.join("\n") === this.#labels.join("\n")) return;
    this.#labels = labels;
    this.#render();
  }

  /** Each row's voice: the user's choice, or else the first in the server's list that nobody has. A short list repeats. */
  #assigned() {
    const choice = (index) => (this.voices.includes(this.#chosen[index]) ? this.#chosen[index] : undefined);
    if (!this.#labels.length) return [choice(0) ?? DEFAULT];
    const chosen = this.#labels.map((_, index) => choice(index));
    const spare = this.voices.filter((voice) => !chosen.includes(voice));
    return chosen.map((voice, index) => voice ?? spare.shift() ?? this.voices[index % this.voices.length]);
  }

  #render() {
    $("cast").replaceChildren(...this.#assigned().map((voice, index) => this.#row(voice, index)));
  }

  #row(voice, index) {
    const label = this.#labels[index] ?? "Narrator";
    const select = element("select", { id: `voice-${index}` }, ...this.voices.map((name) => new Option(name, name)));
    if (!this.#labels.length) select.prepend(new Option("Default voice", DEFAULT));
    select.value = voice;
    // All the rows at once, or a choice in one would recast those that the user has left alone.
    select.addEventListener("input", () => {
      $("cast").querySelectorAll("select").forEach((each, row) => (this.#chosen[row] = each.value));
    });
    const preview = element("button", { type: "button", className: "round", title: "Preview this voice" });
    preview.ariaLabel = `Preview the voice of ${label}`;
    preview.dataset.icon = "play";
    preview.addEventListener("click", () => this.#onPreview(select.value ? alone(select.value) : undefined, preview));
    return element("li", {}, element("label", { htmlFor: select.id, title: label }, label), select, preview);
  }
}

/** In a bare string, the server would read a comma or a bracket as a list. */
const alone = (voice) => (/[,[{]/.test(voice) ? [voice] : voice);
