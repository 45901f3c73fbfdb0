// The model's writing and each call, as bars on one clock.

import { gist } from "./calls.js";
import { counted, duration, html } from "./ui.js";

// A wait for a person can last hours, and would leave the bars no room.
const LONGEST_GAP = 1500;
// So that the timeline does not push what is being written out of sight.
const LIVE_LANES = 6;
const TICKS = [1, 2, 5, 10, 20, 50, 100, 200, 500].concat(
  [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600].map((seconds) => seconds * 1000),
);

/** The spans of a turn. While it is live, those that have not ended reach to now. */
export function measure(turn, isLive) {
  const now = Date.now();
  const drawn = (spans) =>
    spans
      .filter((span) => span.startedAt && (span.endedAt || isLive))
      .map((span) => ({ ...span, endedAt: span.endedAt ?? now }));
  const [writing, calls] = [drawn(turn.writing), drawn(turn.calls)];
  const stretches = joined([...writing, ...calls], LONGEST_GAP);
  return { writing, calls, stretches, total: length(stretches) };
}

/** The same time, covered by spans that are in order and at least `gap` apart. */
function joined(spans, gap = 0) {
  const result = [];
  for (const { startedAt, endedAt } of spans.toSorted((a, b) => a.startedAt - b.startedAt)) {
    const last = result.at(-1);
    if (last && startedAt - last.endedAt <= gap) last.endedAt = Math.max(last.endedAt, endedAt);
    else result.push({ startedAt, endedAt });
  }
  return result;
}

const length = (spans) => spans.reduce((sum, span) => sum + span.endedAt - span.startedAt, 0);

/** `toolCalls` maps ids to the calls of the messages, for their arguments. */
export function Timeline({ spans: { writing, calls, stretches, total }, toolCalls, isLive }) {
  const percent = (milliseconds) => `${(100 * milliseconds) / (total || 1)}%`;
  const clock = (time) =>
    length(
      stretches.filter((s) => s.startedAt < time).map((s) => ({ ...s, endedAt: Math.min(s.endedAt, time) })),
    );
  const place = (span) => ({ left: percent(clock(span.startedAt)), width: percent(length([span])) });

  const row = (kind, label, detail, spans) => html`<li class="lane ${kind}">
    <span class="label" title=${detail}><b>${label}</b> ${detail}</span>
    <span class="track">${spans.map((span) => html`<i class="bar" style=${place(span)} />`)}</span>
    <span class="time">${duration(length(spans))}</span>
  </li>`;
  const callRow = (call) => {
    const written = toolCalls.get(call.toolCallId);
    return row(call.status, call.name, written ? gist(written) : "", [call]);
  };
  const breaks = stretches.slice(1).map((stretch, index) => {
    const title = `Waited ${duration(stretch.startedAt - stretches[index].endedAt)}`;
    return html`<i class="break" title=${title} style=${{ left: percent(clock(stretch.startedAt)) }} />`;
  });

  const step = TICKS.find((each) => total / each <= 5) ?? total;
  const ticks = Array.from({ length: Math.floor(total / step) + 1 }, (_, index) => index * step);
  const tickLabel = (time) =>
    step < 100 ? `${time} ms` : step < 60_000 ? `${time / 1000} s` : `${time / 60_000} min`;
  const overlap = length(joined(writing)) + length(joined(calls)) - length(joined([...writing, ...calls]));

  const shown = isLive ? calls.slice(-LIVE_LANES) : calls;

  return html`<figure class="timeline" aria-label="Timeline">
    <figcaption>
      <b>Timeline</b>
      <span>${caption(calls.length, overlap)}</span>
    </figcaption>
    <div class="plot">
      <div class="backdrop" aria-hidden="true">
        ${writing.map((span) => html`<i class="band" style=${place(span)} />`)}
        ${ticks.map((time) => html`<span class="tick" style=${{ left: percent(time) }}>${tickLabel(time)}</span>`)}
        ${breaks}
      </div>
      <ul tabindex="0">${row("model", "Model", "writing", writing)}${shown.map(callRow)}</ul>
    </div>
  </figure>`;
}

function caption(calls, overlap) {
  if (overlap >= 50) return `Calls ran for ${duration(overlap)} while the model was still writing`;
  return calls ? counted(calls, "call") : "No calls";
}
