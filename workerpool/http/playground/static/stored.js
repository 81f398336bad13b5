// A value that the browser keeps across reloads, and that every tab shares.

import { markSaved, markUnsaved } from "./unsaved.js";

/** Servers behind one proxy share an origin, and so its storage. */
export const storageName = (name) => `workerpool:${location.pathname}:${name}`;

const WARNING = "The browser's storage is full or blocked, so your changes will not survive a reload. Copy your script.";

export class Stored {
  #name;
  #json = null; // As last read or written.

  /** `onOtherTab` is called once `value` holds another tab's change. */
  constructor(name, initial, onOtherTab = () => {}) {
    this.#name = storageName(name);
    this.value = initial;
    this.#read();
    const follow = () => this.#read() && onOtherTab();
    addEventListener("storage", follow);
    document.addEventListener("visibilitychange", follow); // A frozen tab misses storage events.
  }

  /** `quietly` is for a value that is not the user's work. */
  set(value, { quietly = false } = {}) {
    this.value = value;
    try {
      const json = JSON.stringify(value);
      localStorage.setItem(this.#name, json);
      this.#json = json;
      markSaved(this);
    } catch {
      if (!quietly) markUnsaved(this, WARNING);
    }
  }

  /** Whether there was a new value. One that is damaged, or of another type, is left alone. */
  #read() {
    try {
      const json = localStorage.getItem(this.#name);
      if (json === this.#json) return false;
      const value = JSON.parse(json);
      if (value?.constructor !== this.value.constructor) return false;
      [this.value, this.#json] = [value, json];
      return true;
    } catch {
      return false;
    }
  }
}
