// The dialog that removes one of the user's voices from the server.

import * as api from "./api.js";
import { $, element, setText } from "./dom.js";

export function offerToRemoveVoices(onRemoved) {
  $("cancel-remove").addEventListener("click", () => $("remove-dialog").close());
  $("open-remove-voice").addEventListener("click", async () => {
    $("own-voices").replaceChildren();
    setText($("remove-error"), "");
    $("remove-dialog").showModal();
    await api.voices().then(({ own }) => $("own-voices").replaceChildren(...own.map(choice)), showError);
  });
  $("remove-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    const name = new FormData($("remove-form")).get("voice");
    if (name === null) return;
    try {
      await api.removeVoice(name);
    } catch (error) {
      return showError(error);
    }
    $("remove-dialog").close();
    setText($("voice-note"), `Removed ${name}.`);
    onRemoved();
  });
}

const showError = (error) => setText($("remove-error"), error.message);
const choice = (name) =>
  element("label", { className: "check" }, element("input", { type: "radio", name: "voice", value: name, required: true }), name);
