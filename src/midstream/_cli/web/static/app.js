// The page: which chat is open, the polling that keeps tabs in step, the keys, and the frame around it all.

import * as api from "./api.js";
import { withoutFiles } from "./attachments.js";
import { Chat } from "./chat.js";
import { attach, Composer, focusComposer } from "./composer.js";
import { applyTheme, Sidebar } from "./sidebar.js";
import { Turns } from "./turns.js";
import { dollars, drawNow, html, IconButton, onRedraw, redraw } from "./ui.js";
import { render } from "./vendor/preact.js";

const POLL_MILLISECONDS = 1000;
const PAGE_SIZE = 50;

const state = {
  chat: null,
  opened: new Map(), // the chats that this tab has shown, whose replies go on
  listed: [],
  pages: 1,
  about: null,
  outage: "",
  isMenuOpen: false,
  isAtEnd: true,
};

function change(fields) {
  Object.assign(state, fields);
  redraw();
}

const setAddress = (fields) =>
  history.replaceState(null, "", `${location.pathname}#${new URLSearchParams(fields)}`);

function route() {
  const address = new URLSearchParams(location.hash.slice(1));
  if (address.has("token")) {
    localStorage.setItem("token", address.get("token"));
    address.delete("token");
    setAddress(address);
  }
  const id = address.get("chat") || undefined;
  const chat = state.opened.get(id) ?? new Chat(id);
  state.opened.set(chat.id, chat);
  if (id && !chat.isStreaming) chat.load();
  Object.assign(state, { chat, isAtEnd: true, isMenuOpen: false });
  drawNow();
  if (matchMedia("(hover: hover)").matches) focusComposer();
}

async function refresh() {
  const { chat } = state;
  const entryIn = (listed) => JSON.stringify(listed.find(({ id }) => id === chat.id));
  try {
    const listed = [];
    for (let page = 0; page < state.pages && listed.length === page * PAGE_SIZE; page++) {
      listed.push(...(await api.list({ limit: PAGE_SIZE, ...(page && { before: listed.at(-1).id }) })));
    }
    const hasChanged = entryIn(listed) !== entryIn(state.listed); // as when another tab has written
    if (!chat.isStreaming && (hasChanged || chat.isStale)) chat.load();
    change({ listed, outage: "", about: (await api.about()) ?? state.about });
  } catch (error) {
    chat.isStale ||= chat.status !== "new";
    change({
      outage: error instanceof api.Refusal ? error.message : "The server cannot be reached. Trying again…",
    });
  }
}

