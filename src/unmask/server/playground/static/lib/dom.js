// Nothing here parses HTML, so text from a model or a user can only ever become a text node.

export const $ = (selector, root = document) => root.querySelector(selector);
export const fromTemplate = (id) => $(`#${id}`).content.firstElementChild.cloneNode(true);
export const prefersStillness = () => matchMedia("(prefers-reduced-motion: reduce)").matches;

/** Describes an element for `patch`. A child is a description, a string, a list of those, or falsy. */
export const h = (tag, attributes, ...children) => ({ tag, attributes, children: children.flat(3).filter(Boolean) });

const drawn = new WeakMap();

/** Makes the children of `parent` match `nodes`, touching only what differs: selection and focus survive. */
export function patch(parent, nodes) {
  const before = drawn.get(parent) ?? [];
  let child = parent.firstChild;
  nodes.forEach((node, index) => {
    const old = child ? before[index] : undefined;
    if (old === undefined || old.tag !== node.tag) {
      const made = node.tag ? document.createElement(node.tag) : document.createTextNode("");
      if (child) child.replaceWith(made);
      else parent.append(made);
      update(child = made, undefined, node);
    } else if (old !== node) update(child, old, node);
    child = child.nextSibling;
  });
  while (child) {
    const next = child.nextSibling;
    child.remove();
    child = next;
  }
  drawn.set(parent, nodes);
}

function update(element, old, node) {
  if (!node.tag) return void (element.data = node);
  for (const name in { ...old?.attributes, ...node.attributes }) {
    const value = node.attributes[name];
    if (value === old?.attributes[name]) continue;
    if (name.startsWith("on")) element[name] = value;
    else if (value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  patch(element, node.children);
}

/** Shows `message` in an element that is hidden while it has none. */
export function tell(element, message = "") {
  element.textContent = message;
  element.hidden = !message;
}

/** For screen readers: the live view changes too often to be read out. */
export function announce(message) {
  $("#announcer").textContent = message;
}

export async function copy(button, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch { // plain HTTP to another machine has no clipboard API
    document.addEventListener("copy", (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    }, { once: true });
    if (!document.execCommand("copy")) return announce("The browser refused to copy.");
  }
  announce("Copied.");
  button.classList.add("done");
  setTimeout(() => button.classList.remove("done"), 1200);
}

/** Enter submits the field's form; Shift+Enter, and the Enter that ends an IME's word, do not. */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

/** Calls `act` on Esc while `panel` is on show, wherever the focus is. */
export function onEscape(panel, act) {
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !panel.hidden && !$("dialog[open]")) act();
  });
}

/** Moves the focus to `field`, unless that would bring up a touch keyboard. */
export function focusIfHandy(field) {
  if (matchMedia("(pointer: fine)").matches) field.focus();
}

export function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
