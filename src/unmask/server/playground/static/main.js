// The tabs, and what all of them share.

import { $, focusIfHandy, fromTemplate, tell } from "./lib/dom.js";
import "./tabs/canvas.js";
import * as chat from "./tabs/chat.js";
import "./tabs/code.js";
import { connect } from "./tabs/connection.js";
import * as race from "./tabs/race.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => $(`#${tab.getAttribute("aria-controls")}`);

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

function adapt(model) {
  for (const panel of tabs.map(panelOf)) {
    panel.classList.toggle("unsupported", !model.supported_endpoints.includes(panel.dataset.needs));
  }
  chat.adapt(model);
  race.adapt(model);
  showTab();
}

/** Stop takes the place of the button that starts, so the second half of a double click would undo the first. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest(".go, .stop, .starters, .once")) return;
  event.preventDefault();
  event.stopPropagation();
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

addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("storagetrouble", (event) => tell($("#storage-trouble"), event.detail));
addEventListener("hashchange", showTab);
for (const slot of document.querySelectorAll("[data-template]")) slot.replaceWith(fromTemplate(slot.dataset.template));
showTab();
await connect(adapt);
if (document.activeElement === document.body) focusIfHandy($("#message"));