async function poll() {
  if (!document.hidden || state.chat.isStale) await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

async function deleteChat(id, name) {
  if (!confirm(`Delete “${name}”? This cannot be undone.`)) return;
  await api.remove(id).catch((error) => Object.assign(state.chat, { problem: error.message }));
  if (id === state.chat.id) location.hash = "";
  state.opened.delete(id);
  await refresh();
}

function onSend() {
  setAddress({ chat: state.chat.id });
  change({ isAtEnd: true });
}

let lastScrollTop = 0;

/** The view follows a growing reply until its reader scrolls up. */
function onScroll({ target: { scrollTop, scrollHeight, clientHeight } }) {
  const isNearEnd = scrollHeight - scrollTop - clientHeight < 24;
  if (isNearEnd || scrollTop < lastScrollTop) change({ isAtEnd: isNearEnd });
  lastScrollTop = scrollTop;
}

function onKeyDown(event) {
  const { chat } = state;
  const isCommand = event.ctrlKey || event.metaKey;
  if (event.key === "Escape" && !event.isComposing) {
    if (state.isMenuOpen) change({ isMenuOpen: false });
    else if (chat.status === "running") chat.stop();
  } else if (isCommand && event.shiftKey && event.code === "KeyO") {
    event.preventDefault();
    location.hash = "";
  } else if (/^\S$/u.test(event.key) && !isCommand && !event.target.matches("input, textarea")) {
    focusComposer();
  }
}

function Page() {
  const { chat, about, listed, outage } = state;
  const isEmpty = chat.isLoaded && !chat.messages.length;
  const cost = chat.turns.reduce((sum, turn) => sum + (turn.cost ?? 0), 0);
  const closeMenu = () => change({ isMenuOpen: false });
  const showMore = () => {
    state.pages++;
    refresh();
  };
  return html`<div class="page ${state.isMenuOpen ? "menu-open" : ""}">
    <${Sidebar} listed=${listed} current=${chat} hasMore=${listed.length === state.pages * PAGE_SIZE}
      onMore=${showMore} onDelete=${deleteChat} onClose=${closeMenu} />
    <div class="scrim" onClick=${closeMenu} />
    <main class=${isEmpty ? "empty" : ""} inert=${state.isMenuOpen}>
      <header>
        <${IconButton} icon="menu" label="Chats" onClick=${openMenu} />
        <h1 dir="auto">${titleOf(chat)}</h1>
        ${about?.model && html`<span class="model-name">${about.model}</span>`}
        ${cost > 0 && html`<span class="total" title="The cost of this chat">${dollars(cost)}</span>`}
      </header>
      <div class="scroller" onScroll=${onScroll}>
        <div class="column" key=${chat.id}>
          ${isEmpty ? html`<${Welcome} about=${about} />` : html`<${Turns} chat=${chat} />`}
        </div>
      </div>
      <div class="column dock">
        ${
          !state.isAtEnd &&
          html`<${IconButton} id="to-end" icon="down" label="Go to the end" onClick=${() => change({ isAtEnd: true })} />`
        }
        ${(outage || chat.problem) && html`<p class="problem" role="alert">${outage || chat.problem}</p>`}
        ${about?.progress && html`<p class="loading">${about.progress}</p>`}
        <${Composer} chat=${chat} onSend=${onSend} />
      </div>
      <p class="unseen" role="status">${announcement(chat)}</p>
    </main>
  </div>`;
}

function Welcome({ about }) {
  return html`<div class="welcome">
    <img src="icon.svg" alt="" />
    <h2>What shall we work on?</h2>
    <p>${about?.name}</p>
  </div>`;
}

function openMenu() {
  state.isMenuOpen = true;
  drawNow();
  document.querySelector("nav .new").focus();
}

function titleOf(chat) {
  const title = chat.title || state.listed.find(({ id }) => id === chat.id)?.title;
  return withoutFiles(title ?? "") || "New chat";
}

const announcement = ({ status }) =>
  ({ running: "Replying", paused: "Waiting for your answer", idle: "The reply has ended" })[status];

let shownRequest;

/** Brings a new request before the reader, from its first line. */
function showRequest(scroller) {
  const request = document.querySelector(".request:has(form)");
  if (request === shownRequest) return;
  if (request) {
    const above = scroller.getBoundingClientRect().top - request.getBoundingClientRect().top;
    if (state.isAtEnd && above > 0) change({ isAtEnd: false });
    if (above > 0 || shownRequest) request.scrollIntoView({ block: above > 0 ? "start" : "nearest" });
    // The card takes the focus, and not its button: an Enter that was meant for the box must approve nothing.
    if (!state.chat.draft) request.focus({ preventScroll: true });
  } else if (shownRequest) {
    if (document.activeElement === document.body) focusComposer();
    change({ isAtEnd: true });
  }
  shownRequest = request;
}

onRedraw(() => {
  const { chat } = state;
  render(html`<${Page} />`, document.body);
  document.title = `${chat.status === "paused" ? "● " : ""}${titleOf(chat)} · midstream`;
  const scroller = document.querySelector(".scroller");
  if (state.isAtEnd) scroller.scrollTop = scroller.scrollHeight;
  showRequest(scroller);
});

addEventListener("hashchange", route);
addEventListener("keydown", onKeyDown);
addEventListener("storage", applyTheme);
addEventListener("resize", () => change({ isMenuOpen: state.isMenuOpen && innerWidth <= 760 }));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(state.chat, event.dataTransfer.files);
});
setInterval(() => state.chat.status === "running" && redraw(), 100); // for the bars of running calls

applyTheme();
route();
poll();
