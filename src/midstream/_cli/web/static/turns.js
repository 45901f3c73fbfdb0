// The conversation, a turn at a time: a prompt, all that answers it, and its timeline and cost.

import { Attachments, textOf } from "./attachments.js";
import { Call, Value } from "./calls.js";
import { Markdown } from "./markdown.js";
import { Requests } from "./requests.js";
import { measure, Timeline } from "./timeline.js";
import { CopyButton, counted, Disclosure, dollars, duration, html, Icon, IconButton, Link } from "./ui.js";
import { Component } from "./vendor/preact.js";

const ENDINGS = {
  cancelled: "Stopped.",
  max_steps: "Stopped at its limit of steps. Send a message to go on.",
  max_cost: "Stopped at its budget.",
  length: "The reply was cut off at the model's limit.",
  refusal: "The model refused.",
};

export function Turns({ chat }) {
  const turns = new Map(chat.turns.map((turn) => [turn.messageId, turn]));
  const groups = [];
  for (const message of chat.messages) {
    // A user's message that begins no turn steered one.
    const turn = turns.get(message.id) ?? (groups.length ? null : chat.turns[0]);
    if (turn) groups.push({ turn, messages: [] });
    groups.at(-1)?.messages.push(message);
  }
  const shown = new Set(chat.messages.map(({ id }) => id));
  const queued = chat.unconfirmed.filter(({ id }) => !shown.has(id));
  return html`${groups.map(
    (group) => html`<${Turn} key=${group.turn.messageId} chat=${chat} isLast=${group === groups.at(-1)}
      isBusy=${chat.status === "running"} ...${group} />`,
  )}
  ${queued.map((message) => html`<${UserMessage} message=${message} note="The model reads this next" />`)}`;
}

class Turn extends Component {
  // While a reply streams, the turns before it cost nothing.
  shouldComponentUpdate(props, state) {
    const isSame = ["turn", "isLast", "isBusy"].every((name) => props[name] === this.props[name]);
    return props.isLast || !isSame || state !== this.state;
  }

  render({ chat, turn, messages, isLast, isBusy }, state) {
    const isLive = isLast && isBusy;
    const calls = new Map(
      messages.flatMap((message) => message.toolCalls ?? []).map((call) => [call.id, call]),
    );
    const spans = measure(turn, isLive);
    const isPaused = isLast && chat.status === "paused";
    const { showsTimeline = spans.calls.length > 0 && !isPaused } = state;
    const prose = messages.filter((message) => message.role === "assistant" && !isOutput(message, turn));
    const text = prose
      .map((message) => message.content)
      .filter(Boolean)
      .join("\n\n");
    const hasEnded = (call) => call.status !== "running";
    const isSilent = isLive && messages.at(-1).role !== "assistant" && spans.calls.every(hasEnded);

    return html`<article class="turn" aria-busy=${isLive}>
      <${Messages} ...${this.props} />
      ${turn.output != null && html`<${Output} value=${turn.output} />`}
      <${Sources} sources=${turn.sources} />
      ${isLast && html`<${Requests} chat=${chat} calls=${calls} />`}
      ${isSilent && html`<div class="thinking" role="img" aria-label="Waiting for the model"><i /><i /><i /></div>`}
      ${!isLive && html`<${Ending} chat=${chat} turn=${turn} isLast=${isLast} />`}
      ${showsTimeline && html`<${Timeline} spans=${spans} toolCalls=${calls} isLive=${isLive} />`}
      <footer>
        ${
          spans.total > 0 &&
          html`<button class="quiet" title="Timeline" aria-label="Timeline, ${duration(spans.total)}"
            aria-expanded=${showsTimeline} onClick=${() => this.setState({ showsTimeline: !showsTimeline })}>
            <${Icon} name="timeline" />${duration(spans.total)}
          </button>`
        }
        ${!isLive && html`<${Usage} turn=${turn} />`}
        ${!isLive && text && html`<${CopyButton} label="Copy reply" text=${text} />`}
        ${
          isLast &&
          chat.status === "idle" &&
          turn.messageId &&
          html`<${IconButton} icon="retry" label="Ask again" onClick=${() => chat.retry()} />`
        }
      </footer>
    </article>`;
  }
}

