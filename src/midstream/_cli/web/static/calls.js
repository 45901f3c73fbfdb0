// A call: its arguments as they are written, its progress and its result. And any JSON value, laid out.

import { Attachments, textOf } from "./attachments.js";
import { Disclosure, duration, html, Icon, visible } from "./ui.js";
import { Component } from "./vendor/preact.js";

const MAX_DEPTH = 12;
const STATE_ICONS = { writing: "edit", running: "running", waiting: "waiting", ok: "check", error: "close" };
const parsed = new WeakMap();

const asJson = (value) => JSON.stringify(value);

/** A call's arguments so far. Where they stop in the middle of a key or a word, those of a moment ago. */
export function argumentsOf(call) {
  const text = call.function.arguments;
  const last = parsed.get(call) ?? { value: {} };
  if (last.text === text) return last.value;
  let { value } = last;
  try {
    value = JSON.parse(call.isOpen ? closed(text) : text) ?? {};
  } catch {
    // The next delta completes it.
  }
  parsed.set(call, { text, value });
  return value;
}

/** The start of a JSON text, with the quote and the brackets that it lacks. */
function closed(text) {
  const closers = [];
  for (let index = 0; index < text.length; index++) {
    const character = text[index];
    if (character === "\\") index++;
    else if (character === closers.at(-1)) closers.pop();
    else if (closers.at(-1) !== '"' && '"{['.includes(character)) {
      closers.push({ '"': '"', "{": "}", "[": "]" }[character]);
    }
  }
  return text + closers.reverse().join("");
}

/** The first argument, which says most. */
export function gist(call) {
  const [first = ""] = Object.values(argumentsOf(call));
  const isCommand = Array.isArray(first) && first.every((word) => typeof word === "string");
  const text = isCommand ? first.join(" ") : typeof first === "string" ? first : asJson(first);
  return visible(text.slice(0, 200));
}

/** `state` is writing, running, waiting, or the status of the result. */
export function Call({ call, state, result, timing, progress }) {
  const took = timing?.startedAt && timing.endedAt ? duration(timing.endedAt - timing.startedAt) : "";
  const summary = html`<${Icon} name=${STATE_ICONS[state] ?? "denied"} />
    <b>${call.function.name}</b>
    <code>${gist(call)}</code>
    <span class="state">${state === "ok" ? took || "done" : state === "error" ? "failed" : state}</span>`;
  const body = () => html`<div class="call-body ${state === "writing" ? "tail" : ""}" tabindex="0">
    <div>
      <${Value} value=${argumentsOf(call)} />
      ${result && html`<${Result} content=${result.content} />`}
    </div>
  </div>`;
  const latest =
    state === "running" &&
    progress
      ?.trimEnd()
      .split(/[\r\n]/)
      .at(-1);
  return html`<div class="call ${state} ${call.metadata?.parentToolCallId ? "nested" : ""}">
    <${Disclosure} summary=${summary} body=${body} opens=${state === "writing"} />
    ${latest && html`<div class="progress">${latest}</div>`}
  </div>`;
}

function Result({ content }) {
  const text = textOf(content);
  return html`<div class="result">
    ${/^@@ -\d/m.test(text) ? html`<${Diff} text=${text} />` : html`<pre>${text}</pre>`}
    <${Attachments} content=${content} />
  </div>`;
}

export class Diff extends Component {
  shouldComponentUpdate({ text }) {
    return text !== this.props.text;
  }

  render({ text }) {
    let isInHunk = false;
    const lines = text.replace(/\n$/, "").split("\n");
    const rows = lines.map((line) => {
      isInHunk ||= line.startsWith("@@");
      const kind = isInHunk ? { "+": "added", "-": "removed", "@": "hunk" }[line[0]] : "hunk";
      return html`<div class=${kind}>${visible(line)}</div>`;
    });
    return html`<div class="diff">${rows}</div>`;
  }
}

export function Value({ value, depth = 0 }) {
  if (typeof value === "string" && value) return html`<span class="string">${visible(value)}</span>`;
  const isPlain = (each) => each === null || typeof each !== "object";
  const isShort = (each) => isPlain(each) && String(each).length < 40;
  if (isPlain(value) || depth > MAX_DEPTH || (Array.isArray(value) && value.every(isShort))) {
    const json = Array.isArray(value) ? `[${value.map(asJson).join(", ")}]` : asJson(value);
    return html`<span class="literal">${visible(json)}</span>`;
  }
  const inner = (each) => html`<${Value} value=${each} depth=${depth + 1} />`;
  if (Array.isArray(value)) {
    return html`<ol class="items">${value.map((each) => html`<li>${inner(each)}</li>`)}</ol>`;
  }
  const fields = Object.entries(value).map(
    ([key, each]) => html`<dt>${visible(key)}</dt><dd>${inner(each)}</dd>`,
  );
  return html`<dl class="fields">${fields}</dl>`;
}
