// The tabs, and the connection to the server.

import { call, useKey } from "./lib/api.js";
import { $, fromTemplate, tell } from "./lib/dom.js";
import * as canvas from "./tabs/canvas.js";
import * as chat from "./tabs/chat.js";
import * as code from "./tabs/code.js";
import * as race from "./tabs/race.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => $(`#${tab.getAttribute("aria-controls")}`);
const banner = $("#connection"), key = $("#key");

/** Shows the tab that the address names, or else the first that the model can serve. */
function showTab() {
  const usable = tabs.find((tab) => !panelOf(tab).classList.contains("unsupported")) ?? tabs[0];
  const chosen = tabs.find((tab) => `#/${panelOf(tab).id}` === location.hash) ?? usable;
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
    panelOf(tab).hidden = tab !== chosen;
  }
}

tabs.forEach((tab, index) => {
  tab.onclick = () => {
    history.replaceState(null, "", `#/${panelOf(tab).id}`);
    showTab();
  };
  tab.onkeydown = (event) => {
    const target = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    tabs.at(target).click();
    tabs.at(target).focus();
  };
});

function showTrouble(message, needsKey) {
  banner.hidden = false;
  key.parentElement.hidden = !needsKey;
  tell($("p", banner), message);
  if (needsKey) key.focus();
}

async function connect() {
  let model;
  try {
    [model] = (await call("models")).data;
  } catch (error) {
    return showTrouble(error.message, error.status === 401);
  }
  banner.hidden = true;
  tell($("#model"), model.id.split("/").at(-1));
  $("#model").title = `${model.id}, with a context of ${model.context_length} tokens`;
  for (const panel of tabs.map(panelOf)) {
    panel.classList.toggle("unsupported", !model.supported_endpoints.includes(panel.dataset.needs));
  }
  for (const tab of [chat, race, code, canvas]) tab.adapt?.(model);
  showTab();
}

banner.onsubmit = (event) => {
  event.preventDefault();
  if (key.value) useKey(key.value.trim());
  connect();
};
addEventListener("keyrefused", (event) => showTrouble(event.detail, true));
addEventListener("hashchange", showTab);
for (const slot of document.querySelectorAll("[data-template]")) slot.replaceWith(fromTemplate(slot.dataset.template));
showTab();
await connect();
if (document.activeElement === document.body && matchMedia("(pointer: fine)").matches) $("#message").focus();