/** The finished object also comes as a message of JSON, for clients that know nothing of state. */
function isOutput(message, turn) {
  if (turn.output == null || !message.content) return false;
  try {
    return JSON.stringify(JSON.parse(message.content)) === JSON.stringify(turn.output);
  } catch {
    return false;
  }
}

function Messages({ chat, turn, messages, isLast, isBusy }) {
  const results = new Map(messages.map((message) => [message.toolCallId, message]));
  const timings = new Map(turn.calls.map((timing) => [timing.toolCallId, timing]));

  const calls = messages.flatMap((message) => message.toolCalls ?? []);
  const madeBy = Map.groupBy(calls, (call) => call.metadata?.parentToolCallId);
  const withItsOwn = (call) => [call, ...(madeBy.get(call.id) ?? []).flatMap(withItsOwn)];

  function drawCall(call) {
    // Its request stands in for it, unless that is a sub-agent's.
    const request = chat.interrupts.find(({ toolCallId }) => toolCallId === call.id);
    if (request && (request.metadata?.gadgetName ?? "AskUser") === call.function.name) return null;
    const result = results.get(call.id);
    const timing = timings.get(call.id);
    const live = call.isOpen ? "writing" : (timing?.status ?? "waiting");
    const halted = isLast && chat.status === "paused" ? "waiting" : "interrupted";
    const state = result ? result.metadata.status : isLast && isBusy ? live : halted;
    return html`<${Call} key=${call.id} call=${call} state=${state} result=${result} timing=${timing}
      progress=${chat.progress.get(call.id)} />`;
  }

  return messages.flatMap((message) => {
    const { id, role, content } = message;
    if (role === "user") {
      const edit = !isBusy && id === turn.messageId && (() => chat.edit(message));
      return html`<${UserMessage} key=${id} message=${message} onEdit=${edit} />`;
    }
    if (role === "reasoning") {
      return html`<${Disclosure} key=${id} class="reasoning" summary="Reasoning"
        opens=${isLast && isBusy && message === messages.at(-1)}
        body=${() => html`<${Markdown} text=${content} />`} />`;
    }
    if (role !== "assistant") return [];
    const prose =
      content && !isOutput(message, turn) ? [html`<${Markdown} key=${id} text=${content} />`] : [];
    const written = (message.toolCalls ?? []).filter((call) => !call.metadata?.parentToolCallId);
    return [...prose, ...written.flatMap(withItsOwn).map(drawCall)];
  });
}

function UserMessage({ message, note, onEdit }) {
  const text = textOf(message.content);
  return html`<div class="user ${note ? "queued" : ""}">
    <${Attachments} content=${message.content} />
    <div class="said">
      ${onEdit && html`<${IconButton} icon="edit" label="Edit message" onClick=${onEdit} />`}
      ${text && html`<p dir="auto">${text}</p>`}
    </div>
    ${note && html`<small>${note}</small>`}
  </div>`;
}

function Output({ value }) {
  return html`<section class="output" aria-label="Object">
    <div class="code-head">
      <span>Object</span><${CopyButton} label="Copy JSON" text=${JSON.stringify(value, null, 2)} />
    </div>
    <${Value} value=${value} />
  </section>`;
}

function Sources({ sources }) {
  const titles = new Map(sources.map(({ url, title }) => [url, title || url]));
  if (!titles.size) return null;
  const links = [...titles].map(([url, title]) => html`<li><${Link} url=${url}>${title}<//></li>`);
  return html`<ol class="sources" aria-label="Sources">${links}</ol>`;
}

function Ending({ chat, turn, isLast }) {
  if (isLast && chat.status === "unfinished") {
    return html`<p class="ending">
      This reply was interrupted. <button class="button" onClick=${() => chat.follow()}>Continue</button>
    </p>`;
  }
  const text = ENDINGS[turn.stopReason] ?? (turn.error && `The reply failed (${turn.error}).`);
  return text && html`<p class="ending">${text}</p>`;
}

function Usage({ turn: { usage, cost } }) {
  const tokens = usage ? usage.inputTokens + usage.outputTokens : 0;
  if (!tokens) return null;
  return html`<span title="${usage.inputTokens} in, ${usage.outputTokens} out">${counted(tokens, "token")}</span>
    ${cost !== null && html`<span class="cost">${dollars(cost)}</span>`}`;
}
