// The list of chats.

import { withoutFiles } from "./attachments.js";
import { html, Icon, IconButton } from "./ui.js";

const STATUSES = { running: "Running", paused: "Waiting for you", unfinished: "Interrupted" };

export function Sidebar({ listed, current, hasMore, onMore, onDelete, onClose }) {
  function row({ id, title, status }) {
    const name = withoutFiles(title ?? "") || "Untitled";
    return html`<li key=${id}>
      <a href="#${new URLSearchParams({ chat: id })}" aria-current=${id === current.id && "page"} onClick=${onClose}>
        <span dir="auto">${name}</span>
        ${status in STATUSES && html`<i class="dot ${status}" role="img" title=${STATUSES[status]} />`}
      </a>
      <${IconButton} icon="trash" label="Delete ${name}" onClick=${() => onDelete(id, name)} />
    </li>`;
  }

  const days = [...Map.groupBy(listed, ({ updated }) => dayOf(updated))];
  return html`<nav aria-label="Chats">
    <div class="brand">
      <img src="icon.svg" alt="" /><b>midstream</b>
      <${IconButton} icon="theme" label="Switch between light and dark" onClick=${switchTheme} />
    </div>
    <a class="new" href="#" onClick=${onClose}><${Icon} name="edit" />New chat</a>
    <div class="chats">
      ${days.map(([day, chats]) => html`<section key=${day}><h2>${day}</h2><ul>${chats.map(row)}</ul></section>`)}
      ${hasMore && html`<button class="quiet" onClick=${onMore}>Show older chats</button>`}
    </div>
  </nav>`;
}

function dayOf(time) {
  const midnight = (date) => date.setHours(0, 0, 0, 0);
  const days = Math.round((midnight(new Date()) - midnight(new Date(time))) / 86_400_000);
  return days < 1 ? "Today" : days < 2 ? "Yesterday" : days < 8 ? "Past week" : "Earlier";
}

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
}

/** From the system's choice to the other, and back. */
function switchTheme() {
  const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  if (localStorage.getItem("theme") === other) localStorage.removeItem("theme");
  else localStorage.setItem("theme", other);
  applyTheme();
}
