// A row for each speaker, with its voice and a button to hear it. A voice belongs to the speaker's name.

import { $, element, setChildren } from "./dom.js";
import { looksLikeDialogue } from "./labels.js";
import { fillMenu } from "./menu.js";
import { Stored } from "./stored.js";

const NARRATOR = ""; // The label of a text with no speakers.
const NO_VOICE = ""; // For the narrator it means the default voice, and for a name that it is read as text.
const keyOf = (label) => `@${label.toLowerCase()}`; // The prefix keeps a name such as "constructor" an ordinary key.

export class Cast {
  #chosen = new Stored("chosen-voices", {}, () => this.#changed());
  #dealt = new Stored("dealt-voices", {}); // What the page gave to speakers for whom the user chose nothing.
  #found = { labels: [], names: [] };
  #voices = [];
  #spares = [];
  #assigned = new Map(); // From each row's label to its voice.
  #rows = new Map();
  #onChange;
  #onPreview;

  constructor({ onChange, onPreview }) {
    this.#onChange = onChange;
    this.#onPreview = onPreview;
    this.#update();
  }

  /** The request's `voice` option. */
  get voice() {
    if (this.#assigned.has(NARRATOR)) return alone(this.#assigned.get(NARRATOR));
    return Object.fromEntries([...this.#assigned].filter(([, voice]) => voice));
  }

  /** Takes the voices of an earlier request for this script. A name that had none was read as text. */
  set voice(voice) {
    const given = voice?.constructor === Object ? Object.entries(voice) : [[NARRATOR, String(voice ?? NO_VOICE)]];
    this.#choose([...this.#found.names.map((name) => [name, NO_VOICE]), ...given]);
  }

  /** As on the server, the default and the built-in voices are given out first, so an upload recasts nobody. */
  setVoices({ voices, own, accepts, adapters }) {
    // A fine-tune for one speaker may be trained to speak with no voice prompt.
    this.#voices = accepts === "recording" && adapters.length ? [...new Set([...voices, "none"])] : voices;
    this.#spares = [...new Set([...voices.slice(0, 1), ...voices.filter((voice) => !own.includes(voice)), ...voices])];
    this.#update();
  }

  setLabels(found) {
    this.#found = found;
    this.#update();
  }

  #choose(pairs) {
    this.#chosen.set({ ...this.#chosen.value, ...Object.fromEntries(pairs.map(([label, voice]) => [keyOf(label), voice])) });
    this.#changed();
  }

  #changed() {
    this.#update();
    this.#onChange();
  }

  #update() {
    const { labels, names } = this.#found;
    const choice = (label) => this.#chosen.value[keyOf(label)]?.toString();
    const speakers = [...labels, ...names.filter((name) => choice(name) ?? looksLikeDialogue(this.#found))];
    const rows = [...(speakers.length ? [] : [NARRATOR]), ...labels, ...names];
    this.#assigned = new Map(rows.map((label) => [label, choice(label) ?? NO_VOICE]));
    this.#deal(speakers.filter((label) => !choice(label)));
    this.#render();
  }

  /** Each keeps the voice that it was dealt before, if that is free. The rest get spare ones. A short list repeats. */
  #deal(speakers) {
    if (!this.#spares.length || !speakers.length) return;
    const free = () => this.#spares.filter((voice) => ![...this.#assigned.values()].includes(voice));
    const dealt = { ...this.#dealt.value };
    for (const label of speakers) if (free().includes(dealt[keyOf(label)])) this.#assigned.set(label, dealt[keyOf(label)]);
    for (const [index, label] of speakers.entries()) {
      dealt[keyOf(label)] = this.#assigned.get(label) || (free()[0] ?? this.#spares[index % this.#spares.length]);
      this.#assigned.set(label, dealt[keyOf(label)]);
    }
    this.#dealt.set(dealt, { quietly: true });
  }

  #render() {
    this.#rows = new Map([...this.#assigned.keys()].map((label) => [label, this.#rows.get(label) ?? this.#row(label)]));
    setChildren($("cast"), [...this.#rows.values()]);
    for (const [index, [label, row]] of [...this.#rows].entries()) {
      const [title, select, , preview] = row.children;
      const blank = label === NARRATOR ? "Default voice" : this.#found.names.includes(label) && "Read as text";
      title.htmlFor = select.id = `voice-${index}`;
      fillMenu(select, this.#voices, this.#assigned.get(label), blank);
      preview.disabled = label !== NARRATOR && !select.value;
    }
  }

  #row(label) {
    const shown = label || "Narrator";
    const select = element("select");
    // The other speakers' voices become choices too, or this one could recast them.
    select.addEventListener("input", () => {
      const cast = [...this.#assigned].filter(([, voice]) => voice);
      this.#choose([...cast, [label, select.value]]);
    });
    const preview = element("button", { type: "button", className: "round", title: "Preview this voice" });
    preview.ariaLabel = `Preview the voice of ${shown}`;
    preview.dataset.icon = "play";
    preview.addEventListener("click", () => this.#onPreview(alone(select.value), preview));
    return element("li", {}, element("label", { dir: "auto" }, shown), select, element("span", { className: "whole" }), preview);
  }
}

/** In a bare string, the server would read a comma or a bracket as a list. */
const alone = (voice) => (/[,[{]/.test(voice) ? [voice] : voice || undefined);
