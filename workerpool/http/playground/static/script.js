// The script's box. Whatever replaces the user's text can be undone.

import { $, element, setText } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { Stored } from "./stored.js";

const MOST_EARLIER = 10;
const isOwn = (text) => text.trim() && !Object.values(EXAMPLES).includes(text);

export class Script {
  #saved = new Stored("script", EXAMPLES.Dialogue, () => this.#followOtherTab());
  #earlier = new Stored("earlier-scripts", [], () => this.#show()); // Oldest first.
  #typedHere = false;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    for (const [name, text] of Object.entries(EXAMPLES)) {
      const onclick = () => this.replace(text);
      $("examples").append(element("button", { type: "button", className: "chip", onclick }, name));
    }
    $("undo").addEventListener("click", () => this.#undo());
    $("text").addEventListener("input", () => this.#save());
    $("text").value = this.#saved.value;
    this.#show();
  }

  get text() {
    return $("text").value;
  }

  replace(text) {
    if (text !== this.text) this.#keepForUndo();
    $("text").value = text;
    this.#save();
  }

  /** What was typed since goes to the far end of the list, so that undoing loses nothing either. */
  #undo() {
    const earlier = [this.text, ...this.#earlier.value].map(String);
    $("text").value = earlier.pop();
    this.#earlier.set(earlier.filter((text) => isOwn(text) && text !== this.text));
    this.#save();
  }

  #followOtherTab() {
    if (this.#typedHere) this.#keepForUndo();
    this.#typedHere = false;
    $("text").value = this.#saved.value;
    this.#show("Changed in another tab.");
    this.#onChange();
  }

  #keepForUndo() {
    if (!isOwn(this.text)) return;
    this.#earlier.set([...this.#earlier.value.filter((text) => text !== this.text), this.text].slice(-MOST_EARLIER));
  }

  #save() {
    this.#typedHere = true;
    this.#saved.set(this.text);
    this.#show();
    this.#onChange();
  }

  #show(note = "") {
    setText($("script-note"), note);
    $("undo").hidden = !this.#earlier.value.length;
    $("undo").title = `Bring back: ${String(this.#earlier.value.at(-1)).slice(0, 80)}`;
  }
}
