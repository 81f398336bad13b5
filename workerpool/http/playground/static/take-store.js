// Finished takes in the browser's database, which every tab shares. Each call rejects if it is full or blocked.

import { storageName } from "./stored.js";

const NAME = storageName("takes");
const otherTabs = new BroadcastChannel(NAME);

export const all = () => transact("readonly", (store) => store.getAll());

export async function put(record) {
  await transact("readwrite", (store) => store.put(record));
  otherTabs.postMessage({ added: record });
}

export async function remove(id) {
  await transact("readwrite", (store) => store.delete(id));
  otherTabs.postMessage({ removed: id });
}

export function onOtherTab(listener) {
  otherTabs.addEventListener("message", ({ data }) => listener(data));
}

/** It opens the database each time, since the browser closes it when the user clears the site's data. */
async function transact(mode, action) {
  const database = await new Promise((resolve, reject) => {
    const opening = indexedDB.open(NAME, 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("takes", { keyPath: "id" });
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  return new Promise((resolve, reject) => {
    const transaction = database.transaction("takes", mode);
    const request = action(transaction.objectStore("takes"));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  }).finally(() => database.close());
}
