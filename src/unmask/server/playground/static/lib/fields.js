// Settings and unsent text, which survive a reload. Each browser tab keeps its own; a new one starts from the latest.

const VERSION = 1;
const nameOf = (id) => `unmask.${VERSION}.${id}`;

export function recall(id) {
  try {
    return JSON.parse(sessionStorage.getItem(nameOf(id)) ?? localStorage.getItem(nameOf(id)));
  } catch { // damaged or forbidden: the default will do
    return null;
  }
}

export function keep(id, value) {
  try {
    sessionStorage.setItem(nameOf(id), JSON.stringify(value));
    localStorage.setItem(nameOf(id), JSON.stringify(value));
  } catch { /* full or forbidden: the page still holds it */ }
}

export function forget(id) {
  sessionStorage.removeItem(nameOf(id));
  localStorage.removeItem(nameOf(id));
}

/** Restores a form field from the last visit, and saves it on each input. */
export function remember(field) {
  const property = field.type === "checkbox" ? "checked" : "value";
  field[property] = recall(field.id) ?? field[property];
  field.addEventListener("input", () => keep(field.id, field[property]));
  return field;
}

/** Changes a field as typing would, so that whatever listens to it hears. */
export function type(field, value) {
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
}
