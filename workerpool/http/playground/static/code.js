// The card that shows the request as code, and copies it.

import * as api from "./api.js";
import { $, setText } from "./dom.js";
import * as snippets from "./snippets.js";

export class CodeCard {
  #language = "curl";
  #request;
  #caption;

  constructor() {
    for (const button of $("languages").children) button.addEventListener("click", () => this.#choose(button));
    $("copy").addEventListener("click", () => this.#copy());
  }

  show(request, caption) {
    [this.#request, this.#caption] = [request, caption];
    setText($("snippet-of"), caption);
    setText($("snippet"), snippets[this.#language](new URL("tts", location).href, request, api.hasKey()));
  }

  #choose(button) {
    for (const each of $("languages").children) each.ariaPressed = each === button;
    this.#language = button.value;
    this.show(this.#request, this.#caption);
  }

  async #copy() {
    let copied = true;
    try {
      await navigator.clipboard.writeText($("snippet").textContent);
    } catch {
      // A page that came over plain HTTP from another machine has no clipboard API.
      getSelection().selectAllChildren($("snippet"));
      copied = document.execCommand("copy");
    }
    setText($("copy"), copied ? "Copied" : "Press Ctrl+C");
    setTimeout(() => setText($("copy"), "Copy"), 2000);
  }
}
