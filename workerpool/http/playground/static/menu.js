// A menu of names, such as voices or adapters.

import { setText } from "./dom.js";

const FITS = 16; // Characters that a closed menu always has room for.

/** `blank` is the label of a first choice whose value is empty. The element after `select` shows a long name whole. */
export function fillMenu(select, names, value, blank) {
  const choices = [...(blank ? [[blank, ""]] : []), ...names.map((name) => [name, name])];
  // A name that has gone stays chosen, for the server to refuse. Another in its place would be the wrong voice.
  if (value && !names.includes(value)) choices.push([`${value} (missing)`, value]);
  if ([...select.options].map((option) => option.textContent).join("\n") !== choices.map(([label]) => label).join("\n")) {
    select.replaceChildren(...choices.map((choice) => new Option(...choice)));
  }
  select.value = value;
  setText(select.nextElementSibling, value.length > FITS ? select.selectedOptions[0].text : "");
}
