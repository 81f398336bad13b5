export const $ = (id) => document.getElementById(id);

/** Strings among the children become text nodes, never markup. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Writes only a change, since a screen reader announces every write to a live region. */
export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}
