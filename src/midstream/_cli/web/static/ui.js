// Templates, icons and formats. What goes into an `html` template is always text, and never markup.

import htm from "./vendor/htm.js";
import { Component, h } from "./vendor/preact.js";

export const html = htm.bind(h);

let draw;
let isDue = false;
let restUntil = 0;

export function onRedraw(callback) {
  draw = callback;
}

/** Draws the page from its state: once a frame at most, and never for more than half of the time. */
export function redraw() {
  if (isDue) return;
  isDue = true;
  const rest = restUntil - performance.now();
  // A hidden tab gets no frames, and its title must still tell of a request.
  if (rest > 0 || document.hidden) setTimeout(drawNow, rest);
  else requestAnimationFrame(drawNow);
}

export function drawNow() {
  const began = performance.now();
  isDue = false;
  draw();
  restUntil = 2 * performance.now() - began;
}

const ICONS = {
  attach: "M12 5v14M5 12h14",
  check: "M5 13l4.5 4.5L19 7",
  chevron: "M9 6l6 6-6 6",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  denied: "M12 4a8 8 0 1 0 0 16 8 8 0 0 0 0-16zM6.5 6.5l11 11",
  down: "M12 5v14M6 13l6 6 6-6",
  edit: "M4 20l1-5L16 4l4 4L9 19zM13.5 6.5l4 4",
  file: "M6 3h8l5 5v13H6zM14 3v5h5",
  menu: "M4 8h16M4 16h10",
  retry: "M20 12a8 8 0 1 1-2.6-5.9L20 8.5M20 4v4.5h-4.5",
  running: "M12 4a8 8 0 1 1-8 8",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M8 8h8v8H8z",
  theme: "M12 4a8 8 0 1 0 0 16 8 8 0 0 0 0-16zM12 4v16M12 9l4-4M12 14l7-6M13 19l7-6",
  timeline: "M4 7h16M8 12h7M12 17h6",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  waiting: "M9 6v12M15 6v12",
};

export function Icon({ name }) {
  return html`<svg class="icon ${name}-icon" viewBox="0 0 24 24" aria-hidden="true">
    <path d=${ICONS[name]} />
  </svg>`;
}

export function IconButton({ icon, label, ...rest }) {
  return html`<button type="button" class="icon-button" title=${label} aria-label=${label} ...${rest}>
    <${Icon} name=${icon} />
  </button>`;
}

export class CopyButton extends Component {
  copy = async () => {
    await navigator.clipboard.writeText(this.props.text);
    this.setState({ isDone: true });
    setTimeout(() => this.setState({ isDone: false }), 1500);
  };

  render({ label }, { isDone }) {
    return html`<${IconButton} icon=${isDone ? "check" : "copy"} label=${label} onClick=${this.copy} />`;
  }
}

/** A line that opens. `body` is called only while it is open, which `opens` decides until someone clicks. */
export class Disclosure extends Component {
  render({ summary, body, opens = false, ...rest }, { isOpen = opens }) {
    const toggle = () => this.setState({ isOpen: !isOpen });
    return html`<div ...${rest}>
      <button type="button" class="summary" aria-expanded=${isOpen} onClick=${toggle}>
        ${summary}<${Icon} name="chevron" />
      </button>
      ${isOpen && body()}
    </div>`;
  }
}

/** Only a web address becomes a link, since `javascript:` is a URL too. */
export function Link({ url, children }) {
  if (!/^https?:\/\//i.test(url)) return html`<span>${children}</span>`;
  return html`<a href=${url} title=${url} target="_blank" rel="noopener noreferrer">${children}</a>`;
}

/** Writes as escapes the characters that hide or reorder their neighbours, so that code reads as it runs. */
export function visible(text) {
  const unseen = /(?![\n\t\u200c\u200d]|\r\n|\r$)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
  return text.replace(unseen, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);
}

export function duration(milliseconds) {
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  if (milliseconds < 60_000) return `${(milliseconds / 1000).toFixed(1)} s`;
  return `${(milliseconds / 60_000).toFixed(1)} min`;
}

export function dollars(amount) {
  if (amount > 0 && amount < 0.0001) return "<$0.0001";
  return `$${amount.toFixed(amount > 0 && amount < 1 ? 4 : 2)}`;
}

export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
