// The dialog that asks for the API key.

import * as api from "./api.js";
import { $ } from "./dom.js";

export function askForKeyWhenNeeded(onAccepted) {
  const open = () => {
    $("ask-key").hidden = false;
    if (!$("key-dialog").open) $("key-dialog").showModal();
  };
  $("ask-key").hidden = !api.hasKey();
  $("ask-key").addEventListener("click", open);
  api.auth.addEventListener("unauthorized", open);
  $("cancel-key").addEventListener("click", () => $("key-dialog").close());
  $("key-dialog").addEventListener("close", () => {
    $("key-error").textContent = "";
    $("key-form").reset();
  });

  $("key-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    const key = $("key").value.trim();
    try {
      if (!/^[ -~]+$/.test(key)) throw new Error("A key has only ASCII characters. Check what you pasted.");
      await api.useKey(key);
    } catch (error) {
      $("key-error").textContent = error.message;
      return;
    }
    $("key-dialog").close();
    onAccepted();
  });
}
