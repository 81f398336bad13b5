// Every take, from its making until the user deletes it.

import { Stored } from "./stored.js";
import * as store from "./take-store.js";
import { Take } from "./take.js";
import { markSaved, markUnsaved } from "./unsaved.js";

const MOST_AT_ONCE = 3; // A browser opens six connections to a server, and the page needs some for other calls.

/** Fires "change" when a take comes, ends or goes. */
export class Takes extends EventTarget {
  list = []; // Oldest first.
  #made = new Stored("takes-made", 0); // So that no number, and no file name, is used twice.
  #unsaved = new Set();

  constructor() {
    super();
    store.onOtherTab(({ added, removed }) => (added ? this.#add([Take.from(added)]) : this.#forget(removed)));
    // A database that cannot be read shows itself when a take is saved.
    store.all().then((records) => this.#add(records.map(Take.from))).catch(() => {});
  }

  get beingMade() {
    return this.list.filter((take) => take.state === "streaming");
  }

  make(request) {
    if (this.beingMade.length >= MOST_AT_ONCE) throw new Error(`${MOST_AT_ONCE} takes are being made. Wait for one, or stop it.`);
    const number = 1 + Math.max(this.#made.value, ...this.list.map((take) => take.number));
    this.#made.set(number, { quietly: true });
    const take = new Take(request, number);
    markUnsaved(take);
    take.addEventListener("change", () => take.state === "streaming" || this.#ended(take));
    take.make();
    this.#add([take]);
    return take;
  }

  async remove(take) {
    await store.remove(take.id).catch(() => {
      if (!this.#unsaved.has(take)) throw new Error("The browser's storage is blocked, so the take cannot be deleted.");
    });
    this.#forget(take.id);
    for (const each of this.#unsaved) this.#save(each); // There may be room now.
  }

  #ended(take) {
    if (take.length) this.#save(take);
    else this.#forget(take.id);
    this.dispatchEvent(new Event("change"));
  }

  async #save(take) {
    try {
      await store.put(take.record);
      this.#unsaved.delete(take);
      markSaved(take);
    } catch {
      this.#unsaved.add(take);
      markUnsaved(take, `The browser cannot keep take ${take.number}: download it before you leave.`);
    }
  }

  #add(takes) {
    const added = takes.filter(({ id }) => !this.list.some((take) => take.id === id));
    this.list = [...this.list, ...added].sort((one, other) => one.number - other.number);
    this.dispatchEvent(new Event("change"));
  }

  #forget(id) {
    const take = this.list.find((each) => each.id === id);
    this.list = this.list.filter((each) => each !== take);
    this.#unsaved.delete(take);
    markSaved(take);
    this.dispatchEvent(new Event("change"));
  }
}
